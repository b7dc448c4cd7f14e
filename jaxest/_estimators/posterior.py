"""The posterior's mode, its Laplace approximation, and the way to its draws."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxest._arrays import PyTree, namespace, to_host
from jaxest._estimators.fitting import Job, fit_parts
from jaxest._inputs.table import Table
from jaxest._inputs.wording import check_choice
from jaxest._modelling import terms
from jaxest._modelling.numpyro_models import read_numpyro
from jaxest._modelling.parts import read_parts
from jaxest._modelling.priors import JEFFREYS, read_prior, with_jeffreys
from jaxest._results.posterior_fit import PosteriorFit
from jaxest._solving.newton import MAX_STEPS, TOL
from jaxest._solving.passes import total_of_terms
from jaxest._sources.posterior import Posterior
from jaxest._tracing.scope import float64


@float64
def posterior(
    loglik: Callable[..., Any] | Sequence[tuple],
    init: PyTree,
    data: Any = None,
    *,
    prior: Any = None,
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
) -> PosteriorFit:
    """Maximises the log-likelihood plus the log prior, on the parameters' natural scale.

    The default covariance is Laplace's: the inverse of minus that sum's Hessian. The result has
    `.log_evidence`, and `.sample()` draws from the posterior.

    Args:
        prior: A function of the parameters that returns their log density, with its constants if the evidence
            is wanted; or a NumPyro distribution for each leaf of `init`. "jeffreys" is the root of the
            determinant of the expected information, which in a logit is Firth's (1993) correction.
            "jeffreys_observed" takes the observed information, and needs no distribution for the response. A
            NumPyro model brings its own prior.

    The other options are those of `jx.mle`.

    >>> import jaxest as jx
    >>> from jax.scipy.stats import bernoulli, beta
    >>> def loglik(p, y):
    ...     return bernoulli.logpmf(y, p)
    >>> fit = jx.posterior(loglik, jx.bounded(0.5, 0, 1), [1, 0, 0, 0], prior=lambda p: beta.logpdf(p, 3, 2))
    >>> print(f"{fit.params:.6f}")
    0.428571
    """
    shape = {"response": response, "support": support, "per_row": per_row, "group": group, "missing": missing}
    jeffreys, finish = prior if isinstance(prior, str) else None, None
    data = None if data is None else Table(data)
    if (model := read_numpyro(loglik, init, data, shape, with_prior=prior is None)) is not None:
        if prior is not None and not jeffreys:
            raise ValueError("A NumPyro model has its own priors. Drop prior=.")
        loglik, init, data, shape, extra = model
    elif prior is None:
        raise TypeError(
            'Pass prior=: a function that gives the log density of the parameters, or "jeffreys".'
        )
    else:
        extra, init = (None, init) if jeffreys else read_prior(prior, init)
    if jeffreys is not None:
        check_choice("prior", jeffreys, JEFFREYS)
        finish = functools.partial(with_jeffreys, jeffreys)
    weights = {"freq_weights": freq_weights, "prob_weights": prob_weights}
    parts, sets = read_parts(loglik, data, terms.likelihood, **shape, **weights)
    options = {"cov": cov, "throw": throw, "tol": tol, "max_steps": max_steps, "starts": starts}
    solve = functools.partial(_solve, jeffreys)
    return fit_parts(
        parts, init, sets, extra=extra, finish=finish, solve=solve, result=PosteriorFit, **options
    )


def _solve(jeffreys: str | None, job: Job) -> Posterior:
    setup = job.setup
    solution, plain = job.best(setup.problem), dataclasses.replace(setup.plain, extra=None)
    xp, root = namespace(solution), (solution.jacobian @ solution.root)[setup.parameters.independent]
    own = (
        plain,
        setup.law,
        -to_host(total_of_terms(plain, solution.near)),
        xp.linalg.slogdet(root)[1],
        jeffreys,
        setup.unheld is not None,
    )
    return Posterior.of(
        setup.problem, solution, job.limits, None if jeffreys else setup.law, setup.parameters, *own
    )
