"""Wald intervals and tests."""

import dataclasses

import jax
import numpy as np

from jaxest._arrays import Array, namespace, norm
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.reference import critical_value, wald_tail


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


def intervals(linear: Linearisation, ranges: Ranges, level: float) -> Array:
    centre = ranges.link(linear.flat)
    margin = critical_value(level, linear.df)[..., None] * linear.se * ranges.slope(linear.flat)
    return namespace(margin).stack([ranges.unlink(centre - margin), ranges.unlink(centre + margin)], axis=-1)


def t_tests(linear: Linearisation, ranges: Ranges, null: Array) -> tuple[Array, Array]:
    """Each entry's statistic and p-value, on the scale of its interval. NaN for a null out of range."""
    null = np.where((null > ranges.low) & (null < ranges.high), null, np.nan)
    statistic = (ranges.link(linear.flat) - ranges.link(null)) / (linear.se * ranges.slope(linear.flat))
    return statistic, wald_tail(statistic**2, 1.0, linear.df)


def joint_test(linear: Linearisation) -> tuple[Array, Array, Array]:
    """The Wald statistic for `flat` = 0, the number of independent restrictions, and the p-value.

    The statistic is NaN if the restrictions contradict each other or their covariance is singular.
    """
    xp = namespace(linear)
    lengths = norm(linear.factor, axis=1)
    lengths = xp.where(lengths > 0, lengths, 1.0)
    left, sizes, right = xp.linalg.svd(xp.nan_to_num(linear.factor / lengths[:, None]), full_matrices=False)
    independent = sizes > 1e-11
    scaled = linear.flat / lengths
    projected = scaled @ left * independent
    consistent = norm(scaled - left @ projected) <= 1e-6 * (1 + norm(scaled))

    meat = xp.nan_to_num(right @ linear.meat @ right.T) * xp.outer(independent, independent)
    values, vectors = xp.linalg.eigh(meat + xp.diag(~independent) * meat.diagonal().max())
    statistic = ((projected / xp.where(independent, sizes, 1.0) @ vectors) ** 2 / values).sum()
    valid = consistent & (values[0] > 1e-12 * values[-1]) & xp.isfinite(linear.se).all()
    statistic, df = xp.where(valid, statistic, np.nan)[()], independent.sum()
    return statistic, df, wald_tail(statistic, 1.0 * df, linear.df)
