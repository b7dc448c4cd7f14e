"""What is resampled: observations, groups or clusters, in their strata, and how they lead to rows."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, namespace
from jaxest._inputs.sampling import Clusters, Sampling
from jaxest._inputs.wording import rows_phrase

# Past this many observations a row, splitting the total by binomials is cheaper than drawing each one.
_MOST_COPIES = 64
_ONE = np.int32(1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Units:
    """Each unit counts towards a bin, which is a row or a cluster. Those of one stratum stand together."""

    noun: str = dataclasses.field(metadata={"static": True})
    bins: int = dataclasses.field(metadata={"static": True})
    slots: Array | None = None
    """Each unit's bin, unless unit i is bin i."""
    groups: Array | None = None
    """Each row's bin, unless row i is bin i."""
    scale: Array | None = None
    """What one draw of a row's bin adds to the row's weight, unless that is 1."""
    copies: Array | None = None
    """How many observations each unit stands for, if they are too many to be units themselves."""
    strata: Clusters | None = None
    share_bins: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, sampling: Sampling, strata: Clusters | None = None) -> "Units":
        """`strata` are by row, and divide the sampling's own further."""
        if sampling.clusters:
            units, codes = _clusters(sampling, strata)
        else:
            own = sampling.strata
            strata = strata if own is None else own if strata is None else own.crossed(strata)
            units, codes = _observations(sampling), strata and strata.codes
        if strata is not None:
            slots = np.arange(units.bins) if units.slots is None else units.slots
            order = np.argsort(codes[slots], stable=True)
            copies, strata = (
                None if units.copies is None else units.copies[order],
                Clusters.of(codes[slots][order], strata.name),
            )
            units = dataclasses.replace(units, slots=slots[order], copies=copies, strata=strata)
            if (lonely := np.flatnonzero(units.stratum_sums(units.own) == 1)).size:
                rows = np.flatnonzero(units.to_rows(np.isin(np.arange(units.count), lonely).astype(int)))
                raise ValueError(
                    f"A stratum has only one of the {units.noun}, so it would never vary: see "
                    f"{rows_phrase(sampling.positions(rows))}. Merge it with another."
                )
        is_identity = units.slots is None or np.array_equal(units.slots, np.arange(units.bins))
        return dataclasses.replace(units, slots=None) if is_identity else units

    @property
    def count(self) -> int:
        return self.bins if self.slots is None else len(self.slots)

    @property
    def rows(self) -> int:
        return self.bins if self.groups is None else len(self.groups)

    @property
    def own(self) -> Array:
        """How often each unit occurs in the data."""
        return np.ones(self.count) if self.copies is None else self.copies

    def require_single(self, action: str) -> None:
        if self.copies is not None:
            raise ValueError(
                f"{action} takes the observations one by one, but freq_weights= count over {_MOST_COPIES} a "
                "row. Pass cluster= the rows' numbers to take whole rows."
            )

    def on_rows(self, rows: Array, scale: Array) -> "Units":
        """The same units for some of the rows, whose weights are multiplied by `scale`."""
        groups = rows if self.groups is None else self.groups[rows]
        return dataclasses.replace(
            self, groups=groups, scale=scale if self.scale is None else scale * self.scale[rows]
        )

    def to_rows(self, tally: Array) -> Array:
        """The rows' weights, if each unit counts so many times."""
        tally = tally if self.slots is None else tallied(self.slots, self.bins, tally)
        tally = tally if self.groups is None else tally[self.groups]
        return tally if self.scale is None else tally * self.scale

    def sums(self, values: Array) -> Array:
        """What one count of each unit adds to the weighted sum of the rows of an n by k array."""
        values = values if self.scale is None else values * self.scale[:, None]
        values = values if self.groups is None else Clusters(self.groups, self.bins, "").sums(values)
        return values if self.slots is None else namespace(values, self.slots).asarray(values)[self.slots]

    def stratum_sums(self, values: Array) -> Array:
        """For each unit, the sum over its stratum. It broadcasts against `values`."""
        if self.strata is None:
            return values.sum(0, keepdims=True)
        return self.strata.sums(values.reshape(len(values), -1))[self.strata.codes].reshape(values.shape)

    def centred(self, values: Array, tally: Array) -> Array:
        """The units' values less their stratum's mean."""
        totals = self.stratum_sums(tally * 1.0)[:, None]
        return values - self.stratum_sums(values * tally[:, None]) / (totals + (totals == 0))

    def restratified(self, tally: Array) -> Array:
        """Scaled so that each stratum keeps its size. One that has nothing left is as in the data."""
        totals = self.stratum_sums(tally * 1.0)
        return namespace(tally).where(totals > 0, tally * self.stratum_sums(self.own) / totals, self.own)

    def in_part(self, is_kept: Array, groups: int) -> Array:
        """The tally of a jackknife with so many groups.

        A stratum with fewer units moves less (Kott, 2001).
        """
        if self.strata is None:
            return 1.0 * is_kept
        sizes = self.spans()[1]
        reach = namespace(sizes).minimum((1 - 1 / sizes) / (1 - 1 / groups), 1)
        return 1 + (self.restratified(is_kept) - 1) * reach**0.5

    def spans(self) -> tuple[Array, Array]:
        """For each unit, the first of its stratum, and how many that has."""
        if self.strata is None:
            return 0, self.count
        sizes = tallied(self.strata.codes, self.strata.size)
        return (sizes.cumsum() - sizes)[self.strata.codes], sizes[self.strata.codes]

    def shuffled(self, key: Array) -> Array:
        """The units in a random order, stratum by stratum."""
        order = np.random.default_rng(np.asarray(key)).permutation(self.count)
        return order if self.strata is None else order[np.argsort(self.strata.codes[order], stable=True)]


