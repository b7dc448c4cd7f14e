"""Intervals for a proportion."""

import numpy as np

from jaxest._arrays import Array
from jaxest._inference.reference import critical_value, wald_tail


def wilson(share: Array, trials: Array, level: float, df: float = np.inf) -> tuple[Array, Array]:
    """The values that the score test accepts. The number of trials may be an effective one."""
    pull = critical_value(level, df) ** 2 / trials
    centre, margin = share + pull / 2, np.sqrt(pull * (share * (1 - share) + pull / 4))
    return np.where(share > 0, centre - margin, 0) / (1 + pull), np.where(
        share < 1, (centre + margin) / (1 + pull), 1
    )


def score_test(share: Array, trials: Array, null: Array, df: float = np.inf) -> tuple[Array, Array]:
    statistic = (share - null) / np.sqrt(null * (1 - null) / trials)
    return statistic, wald_tail(statistic**2, 1.0, df)
