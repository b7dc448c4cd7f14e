"""How many independent questions a test set needs."""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

from jaxest._inference.proportions import wilson
from jaxest._inputs.wording import check_level, check_size

_MOST = 10**15


def size_for_width(
    width: float, *, accuracy: float | None = None, sd: float | None = None, level: float = 0.95
) -> int:
    """The fewest questions for this whole width: of Wilson's interval at `accuracy`, or a mean's with `sd`.

    With neither, it is for an accuracy of 0.5, which needs the most.

    >>> import jaxest as jx
    >>> jx.evaluate.size_for_width(0.02, accuracy=0.9)
    3461
    """
    check_size("width", width, may_be_zero=False)
    check_level(level)
    if sd is None:
        share = _share("accuracy", 0.5 if accuracy is None else accuracy)
        return _least(lambda n: np.ptp(wilson(share, n, level)) <= width)
    if accuracy is not None:
        raise ValueError(
            "Give accuracy= for answers that are right or wrong, or sd= for scores, but not both."
        )
    check_size("sd", sd, may_be_zero=False)
    return _least(lambda n: 2 * stats.t.isf((1 - level) / 2, n - 1) * sd / n**0.5 <= width)


def size_for_power(
    difference: float,
    *,
    sd: float | None = None,
    disagreement: float | None = None,
    power: float = 0.8,
    level: float = 0.95,
) -> int:
    """The fewest questions on which the paired t test of `compare` finds this difference with this power.

    Give the `sd` of the two models' differences on a question or, for answers that are right or wrong, the
    `disagreement`: the share of questions that only one gets right.

    >>> import jaxest as jx
    >>> jx.evaluate.size_for_power(0.5, sd=1)
    34
    """
    check_size("difference", abs(difference), may_be_zero=False)
    check_level(level)
    if (sd is None) == (disagreement is None):
        raise ValueError(
            "Give sd= for scores, or disagreement= for answers that are right or wrong, but not both."
        )
    if disagreement is not None:
        if _share("disagreement", disagreement) < abs(difference):
            raise ValueError(
                f"Models whose accuracies differ by {abs(difference):g} disagree at least that often."
            )
        sd = (disagreement - difference**2) ** 0.5
    check_size("sd", sd, may_be_zero=False)
    if not 1 - level < power < 1:
        raise ValueError(f"power= is between {1 - level:g} and 1, such as 0.8, not {power!r}.")

    def is_enough(n: int) -> bool:
        shift = n * (difference / sd) ** 2  # type: ignore[operator]
        return shift > 1e4 * n or stats.ncf.sf(stats.f.isf(1 - level, 1, n - 1), 1, n - 1, shift) >= power

    return _least(is_enough)


def _share(option: str, given: float) -> float:
    if not 0 <= given <= 1:
        raise ValueError(f"{option}= is a share between 0 and 1, such as 0.85, not {given!r}.")
    return given


def _least(is_enough: Callable[[int], Any]) -> int:
    most = 2
    while not is_enough(most):
        if (most := 2 * most) > _MOST:
            raise ValueError(f"That would take over {_MOST:.0e} questions. Check the units.")
    return bisect.bisect_left(range(most), True, 2, key=is_enough)
