"""M-estimation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxest._arrays import PyTree
from jaxest._estimators.fitting import fit_parts
from jaxest._modelling import terms
from jaxest._modelling.parts import read_parts
from jaxest._results.fit import Fit
from jaxest._solving.newton import MAX_STEPS, TOL
from jaxest._tracing.scope import float64


@float64
def m_estimate(
    loss: Callable[..., Any] | Sequence[tuple],
    init: PyTree,
    data: Any = None,
    *,
    per_row: bool = True,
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
) -> Fit:
    """Minimises the sum of `loss(params, row)` over the rows of `data`.

    The default covariance is the sandwich inv(H) (sum_i s_i s_i') inv(H) of Huber (1967), for the Hessian H
    and the rows' gradients s_i. The scale of the loss has no effect. The options are those of `jx.mle`.

    >>> import jaxest as jx
    >>> fit = jx.m_estimate(lambda m, y: (y - m) ** 2, 0.0, [1, 2, 3, 6])
    >>> print(f"{fit.params:.6f} {fit.se:.6f}")
    3.000000 0.935414
    """
    weights = {"freq_weights": freq_weights, "prob_weights": prob_weights}
    parts, sets = read_parts(loss, data, terms.loss, per_row=per_row, group=group, missing=missing, **weights)
    cov = "HC0" if cov is None else cov
    return fit_parts(
        parts, init, sets, extra=extra, cov=cov, throw=throw, tol=tol, max_steps=max_steps, starts=starts
    )
