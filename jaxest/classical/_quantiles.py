"""Quantiles, with intervals that hold for any distribution."""

from typing import Any

import numpy as np
from scipy import stats

from jaxest._arrays import Array
from jaxest._inputs.vectors import sample
from jaxest._results.estimate import Estimate
from jaxest._results.exact import Exact, Method, state_of
from jaxest._tracing.scope import float64


@float64
def quantile(x: Any, q: Any = 0.5) -> Estimate:
    """Sample quantiles, interpolated as NumPy's are. Each limit is an order statistic.

    The interval covers at least as often as its level, so a limit is infinite where the sample is too small.

    >>> import jaxest as jx
    >>> jx.classical.quantile(range(1, 21)).conf_int()
    array([[ 6., 15.]])
    """
    # SciPy sorts again for each quantile, and is slow at it unless they are in order.
    x, shares = np.sort(sample("x", x)), np.atleast_1d(np.asarray(q, float))
    if shares.ndim > 1 or not ((shares > 0) & (shares < 1)).all() or not 0 < len(shares) == len(set(shares)):
        raise ValueError(
            f"q= holds different probabilities between 0 and 1, such as 0.5 for the median, not {q!r}."
        )

    def limits(level: float) -> tuple[Array, Array]:
        low, high = np.transpose(
            [stats.quantile_test(x, p=share).confidence_interval(level) for share in shares]
        )
        return np.nan_to_num(low, nan=-np.inf), np.nan_to_num(high, nan=np.inf)

    def test(null: Array) -> Array:
        found = [
            stats.quantile_test(x, q=value, p=share) for value, share in zip(np.nan_to_num(null), shares)
        ]
        return np.transpose([(own.statistic, own.pvalue) for own in found])

    labels, values = [f"{100 * share:.10g}%" for share in shares], np.quantile(x, shares)
    named = dict(zip(labels, values)) if np.ndim(q) else values[0]
    state = state_of(named, np.zeros((len(shares),) * 2), "Quantiles", "none", np.nan, label=labels[0])
    return Exact(state, Method("between order statistics", limits, "by signs", test))
