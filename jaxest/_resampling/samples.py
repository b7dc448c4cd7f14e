"""A replicate as the rows that it holds, for statistics that take data and no weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, is_traced, namespace, to_host
from jaxest._resampling.schemes import Folds, Pairs, Runs, Scheme
from jaxest._resampling.units import Units, tallied


@dataclasses.dataclass(frozen=True)
class Samples:
    """Where the number of rows varies, tracing fails, and NumPy makes them."""

    scheme: Scheme
    as_weights: bool

    def __call__(self, number: Array) -> Array:
        """The rows' weights, or the rows."""
        scheme, units = self.scheme, self.scheme.units
        if self.as_weights:
            return scheme.weights_of(number)
        if isinstance(scheme, Pairs):
            return self._rows(self._in_place(to_host(_drawn(scheme, number))))
        if isinstance(scheme, Folds):
            is_kept, order = self._in_place(scheme.folds) != number, self._in_data_order
            if not is_traced(is_kept) or units.count % scheme.count:
                return self._rows(order[np.asarray(is_kept)])
            size = units.count // scheme.count
            return self._rows(_without(order, jnp.flatnonzero(~is_kept, size=size)))
        counts = np.asarray(_tally(scheme, number), int)
        return self._rows(self._in_data_order.repeat(counts[self._in_data_order]))

    def groups(self, most: int) -> Array:
        """Up to `most` sets of places, of one size, that a jackknife leaves out in turn.

        The last may wrap around.
        """
        n = self.scheme.units.count
        if isinstance(self.scheme, Runs):
            size = self.scheme.length * -(-n // (self.scheme.length * most))
            return np.arange(-(-n // size) * size).reshape(-1, size) % n
        size = -(-n // most)
        return self.scheme.units.shuffled(np.zeros(1, int))[
            np.arange(-(-n // size) * size).reshape(size, -1).T % n
        ]

    def without(self, groups: Array, of_replicates: bool, number: Array) -> Array:
        """The data themselves less each of the `groups` in turn, and then each replicate likewise."""
        units, rank = self.scheme.units, np.argsort(self._in_data_order)
        drawn, places = to_host(
            _drawn_and_places(
                self.scheme if of_replicates else None, units.count, np.sort(rank[groups], axis=1), number
            )
        )
        if not self.as_weights:
            return self._rows(to_host(_without(self._in_place(drawn), places)))
        is_kept = (tallied(places, units.count) == 0)[rank]
        shares = 1.0 * is_kept if isinstance(self.scheme, Runs) else units.in_part(is_kept, len(groups))
        return units.to_rows(tallied(drawn, units.count, shares))

    def _in_place(self, values: Array) -> Array:
        return values if self.scheme.units.strata is None else values[self._in_data_order]

    @functools.cached_property
    def _in_data_order(self) -> Array:
        """So that each stratum's rows stay where they were."""
        units = self.scheme.units
        return np.arange(units.count) if units.slots is None else np.argsort(units.slots, stable=True)

    def _rows(self, drawn: Array) -> Array:
        """A cluster's rows stand together, in their order."""
        units, xp = self.scheme.units, namespace(drawn)
        bins = drawn if units.slots is None else xp.asarray(units.slots)[drawn]
        if units.groups is None:
            return bins
        rows, sizes = self._members
        if (sizes == sizes[0]).all():
            return xp.asarray(rows.reshape(len(sizes), -1))[bins].ravel()
        own = sizes[np.asarray(bins)]
        return rows[(sizes.cumsum()[bins] - own.cumsum()).repeat(own) + np.arange(own.sum())]

    @functools.cached_property
    def _members(self) -> tuple[Array, Array]:
        units: Units = self.scheme.units
        assert units.groups is not None
        rows = np.argsort(units.groups, stable=True)
        rows = rows if units.scale is None else rows.repeat(units.scale[rows].astype(int))
        return rows, np.bincount(units.groups[rows], minlength=units.bins)


def require_large_strata(units: Units) -> None:
    """Rows cannot make up for one that is left out, so an error may be off by 1/m in a stratum of m."""
    if units.strata is not None and (size := np.min(units.spans()[1])) < 25:
        raise ValueError(
            f"A jackknife within strata as small as {size} has to reweight the rest of the stratum. Write "
            "the statistic as statistic(data, w)."
        )


@jax.jit
def _drawn(scheme: Pairs, number: Array) -> Array:
    return scheme.drawn(scheme.token(number))


@jax.jit
def _tally(scheme: Scheme, number: Array) -> Array:
    return scheme.tally(scheme.token(number))


@functools.partial(jax.jit, static_argnums=1)
def _drawn_and_places(scheme: Pairs | None, n: int, groups: Array, number: Array) -> tuple[Array, Array]:
    replicate, drawn = number // len(groups) - 1, jnp.arange(n, dtype=jnp.int32)
    if scheme is not None:
        drawn = jnp.where(replicate < 0, drawn, _drawn(scheme, abs(replicate)))
    return drawn, groups[number % len(groups)]


@jax.jit
def _without(values: Array, places: Array) -> Array:
    """The places are in order."""
    kept, method = (
        jnp.arange(len(values) - len(places), dtype=jnp.int32),
        "compare_all" if len(places) < 32 else "scan",
    )
    skipped = jnp.searchsorted(
        (places - jnp.arange(len(places))).astype(jnp.int32), kept, "right", method=method
    )
    return values.at[kept + skipped].get(mode="promise_in_bounds", wrap_negative_indices=False)
