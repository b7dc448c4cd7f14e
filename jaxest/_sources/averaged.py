"""The mean of a function of the parameters and a row, over rows that are themselves a sample."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxest._arrays import Array, namespace, norm, to_host
from jaxest._inference.evidence import Evidence, JointEvidence
from jaxest._inputs.sampling import Placement, Sampling
from jaxest._modelling.functions import at_failure
from jaxest._modelling.rows import Means
from jaxest._resampling.refits import Refits, mapped
from jaxest._resampling.runs import Replicator
from jaxest._resampling.schemes import Scheme
from jaxest._solving.problem import along
from jaxest._solving.verdict import CONVERGED
from jaxest._sources.origin import Linearised, Origin


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Averaged:
    """Its coordinates are the fit's, and then one for each mean at the fitted parameters."""

    fit: Origin
    means: Means
    flat: Array
    """The fitted parameters."""
    scale: Array
    """About each mean's standard error, were the parameters known."""

    @classmethod
    def of(cls, fit: Origin, means: Means, flat: Array) -> "Averaged":
        spread = norm(to_host(_deviations(means, flat)).T * fit.sampling.weights**0.5, axis=1)
        return cls(fit, means, flat, spread)

    @property
    def status(self) -> Array:
        return self.fit.source.status

    @property
    def offers(self) -> Collection[str]:
        return {"leverage"} & set(self.fit.source.offers)

    @property
    def on_bound(self) -> Array:
        return self.fit.source.on_bound

    def evidence(self, sampling: Sampling) -> Evidence:
        fit = self.fit.evidence()
        evidence = JointEvidence(
            [fit, _MeanEvidence(self, fit.free)], [Placement()] * 2, len(sampling.weights)
        )
        evidence.residual_df = fit.residual_df
        return evidence

    def replicator(self, origin: Origin, scheme: Scheme) -> Replicator:
        fit, means = (
            self.fit.replicator(scheme),
            mapped(Partial(_replicate, self.means), scheme, 8 * len(self.scale)),
        )
        return fit._replace(make=lambda numbers: means.make(numbers, fit.make(numbers)))

    def lineariser(self, origin: Origin) -> Partial:
        return Partial(_linearised, self.fit.lineariser(), self.means)


class _MeanEvidence(Evidence):
    def __init__(self, source: Averaged, free: Array) -> None:
        scale = namespace(source.scale).where(source.scale > 0, source.scale, 1.0)
        super().__init__(lambda: to_host(_deviations(source.means, source.flat)) / scale, len(scale), free)
        self._means = source.means
        self._shares: Array = None

    def information(self, rows: Array) -> Array:
        if self._shares is None:
            self._shares = to_host(_shares(self._means))
        return self._shares[rows][..., None] * np.eye(self.size)


_deviations = jax.jit(Means.deviations)
_shares = jax.jit(Means.shares)


def _replicate(means: Means, weights: Array, refit: Refits) -> Refits:
    means, is_sound = dataclasses.replace(means, weights=weights), refit.status == CONVERGED
    flat = jax.lax.cond(is_sound, lambda: means(refit.flat), lambda: at_failure(means, refit.flat))
    return Refits(flat, refit.status, refit)


def _linearised(fit: Partial, means: Means, weights: Array, refit: Refits) -> Linearised:
    (scores, factor), means, flat = (
        fit(weights, refit.inner),
        dataclasses.replace(means, weights=weights),
        refit.inner.flat,
    )
    through_fit = along(means, flat, factor)[1].T
    return jnp.hstack([scores, means.deviations(flat)]), jnp.hstack([through_fit, jnp.eye(len(through_fit))])