def tallied(places: Array, size: int, amounts: Array = _ONE) -> Array:
    if namespace(places, amounts) is np:
        return np.bincount(places, np.broadcast_to(amounts, places.shape), size).astype(amounts.dtype)
    # Without these two promises the scatter is many times slower on a CPU.
    return (
        jnp.zeros(size, amounts.dtype)
        .at[places]
        .add(amounts, mode="promise_in_bounds", wrap_negative_indices=False)
    )


def _observations(sampling: Sampling) -> Units:
    noun, copies = "groups" if sampling.groups else "observations", np.asarray(sampling.copies)
    if (partial := np.flatnonzero(copies % 1)).size:
        raise ValueError(
            "Resampling takes the observations that freq_weights count, so they must be whole numbers; see "
            f"{rows_phrase(sampling.positions(partial))}. Or use prob_weights=."
        )
    if copies.mean() > _MOST_COPIES:
        return Units(noun, len(copies), np.flatnonzero(copies), copies=copies[copies > 0], share_bins=True)
    slots, scale = (
        np.arange(len(copies)).repeat(copies.astype(int)),
        sampling.weights if sampling.weighting == "prob" else None,
    )
    return Units(noun, len(copies), slots, scale=scale, share_bins=bool(copies.max() > 1))


def _clusters(sampling: Sampling, strata: Clusters | None) -> tuple[Units, Array]:
    """Also gives each cluster's stratum."""
    (grouping,), weights = sampling.clusters, np.asarray(sampling.weights)
    codes, counted, stratum_of = np.asarray(grouping.codes), weights > 0, np.zeros(grouping.size, int)
    if strata is not None:
        stratum_of[codes[counted]] = strata.codes[counted]
        if (astray := np.flatnonzero(counted & (stratum_of[codes] != strata.codes))).size:
            raise ValueError(
                f"A cluster of {grouping.name} lies in several strata: see "
                f"{rows_phrase(sampling.positions(astray))}. If the labels start again in each stratum, "
                "cluster by a column that combines the two."
            )
    present, scale = np.flatnonzero(np.bincount(codes, counted)), weights if sampling.weighting else None
    return Units(f"clusters of {grouping.name}", grouping.size, present, codes, scale), stratum_of
