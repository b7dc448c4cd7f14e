"""A replicate as the rows that it holds, for statistics that take data and no weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, is_traced, namespace, to_host
from jaxest._resampling.schemes import Folds, Pairs, Runs, Scheme
from jaxest._resampling.units import Units, tallied

WHOLE = -1
"""The number that stands for the data themselves."""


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
            return self._rows(
                to_host(_drawn(scheme, number))[self._in_data_order if units.strata else slice(None)]
            )
        if isinstance(scheme, Folds):
            size = units.count - units.count // scheme.count if units.count % scheme.count == 0 else None
            return self._rows(self._kept(np.arange(units.count), scheme.folds != number, size))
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

    def without(self, number: Array, places: Array) -> Array:
        """Replicate `number` of the pairs bootstrap, or the `WHOLE` data, less the units at some places."""
        n, xp = self.scheme.units.count, namespace(number, places)
        drawn, is_kept = np.arange(n), tallied(places, n) == 0
        if isinstance(self.scheme, Pairs):
            drawn = xp.where(number == WHOLE, drawn, to_host(_drawn(self.scheme, xp.maximum(number, 0))))
        if self.as_weights:
            return self.scheme.units.to_rows(tallied(xp.asarray(drawn), n, is_kept * 1.0))
        return self._rows(self._kept(drawn, is_kept, n - len(places)))

    @functools.cached_property
    def _in_data_order(self) -> Array:
        """So that each stratum's rows stay where they were."""
        units = self.scheme.units
        return np.arange(units.count) if units.slots is None else np.argsort(units.slots, stable=True)

    def _kept(self, drawn: Array, is_kept: Array, size: int | None) -> Array:
        order = self._in_data_order
        if size is None or not is_traced(is_kept):
            return drawn[order][np.asarray(is_kept)[order]]
        return jnp.asarray(drawn)[order][jnp.flatnonzero(is_kept[order], size=size)]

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


@jax.jit
def _drawn(scheme: Pairs, number: Array) -> Array:
    return scheme.drawn(scheme.token(number))


@jax.jit
def _tally(scheme: Scheme, number: Array) -> Array:
    return scheme.tally(scheme.token(number))
