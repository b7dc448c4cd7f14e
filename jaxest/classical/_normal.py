"""The z, t, chi-square and F intervals of normal samples."""

from typing import Any

import numpy as np
from scipy import stats

from jaxest._arrays import Array
from jaxest._inputs.vectors import aligned, numbers, sample
from jaxest._inputs.wording import check_flag, check_size
from jaxest._results.estimate import Estimate
from jaxest._results.exact import Exact, Method, state_of
from jaxest._tracing.scope import float64


@float64
def mean(x: Any, *, sd: float | None = None) -> Estimate:
    """The mean with Student's t interval, or with the z interval if the population's `sd` is known.

    >>> import jaxest as jx
    >>> jx.classical.mean([1, 2, 3, 6]).conf_int().round(3)
    array([[-0.437,  6.437]])
    """
    return _mean("mean", sample("x", x, 2 if sd is None else 1), sd)


def _mean(name: str, x: Array, sd: float | None) -> Estimate:
    if sd is None:
        return _wald(
            name, x.mean(), _spread(x, "the sample") / len(x), len(x) - 1, "from the sample's variance"
        )
    check_size("sd", sd, may_be_zero=False)
    return _wald(name, x.mean(), sd**2 / len(x), np.inf, "from the known sd")


@float64
def mean_difference(
    x: Any, y: Any, *, paired: bool = False, equal_variance: bool = False, sd: Any = None
) -> Estimate:
    """mean(x) - mean(y), with Welch's t interval.

    Args:
        paired: Whether each x goes with the y in the same row.
        equal_variance: Pools the two variances.
        sd: Known standard deviations, for a z interval: one for both, or a pair. If paired, the differences'.

    >>> import jaxest as jx
    >>> print(f"{jx.classical.mean_difference([1, 2, 3, 6], [0, 1, 2]).df:.2f}")
    4.42
    """
    check_flag("paired", paired)
    check_flag("equal_variance", equal_variance)
    if equal_variance and (paired or sd is not None):
        raise ValueError("equal_variance= applies only to independent samples whose sd is not known.")
    if paired:
        first, second = (numbers(column, least=2) for column in aligned({"x": x, "y": y}))
        return _mean("difference", first - second, sd)
    x, y = (sample(name, given, 2 if sd is None else 1) for name, given in (("x", x), ("y", y)))
    difference, sizes = x.mean() - y.mean(), np.array([len(x), len(y)])
    if sd is not None:
        if np.shape(sd) not in ((), (2,)):
            raise ValueError(f"sd= is one number, or one for x and one for y, not {sd!r}.")
        for own in np.ravel(sd):
            check_size("sd", own, may_be_zero=False)
        return _wald("difference", difference, (np.square(sd) / sizes).sum(), np.inf, "from the known sd")
    variances = np.array([x.var(ddof=1), y.var(ddof=1)])
    _spread(x if np.ptp(x) else y, "each sample")
    if equal_variance:
        pooled = np.average(variances, weights=sizes - 1)
        return _wald(
            "difference", difference, (pooled / sizes).sum(), len(x) + len(y) - 2, "from the pooled variance"
        )
    parts = variances / sizes
    df = parts.sum() ** 2 / (parts**2 / (sizes - 1)).sum()
    return _wald("difference", difference, parts.sum(), df, "from each sample's variance (Welch)")


def _wald(name: str, value: float, variance: float, df: float, errors: str) -> Estimate:
    title = "Mean" if name == "mean" else "Difference of means"
    return Estimate._of(state_of(value, variance, title, errors, 0.0, df, name))


@float64
def variance(x: Any, *, mean: float | None = None) -> Estimate:
    """The unbiased variance, with its chi-square interval. `mean` is the population's, if it is known.

    Unlike that of a mean, this interval needs normal data however large the sample. Otherwise use
    `jx.bootstrap`.

    >>> import jaxest as jx
    >>> jx.classical.variance([1, 2, 3, 6]).conf_int().round(2)
    array([[ 1.5 , 64.88]])
    """
    x = sample("x", x, 2)
    value, df = _spread(x, "x"), len(x) - 1
    if mean is not None:
        if not np.isfinite(mean):
            raise ValueError(f"mean= must be a finite number, not {mean!r}.")
        value, df = np.mean((x - mean) ** 2), len(x)
    state = state_of(value, 2 * value**2 / df, "Variance", "for normal data", np.nan, label="variance")
    return Exact(state, _by_ratio(value * df, stats.chi2(df), f"chi-square({df})"))


@float64
def variance_ratio(x: Any, y: Any) -> Estimate:
    """var(x) / var(y), with its F interval. Like `variance`, it needs normal data.

    >>> import jaxest as jx
    >>> jx.classical.variance_ratio([1, 2, 3, 6], [0, 1, 2]).conf_int().round(2)
    array([[ 0.12, 74.87]])
    """
    x, y = sample("x", x, 2), sample("y", y, 2)
    value, dfs = _spread(x, "x") / _spread(y, "y"), (len(x) - 1, len(y) - 1)
    spread = 2 * value**2 * (1 / dfs[0] + 1 / dfs[1])
    state = state_of(value, spread, "Ratio of variances", "for large normal samples", 1.0, label="ratio")
    return Exact(state, _by_ratio(value, stats.f(*dfs), f"F{dfs}"))


def _by_ratio(value: float, law: Any, name: str) -> Method:
    """For a value that has this distribution once it is divided by the truth."""

    def test(null: Array) -> tuple[Array, Array]:
        statistic = value / np.where(null > 0, null, np.nan)
        return statistic, 2 * np.minimum(law.cdf(statistic), law.sf(statistic))

    return Method(
        f"from {name}, for normal data",
        lambda level: value / np.array(law.interval(level)[::-1]),
        f"against {name}",
        test,
    )


def _spread(x: Array, name: str) -> float:
    if not np.ptp(x):
        raise ValueError(
            f"All the values of {name} are equal, so they say nothing of the spread. More data are needed."
        )
    return x.var(ddof=1)
