"""Wald intervals and tests."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxest._arrays import Array, is_traced, namespace, norm
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.reference import critical_value, wald_tail
from jaxest._solving.restrictions import whitening


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ranges:
    """Each entry's range. Inference is on log(x - low) - log(high - x), without the term of an open end."""

    low: Array
    high: Array

    @classmethod
    def same(cls, size: int, low: float = -np.inf, high: float = np.inf) -> "Ranges":
        return cls(np.full(size, low), np.full(size, high))

    def _cases(self, both: Array, low: Array, high: Array, neither: Array) -> Array:
        has_low, has_high = self.low > -np.inf, self.high < np.inf
        xp = namespace(self, both, neither)
        return xp.where(has_low, xp.where(has_high, both, low), xp.where(has_high, high, neither))

    def _gaps(self, x: Array) -> tuple[Array, Array]:
        xp = namespace(self, x)
        return xp.where(self.low > -np.inf, x - self.low, 1.0), xp.where(
            self.high < np.inf, self.high - x, 1.0
        )

    def link(self, x: Array) -> Array:
        xp, (above, below) = namespace(self, x), self._gaps(x)
        linked = xp.log(above) - xp.log(below)
        return self._cases(linked, linked, linked, x)

    def slope(self, x: Array) -> Array:
        above, below = self._gaps(x)
        return self._cases(1 / above + 1 / below, 1 / above, 1 / below, 0 * above + 1)

    def unlink(self, linked: Array) -> Array:
        xp = namespace(self, linked)
        low, high = (xp.where(xp.isinf(end), 0.0, end) for end in (self.low, self.high))
        odds = xp.exp(self._cases(linked, linked, linked, 0 * low))
        return self._cases(low + (high - low) / (1 + 1 / odds), low + odds, high - 1 / odds, linked)


def intervals(flat: Array, se: Array, df: Array, ranges: Ranges, level: float) -> Array:
    centre, margin = ranges.link(flat), critical_value(level, df) * se * ranges.slope(flat)
    return namespace(margin).stack([ranges.unlink(centre - margin), ranges.unlink(centre + margin)], axis=-1)


def t_tests(linear: Linearisation, ranges: Ranges, null: Array) -> tuple[Array, Array]:
    """Each entry's statistic and p-value, on the scale of its interval. NaN for a null out of range."""
    null = np.where((null > ranges.low) & (null < ranges.high), null, np.nan)
    statistic = (ranges.link(linear.flat) - ranges.link(null)) / (linear.se * ranges.slope(linear.flat))
    return statistic, wald_tail(statistic**2, 1.0, linear.entry_df)


class Restrictions(NamedTuple):
    """Restrictions turned so that their rows of the factor are orthonormal. Redundant ones become zero."""

    values: Array
    directions: Array
    independent: Array
    consistent: Array
    """Whether the redundant ones agree with the others."""

    @classmethod
    def of(cls, linear: Linearisation) -> "Restrictions":
        ruler, independent = whitening(linear.factor)
        values, directions = ruler @ linear.flat, ruler @ namespace(linear).nan_to_num(linear.factor)
        lengths = norm(linear.factor, axis=1)
        misfit = abs(linear.flat - linear.factor @ (values @ directions))
        return cls(values, directions, independent, (misfit <= 1e-6 * (lengths * (1 + norm(values)))).all())

    def spread(self, linear: Linearisation) -> Array:
        """Their covariance."""
        return namespace(linear).nan_to_num(self.directions @ linear.meat.matrix @ self.directions.T)

    def reference(self, linear: Linearisation) -> tuple[Array, Array]:
        """The denominator's degrees of freedom, and what to multiply a statistic by before it meets them."""
        if linear.meat.leverages is None:
            return linear.df, 1.0
        directions = self.directions if is_traced(self) else self.directions[self.independent]
        eta, q = linear.meat.leverages.hotelling_df(directions[None])[0], len(directions)
        return eta - q + 1, (eta - q + 1) / eta


class Outcome(NamedTuple):
    statistic: Array
    df: Array
    p_value: Array
    denominator_df: Array


def joint_test(linear: Linearisation) -> Outcome:
    """The Wald test of `flat` = 0, whose `df` counts the independent restrictions.

    The statistic is NaN if the restrictions contradict each other or their covariance is singular.
    """
    xp, restrictions = namespace(linear), Restrictions.of(linear)
    spread, df = restrictions.spread(linear), restrictions.independent.sum()
    values, vectors = xp.linalg.eigh(spread + xp.diag(~restrictions.independent) * spread.diagonal().max())
    statistic = ((restrictions.values @ vectors) ** 2 / values).sum()
    denominator_df, shrinkage = restrictions.reference(linear)
    valid = restrictions.consistent & (values[0] > 1e-12 * values[-1]) & xp.isfinite(linear.se).all()
    statistic = xp.where(valid & (denominator_df > 0), statistic, np.nan)[()]
    return Outcome(statistic, df, wald_tail(statistic * shrinkage, 1.0 * df, denominator_df), denominator_df)


def adjusted(p_values: Array, method: str) -> Array:
    """P-values that allow for all the tests made: "bonferroni", "holm" or "bh". NaN is no test."""
    order = np.argsort(p_values)[: (m := int((~np.isnan(p_values)).sum()))]
    ordered, ranks, result = p_values[order], np.arange(1, m + 1), p_values.copy()
    if method == "bonferroni":
        result[order] = m * ordered
    elif method == "holm":
        result[order] = np.maximum.accumulate((m + 1 - ranks) * ordered)
    else:
        result[order] = np.minimum.accumulate((m / ranks * ordered)[::-1])[::-1]
    return np.minimum(result, 1.0)
