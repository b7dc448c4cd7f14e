"""Random effects in any likelihood."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxest._arrays import PyTree
from jaxest._estimators.fitting import Job, fit_parts
from jaxest._inputs.wording import check_count
from jaxest._modelling import terms
from jaxest._modelling.effects import read_random
from jaxest._modelling.multilevel import marginalised
from jaxest._modelling.parts import Part, require_arguments
from jaxest._results.mixed_fit import MixedFit
from jaxest._solving.newton import MAX_STEPS, TOL
from jaxest._sources.mixed import Mixed
from jaxest._tracing.scope import float64

_MOST_NODES = 200


@float64
def mixed(
    loglik: Callable[[Any, Any, Any], Any],
    init: PyTree,
    data: Any,
    *,
    random: Mapping[Any, Any],
    nodes: int = 1,
    response: Any = None,
    support: Any = None,
    group: Any = None,
    extra: Callable[[PyTree], Any] | None = None,
    cov: Any = None,
    freq_weights: Any = None,
    prob_weights: Any = None,
    missing: str | Mapping[Any, str] = "raise",
    throw: bool = True,
    tol: float = TOL,
    max_steps: int = MAX_STEPS,
    starts: int | Sequence[PyTree] = 1,
) -> MixedFit:
    """Maximises the likelihood of `loglik(params, row, z)` with the effects `z` integrated out.

    `z[column]` is the standard normal effect of the row's group in that column, and the model scales it.
    Whether factors are nested or crossed is read from their labels. The outermost group is the unit of
    sandwiches and resampling; crossed effects leave none.

    Args:
        random: For each column of labels, the shape of a group's effect: () or (2,), say. A tuple of columns
            stands for their combinations.
        nodes: 1 is Laplace's approximation, as in TMB (Kristensen et al., 2016). More is adaptive
            Gauss-Hermite quadrature with that many for each effect of a row.
        freq_weights: How many identical rows, in the same groups, each row stands for.
        prob_weights: Inverse sampling probabilities of the outermost groups.

    The other options are those of `jx.mle`.

    >>> import jaxest as jx
    >>> from jax.scipy.stats import norm
    >>> def loglik(p, row, z):
    ...     return norm.logpdf(row["y"], p["mean"] + p["sd"] * z["pair"], 1.0)
    >>> data = {"y": [0, 2, 4, 6], "pair": ["a", "a", "b", "b"]}
    >>> fit = jx.mixed(loglik, {"mean": 0.0, "sd": jx.positive(1.0)}, data, random={"pair": ()})
    >>> fit.flat.round(6)
    array([3.      , 1.870829])
    """
    check_count("nodes", nodes)
    if nodes > _MOST_NODES:
        raise ValueError(f"nodes= is at most {_MOST_NODES}, beyond which the weights underflow. Use fewer.")
    require_arguments(loglik, "params, row, z")
    shape = {"group": group, "random": read_random(random), "missing": missing}
    weights = {"freq_weights": freq_weights, "prob_weights": prob_weights}
    part = Part(loglik, terms.likelihood, response, support, **shape, **weights)
    options = {"cov": cov, "throw": throw, "tol": tol, "max_steps": max_steps, "starts": starts}
    finish = functools.partial(marginalised, int(nodes))
    return fit_parts(
        [part], init, [data], extra=extra, finish=finish, solve=_solve, result=MixedFit, **options
    )


def _solve(job: Job) -> Mixed:
    setup = job.setup
    return Mixed.of(setup.problem, job.best(setup.problem), job.limits, None, setup.parameters, setup.law)
