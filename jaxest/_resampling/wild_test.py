"""The wild bootstrap of a Wald statistic, with the null imposed and one scoring step in place of a refit.

For a linear model it is the restricted wild cluster bootstrap of Cameron, Gelbach and Miller (2008).
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, namespace
from jaxest._inference.evidence import Evidence
from jaxest._resampling.schemes import Wild
from jaxest._resampling.units import Units
from jaxest._solving.restrictions import whitening


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WildStatistic:
    """In coordinates where the information is the identity and the q restrictions are orthonormal."""

    scores: Array
    """Each unit's, under the null."""
    restrictions: Array
    pulls: Array
    """q by k for each unit: how its score along the restrictions falls as the parameters move."""

    @classmethod
    def of(cls, scores: Array, evidence: Evidence | None, factor: Array, units: Units) -> "WildStatistic":
        """Without `evidence` of the units' information, each has its share of the total."""
        restrictions, xp = whitening(factor)[0] @ factor, namespace(factor)
        if evidence is not None:
            rows = xp.concatenate([restrictions @ matrices for _, matrices in evidence.blocks(units.rows)])
            pulls = units.sums(rows.reshape(units.rows, -1)).reshape(-1, *restrictions.shape)
        else:
            sizes = units.sums(np.ones((units.rows, 1)))
            pulls = (sizes / sizes.sum())[..., None] * restrictions
        return cls(units.sums(scores), restrictions, pulls)

    def at(self, multipliers: Array) -> Array:
        """With the variance CR1, from the scores that are left after the step."""
        step, count = multipliers @ self.scores, len(multipliers)
        left = multipliers[:, None] * (self.scores @ self.restrictions.T) - self.pulls @ step
        variance = left.T @ left * (count / (count - 1)) + jnp.diag((self.restrictions == 0).all(1))
        return (self.restrictions @ step) @ jnp.linalg.solve(variance, self.restrictions @ step)

    def __call__(self, scheme: Wild, token: Array) -> Array:
        return self.at(scheme.multipliers(token))
