"""Maximum likelihood."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxest._arrays import PyTree
from jaxest._estimators.fitting import fit_model
from jaxest._results.fit import Fit
from jaxest._solving.newton import MAX_STEPS, TOL
from jaxest._tracing.scope import float64


@float64
def mle(
    loglik: Callable[[Any, Any], Any],
    init: PyTree,
    data: Any,
    *,
    response: Any = None,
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
    """Maximises the sum of `loglik(params, row)` over the rows of `data`.

    Args:
        loglik: One row's log-likelihood, or a NumPyro distribution for the column `response`.
        init: The start: a pytree of numbers, arrays and declarations such as `jx.positive`.
        data: A pandas or Polars frame, a pytree of arrays, or one array. The first axis is the rows.
        response: The column that a returned distribution describes.
        per_row: If False, `loglik(params, data)` gets whole columns and returns all n terms.
        cov: "observed" (the default), "opg", "HC0" (the default under `prob_weights`), "HC1" or `jx.Cluster`.
        freq_weights: How many identical rows each row stands for: a column's name or an array.
        prob_weights: Inverse sampling probabilities, likewise. Their scale has no effect.
        missing: "raise", "drop" or "keep" (NaN reaches the model), or a dict of these by column.
        throw: If False, a failed fit returns with `.ok` false and NaN errors, in place of `jx.FitError`.
        tol: How near the optimum to stop, in standard errors.
        max_steps: The most Newton steps to try.
        starts: How many starts to try around `init`, or a list of further ones. The best optimum wins.

    >>> import jaxest as jx
    >>> from jax.scipy.stats import norm
    >>> init = {"mean": 0.0, "sd": jx.positive(1.0)}
    >>> fit = jx.mle(lambda p, y: norm.logpdf(y, p["mean"], p["sd"]), init, [1, 2, 3, 6])
    >>> fit.flat.round(6)
    array([3.      , 1.870829])
    """
    return fit_model(
        loglik,
        init,
        data,
        is_likelihood=True,
        response=response,
        per_row=per_row,
        cov=cov,
        freq_weights=freq_weights,
        prob_weights=prob_weights,
        missing=missing,
        throw=throw,
        tol=tol,
        max_steps=max_steps,
        starts=starts,
    )
