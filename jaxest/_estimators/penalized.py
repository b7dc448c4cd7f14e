"""Ridge, lasso and elastic net, for any likelihood."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, to_host
from jaxest._estimators.fitting import Job, fit_parts
from jaxest._inputs.parameters import Parameters
from jaxest._inputs.strengths import read_strengths
from jaxest._inputs.table import Table
from jaxest._modelling import terms
from jaxest._modelling.numpyro_models import read_numpyro
from jaxest._modelling.parts import read_parts
from jaxest._results.penalized_fit import PenalizedFit
from jaxest._solving.lasso import Penalty
from jaxest._solving.newton import MAX_STEPS, TOL
from jaxest._solving.verdict import flat_root
from jaxest._sources.penalized import Penalized, check_covariance, effective_df
from jaxest._tracing.scope import float64


@float64
def penalized(
    loglik: Callable[..., Any] | Sequence[tuple],
    init: PyTree,
    data: Any = None,
    *,
    l1: PyTree = None,
    l2: PyTree = None,
    response: Any = None,
    support: Any = None,
    per_row: bool = True,
    group: Any = None,
    cov: Any = None,
    freq_weights: Any = None,
    prob_weights: Any = None,
    missing: str | Mapping[Any, str] = "raise",
    throw: bool = True,
    tol: float = TOL,
    max_steps: int = MAX_STEPS,
    starts: int | Sequence[PyTree] = 1,
) -> PenalizedFit:
    """Minimises -mean(loglik) + sum(l1 abs(params)) + sum(l2 params^2) / 2, as glmnet does.

    `l1` and `l2` are shaped like `init`, with a number or an array for a leaf. A leaf that a dict leaves out
    is not penalised, and one number serves for all below it. Columns are not standardised. Zeros are exact.

    With `l1` no errors are claimed, and `cov=` can only give the clusters or the time order that folds and
    resampling follow. With `l2` alone, the default covariance is the inverse of the penalised information.
    `.path()` varies the strength and chooses it. The other options are those of `jx.mle`.

    >>> import jaxest as jx
    >>> data = {"x": [[1, 0], [1, 0], [0, 1], [0, 1]], "y": [3, 5, 0, 1]}
    >>> def loglik(beta, row):
    ...     return -((row["y"] - row["x"] @ beta) ** 2) / 2
    >>> jx.penalized(loglik, jx.per("x"), data, l1=0.5).params.round(6)
    array([3., 0.])
    """
    if l1 is None and l2 is None:
        raise TypeError('Give the strengths, as in l1={"beta": 0.01}, or fit with jx.mle.')
    weights = {"freq_weights": freq_weights, "prob_weights": prob_weights}
    shape = {"response": response, "support": support, "per_row": per_row, "group": group, "missing": missing}
    data = None if data is None else Table(data)
    if (model := read_numpyro(loglik, init, data, shape, with_prior=False)) is not None:
        loglik, init, data, shape, extra = model
        if extra is not None:
            raise ValueError(
                "jx.penalized takes no site that belongs to no row. Drop it, or use jx.posterior."
            )
    parts, sets = read_parts(loglik, data, terms.likelihood, **shape, **weights)
    l1, l2 = copy.deepcopy((l1, l2)) if not is_traced(l1, l2) else (l1, l2)  # a refit reads them again
    solve = functools.partial(_solve, l1, l2, cov)
    options = {"cov": cov, "throw": throw, "tol": tol, "max_steps": max_steps, "starts": starts}
    return fit_parts(parts, init, sets, solve=solve, result=PenalizedFit, **options)


def _solve(l1: PyTree, l2: PyTree, cov: Any, job: Job, multiple: Array = 1.0) -> Penalized:
    setup, parameters = job.setup, job.setup.parameters
    penalty = _penalty(parameters, l1, l2).times(multiple)
    check_covariance(penalty, cov)
    problem = dataclasses.replace(setup.problem, extra=penalty, shares_extra=True)
    solution = job.best(problem)
    total, flat = to_host(problem.total_weight), solution.flat
    cost = -penalty(flat) + (0.0 if penalty.l1 is None else penalty.l1 @ abs(solution.x))
    free = ~(solution.at_bound | solution.at_kink)
    edf = effective_df(penalty, total, flat_root(problem, solution, solution.root), free)
    return Penalized.of(
        problem,
        solution,
        job.limits,
        setup.law,
        parameters,
        total * cost - solution.value,
        edf,
        np.float64(multiple),
    )


def _penalty(parameters: Parameters, l1: PyTree, l2: PyTree) -> Penalty:
    first, second = (read_strengths(parameters, given, name) for given, name in ((l1, "l1"), (l2, "l2")))
    second = np.zeros(parameters.layout.size) if second is None else second
    independent = parameters.independent
    return Penalty(
        None if first is None else first[independent], second, np.zeros(len(second)), independent.cumsum() - 1
    )
