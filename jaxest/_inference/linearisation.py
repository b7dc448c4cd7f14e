"""A value with a first-order account of its uncertainty."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxest._arrays import Array, eigen_root, equilibrated, is_traced, namespace, norm
from jaxest._inference.covariances import Meat
from jaxest._inputs.limits import check_covariance_size
from jaxest._solving.steps import generic_vector


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Linearisation:
    """The covariance is factor @ meat @ factor.T.

    Keeping the factor avoids squaring a bad condition number, and a function of the value changes only it.
    """

    flat: Array
    factor: Array
    meat: Meat
    df: Array
    """Of the reference t. Under CR2 there is one for each entry."""
    void: Array
    """Directions, as columns, that the data do not determine."""
    barred: Array
    """The entries that have no Wald error: on a bound, at a kink, or moved by a void direction."""
    unshared: Array | None = None
    """A further variance for each entry, that of random effects, whose correlations are not kept."""
    bars_constants: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether the barred entries merely never varied, so that a function of them has the others' error."""

    @classmethod
    def of_covariance(cls, flat: Array, cov: Array) -> "Linearisation":
        scaled, scale = equilibrated(cov)
        return cls.regular(flat, scale[:, None] * eigen_root(scaled, floor=1e-14))

    @classmethod
    def regular(cls, flat: Array, factor: Array, meat: Meat | None = None) -> "Linearisation":
        """With an error for every entry and the normal as the reference. The default meat is the identity."""
        k, meat = len(flat), meat or Meat(np.eye(factor.shape[1]))
        return cls(flat, factor, meat, np.float64(np.inf), np.zeros((k, 0)), np.zeros(k, bool))

    @property
    def variance(self) -> Array:
        variance = namespace(self).einsum("...j,...j->...", self.factor @ self.meat.matrix, self.factor)
        variance = variance if self.unshared is None else variance + self.unshared
        return namespace(self).where(self.barred, np.nan, variance)

    @property
    def se(self) -> Array:
        with np.errstate(invalid="ignore"):
            return namespace(self).sqrt(self.variance)

    @property
    def cov(self) -> Array:
        self._require_correlations()
        check_covariance_size(self.factor.shape[-2])
        cov = self.factor @ self.meat.matrix @ self.factor.mT
        return namespace(self).where(
            self.barred[..., None] | self.barred[..., None, :], np.nan, (cov + cov.mT) / 2
        )

    @property
    def entry_df(self) -> Array:
        """`df`, with an axis for the entries."""
        return self.df if self.meat.leverages else namespace(self.df).asarray(self.df)[..., None]

    def _require_correlations(self) -> None:
        if self.unshared is not None:
            raise ValueError(
                "These errors include those of random effects, whose correlations are not kept. Compute what "
                "you need inside the function that .predict() takes."
            )

    def under(self, meat: Meat, df: Array) -> "Linearisation":
        df = meat.leverages.satterthwaite_df(self.factor) if meat.leverages else df
        return dataclasses.replace(self, meat=meat, df=df)

    def mapped(self, linearised: Callable[[Array, Array], tuple[Array, Array]]) -> "Linearisation":
        """The delta method, given a function's value and derivatives along columns. No Jacobian is formed.

        A function along whose gradient the void directions cancel keeps its error.
        """
        self._require_correlations()
        void = self.void if is_traced(self.void) else self.void[:, self.void.any(0)]
        pinned, scramble = self.barred & (void == 0).all(1), generic_vector(len(self.flat))[:, None]
        directions = [self.factor, void, void * scramble, pinned[:, None] * scramble]
        value, slopes = linearised(self.flat, namespace(directions).concatenate(directions, axis=1))
        xp = namespace(value, slopes)
        factor, void, uncancelled, held = xp.split(
            slopes, np.cumsum([d.shape[1] for d in directions[:-1]]), 1
        )
        negligible = xp.minimum(1e-5 * abs(uncancelled), 0.05 * norm(factor, axis=1)[:, None])
        void = xp.where(abs(void) > negligible, void, 0.0)
        barred = ((held[:, 0] != 0) & pinned.any() & (not self.bars_constants)) | (void != 0).any(1)
        barred |= pinned.any() & (factor == 0).all(1)  # as for the square of a value that is on a bound at 0
        return dataclasses.replace(self, flat=value, factor=factor, void=void, barred=barred).under(
            self.meat, self.df
        )
