"""Several estimates from the same rows."""

import dataclasses
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxest._arrays import Array, namespace
from jaxest._inference.evidence import Evidence, JointEvidence
from jaxest._inputs.sampling import Placement, Sampling
from jaxest._modelling.functions import Map, pushed, through
from jaxest._resampling.refits import Refits
from jaxest._resampling.runs import Replicator
from jaxest._resampling.schemes import Scheme
from jaxest._solving.verdict import first_failure
from jaxest._sources.origin import Linearised, Origin


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Joint:
    origins: tuple[Origin, ...]
    places: tuple[Placement, ...]
    maps: tuple[tuple[Map, ...], ...]
    """For each estimate, the functions that lead to it from its origin."""
    owners: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """For each estimate, which origin that is."""

    @property
    def status(self) -> Array:
        return first_failure([origin.source.status for origin in self.origins])

    @property
    def offers(self) -> Collection[str]:
        shared = set.intersection(*(set(origin.source.offers) for origin in self.origins))
        return shared if len(self.origins) == 1 else shared & {"leverage"}

    @property
    def on_bound(self) -> Array:
        return np.array([np.any(origin.source.on_bound) for origin in self.origins])

    def evidence(self, sampling: Sampling) -> Evidence:
        members = [origin.evidence() for origin in self.origins]
        return members[0] if len(members) == 1 else JointEvidence(members, self.places, len(sampling.weights))

    def replicator(self, origin: Origin, scheme: Scheme) -> Replicator:
        members = [
            own.replicator(scheme if place.rows is None else scheme.on_rows(place.rows, place.scale))
            for own, place in zip(self.origins, self.places)
        ]

        def make(numbers: Array) -> Refits:
            found = [member.make(numbers) for member in members]
            parts = [through(maps, found[owner].flat) for maps, owner in zip(self.maps, self.owners)]
            status = first_failure([refits.status for refits in found])
            return Refits(namespace(parts).concatenate(parts, axis=1), status, found)

        return Replicator(make, max(member.size for member in members))

    def lineariser(self, origin: Origin) -> Partial:
        members = [self.origins[owner].lineariser() for owner in self.owners]
        return Partial(_Stacked(self.owners), members, self.places, self.maps)


@dataclasses.dataclass(frozen=True)
class _Stacked:
    owners: tuple[int, ...]

    def __call__(
        self,
        members: list[Partial],
        places: Sequence[Placement],
        maps: Sequence,
        weights: Array,
        refit: Refits,
    ) -> Linearised:
        scores, factors = [], []
        for member, own_maps, owner in zip(members, maps, self.owners):
            (rows, scale), own = (places[owner].rows, places[owner].scale), refit.inner[owner]
            found, factor = member(weights if rows is None else weights[rows] * scale, own)
            if rows is not None and scale is not None:
                found = jax.ops.segment_sum(found * scale[:, None], rows, len(weights))
            scores.append(found)
            factors.append(pushed(own_maps, own.flat, factor))
        return jnp.hstack(scores), jax.scipy.linalg.block_diag(*factors)
