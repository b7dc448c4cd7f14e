"""Nonlinear least squares."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxest._arrays import PyTree, namespace, to_host
from jaxest._estimators.fitting import Job, fit_parts
from jaxest._inputs.wording import check_flag
from jaxest._modelling import terms
from jaxest._modelling.parts import Part
from jaxest._results.fit import Fit
from jaxest._solving.newton import MAX_STEPS, TOL
from jaxest._sources.least_squares import LeastSquares
from jaxest._tracing.scope import float64


@float64
def nls(
    mean: Callable[[Any, Any], Any],
    init: PyTree,
    data: Any,
    *,
    response: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    per_row: bool = True,
    cov: Any = None,
    freq_weights: Any = None,
    prob_weights: Any = None,
    missing: str | Mapping[Any, str] = "raise",
    throw: bool = True,
    tol: float = TOL,
    max_steps: int = MAX_STEPS,
    starts: int | Sequence[PyTree] = 1,
) -> Fit:
    """Minimises RSS, the sum of ((response - mean(params, row)) / sigma)^2.

    The default covariance, "expected", is RSS/(n-k) inv(J'J) for the residuals' Jacobian J, and intervals use
    t with n - k degrees of freedom (Bates and Watts, 1988). `sigma` is a column's name, an array or a number.
    With `absolute_sigma` it is the errors' known standard deviation: the covariance is then inv(J'J), and the
    reference is the normal. The other options are those of `jx.mle`.

    >>> import jaxest as jx
    >>> data = {"dose": [1, 2, 4, 8], "rate": [3.1, 4.9, 6.8, 7.9]}
    >>> def mean(p, row):
    ...     return p["top"] * row["dose"] / (p["half"] + row["dose"])
    >>> jx.nls(mean, {"top": 1.0, "half": 1.0}, data, response="rate").flat.round(2)
    array([10.17,  2.16])
    """
    check_flag("absolute_sigma", absolute_sigma)
    weights = {"freq_weights": freq_weights, "prob_weights": prob_weights}
    part = Part(
        mean, terms.squares, response=response, sigma=sigma, per_row=per_row, missing=missing, **weights
    )
    if cov is None:
        cov = "expected" if prob_weights is None else "HC0"
    solve = functools.partial(_solve, absolute_sigma)
    return fit_parts(
        [part], init, [data], solve=solve, cov=cov, throw=throw, tol=tol, max_steps=max_steps, starts=starts
    )


def _solve(is_absolute: bool, job: Job) -> LeastSquares:
    setup, weights = job.setup, job.sampling.weights
    problem, log_sigmas = setup.problem, 0 * weights.sum()
    if setup.pieces[0].part.sigma is not None:
        sigma = to_host(problem.columns[-1])
        xp = namespace(sigma, weights)
        log_sigmas = weights @ xp.log(xp.where(weights > 0, sigma, 1.0))
    return LeastSquares.of(
        problem, job.best(problem), job.limits, setup.law, setup.parameters, log_sigmas, is_absolute
    )
