"""Proportions, and the difference of two."""

from typing import Any

import numpy as np
from scipy import stats

from jaxest._arrays import Array
from jaxest._inference.proportions import wilson
from jaxest._inputs.vectors import aligned, flags
from jaxest._inputs.wording import check_choice
from jaxest._results.estimate import Estimate
from jaxest._results.exact import Exact, Method, by_wilson, state_of
from jaxest._tracing.scope import float64

_ERRORS = "binomial"


@float64
def proportion(successes: Any, trials: int | None = None, *, method: str = "wilson") -> Estimate:
    """The share of successes, from their count and that of the trials, or from a column of 0 and 1.

    `method` is "wilson", "clopper-pearson", which never covers less than its level, or "wald", which covers
    badly near 0 and 1. `.summary(null=)` gives the test that goes with the interval.

    >>> import jaxest as jx
    >>> jx.classical.proportion(418, 500).conf_int().round(4)
    array([[0.801 , 0.8659]])
    """
    check_choice("method", method, ["wilson", "clopper-pearson", "wald"])
    count, n = _counts("successes", successes if trials is None else (successes, trials), trials is not None)
    share = count / n
    state = state_of(share, share * (1 - share) / n, "Proportion", _ERRORS, np.nan, label="proportion")
    if method == "wilson":
        return Exact(state, by_wilson(share, n))
    if method == "wald":
        if count in (0, n):
            raise ValueError(f'With {count} of {n}, the Wald interval has no width. Use method="wilson".')
        return Estimate._of(state)

    def test(null: Array) -> tuple[Array, Array]:
        law = stats.binom(n, null)
        return count + 0 * null, np.minimum(2 * np.minimum(law.cdf(count), law.sf(count - 1)), 1)

    limits = stats.binomtest(count, n).proportion_ci
    return Exact(state, Method("Clopper and Pearson's", limits, "by twice the smaller binomial tail", test))


@float64
def proportion_difference(x: Any, y: Any) -> Estimate:
    """The difference of two independent proportions, with Newcombe's interval.

    Each of `x` and `y` is a column of 0 and 1, or a tuple (successes, trials). For two models that answer
    the same questions, use `jx.evaluate.compare`.

    >>> import jaxest as jx
    >>> jx.classical.proportion_difference((56, 70), (48, 80)).conf_int().round(4)
    array([[0.0524, 0.3339]])
    """
    given = {"x": x, "y": y}
    counts, sizes = np.transpose(
        [_counts(name, own, isinstance(own, tuple) and len(own) == 2) for name, own in given.items()]
    )
    shares = counts / sizes
    difference, pooled = shares[0] - shares[1], counts.sum() / sizes.sum()

    def limits(level: float) -> tuple[Array, Array]:
        low, high = wilson(shares, sizes, level)
        below, above = shares - low, high - shares
        return difference - np.hypot(below[0], above[1]), difference + np.hypot(above[0], below[1])

    def test(null: Array) -> tuple[Array, Array]:
        if null.any():
            raise ValueError("Only a difference of 0 is tested. See whether .conf_int() holds any other.")
        statistic = difference / np.sqrt(pooled * (1 - pooled) * (1 / sizes).sum()) if difference else 0.0
        return np.array(statistic), 2 * stats.norm.sf(abs(statistic))

    state = state_of(
        difference,
        (shares * (1 - shares) / sizes).sum(),
        "Difference of proportions",
        _ERRORS,
        0.0,
        label="difference",
    )
    return Exact(state, Method("Newcombe's, from Wilson's", limits, "by the score", test))


def _counts(name: str, given: Any, is_counted: bool) -> tuple[int, int]:
    if not is_counted:
        if np.ndim(given) == 0:
            raise TypeError(f"{name} is one number, so it needs the number of trials too.")
        values = flags(*aligned({name: given}))
        return int(values.sum()), len(values)
    count, n = given
    if np.ndim(count) or np.ndim(n) or count % 1 or n % 1 or not 0 <= count <= n or not n:
        raise ValueError(
            f"Successes and trials are whole numbers, with no more successes than trials, not {given!r}."
        )
    return int(count), int(n)
