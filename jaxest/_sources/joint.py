"""Several estimates from the same rows."""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import jax
import numpy as np

from jaxest._arrays import Array, namespace
from jaxest._inference.evidence import Evidence, JointEvidence
from jaxest._inputs.sampling import Placement, Sampling
from jaxest._modelling.functions import Map, on_each
from jaxest._resampling.refits import Refits
from jaxest._solving.verdict import CONVERGED
from jaxest._sources.origin import Origin, Run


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

    def replicates(self, origin: Origin, run: Run) -> Refits:
        found = []
        for own, place in zip(self.origins, self.places):
            scheme = run.scheme if place.rows is None else run.scheme.on_rows(place.rows, place.scale)
            found.append(own.replicates(Run(scheme, run.total, lambda n: run.advance(n / len(self.origins)))))
        parts = [through(maps, found[owner].flat) for maps, owner in zip(self.maps, self.owners)]
        return Refits(np.concatenate(parts, axis=1), first_failure([refits.status for refits in found]))


def through(maps: Sequence[Map], replicates: Array) -> Array:
    for fn in maps:
        replicates = np.asarray(on_each(fn, replicates))
    return replicates


def first_failure(statuses: Sequence[Array]) -> Array:
    xp = namespace(statuses)
    return functools.reduce(lambda first, later: xp.where(first != CONVERGED, first, later), statuses)
