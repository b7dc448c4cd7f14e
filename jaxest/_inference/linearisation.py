"""A value with a first-order account of its uncertainty."""

import dataclasses

import jax
import numpy as np

from jaxest._arrays import Array, namespace, norm


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Linearisation:
    """The covariance is factor @ meat @ factor.T.

    Keeping the factor avoids squaring a bad condition number, and a function of the value changes only it.
    """

    flat: Array
    factor: Array
    meat: Array
    df: Array
    void: Array
    """Directions, as columns, that the data do not determine."""
    barred: Array
    """The entries that have no Wald error: on a bound, at a kink, or moved by a void direction."""

    @classmethod
    def of_covariance(cls, flat: Array, cov: Array) -> "Linearisation":
        xp, k = namespace(flat, cov), len(flat)
        scale = xp.where(cov.diagonal() > 0, cov.diagonal(), 1.0) ** 0.5
        values, vectors = xp.linalg.eigh(cov / scale / scale[:, None])
        factor = scale[:, None] * vectors * xp.where(values > 1e-14, values, 0.0) ** 0.5
        return cls(flat, factor, np.eye(k), np.float64(np.inf), np.zeros((k, 0)), np.zeros(k, bool))

    @property
    def variance(self) -> Array:
        variance = ((self.factor @ self.meat) * self.factor).sum(-1)
        return namespace(self).where(self.barred, np.nan, variance)

    @property
    def se(self) -> Array:
        with np.errstate(invalid="ignore"):
            return namespace(self).sqrt(self.variance)

    @property
    def cov(self) -> Array:
        cov = self.factor @ self.meat @ self.factor.mT
        return namespace(self).where(
            self.barred[..., None] | self.barred[..., None, :], np.nan, (cov + cov.mT) / 2
        )

    def mapped(self, value: Array, jacobian: Array) -> "Linearisation":
        """The delta method. A function along whose gradient the void directions cancel keeps its error."""
        xp = namespace(self, jacobian)
        factor, void = jacobian @ self.factor, jacobian @ self.void
        negligible = xp.minimum(1e-5 * abs(jacobian) @ abs(self.void), 0.05 * norm(factor, axis=1)[:, None])
        void = xp.where(abs(void) > negligible, void, 0.0)
        pinned = self.barred & (self.void == 0).all(1)
        barred = ((jacobian != 0) & pinned).any(1) | (void != 0).any(1)
        barred |= pinned.any() & (factor == 0).all(1)  # as for the square of a value that is on a bound at 0
        return dataclasses.replace(self, flat=value, factor=factor, void=void, barred=barred)
