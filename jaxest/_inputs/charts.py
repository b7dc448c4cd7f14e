"""Charts: coordinates in which a declared constraint is a box.

The solver knows only boxes. No chart takes a logarithm, so every edge is at a finite distance and an
estimate can reach it. A chart covers one vector or matrix, and holds its fixed entries at their values.
"""

import dataclasses
from typing import Protocol

import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, namespace


class Chart(Protocol):
    """Between coordinates and the free entries of a vector, or of a matrix's lower triangle."""

    def box(self) -> tuple[Array, Array]:
        """The lower and upper bounds of the coordinates."""

    def entries(self, x: Array) -> Array:
        """The free entries at coordinates `x`."""

    def coordinates(self, entries: Array) -> Array:
        """The inverse of `entries`, over leading axes. Invalid entries fall outside the box, or are NaN."""

    def on_edge(self, at_bound: Array, entries: Array) -> Array:
        """Which entries are on an edge, given which coordinates are."""


@dataclasses.dataclass(frozen=True)
class Box:
    low: Array
    high: Array

    def box(self) -> tuple[Array, Array]:
        return self.low, self.high

    def entries(self, x: Array) -> Array:
        return x

    def coordinates(self, entries: Array) -> Array:
        return entries

    def on_edge(self, at_bound: Array, entries: Array) -> Array:
        return at_bound


@dataclasses.dataclass(frozen=True)
class Simplex:
    """Stick-breaking: each entry takes a share of what the earlier ones left of `total`."""

    size: int
    total: Array

    def box(self) -> tuple[Array, Array]:
        return np.zeros(self.size - 1), np.ones(self.size - 1)

    def entries(self, x: Array) -> Array:
        left = jnp.concatenate([jnp.ones(1), jnp.cumprod(1 - x)])
        return self.total * left * jnp.append(x, 1.0)

    def coordinates(self, entries: Array) -> Array:
        left = entries[..., ::-1].cumsum(-1)[..., ::-1]
        return (entries / left)[..., :-1]

    def on_edge(self, at_bound: Array, entries: Array) -> Array:
        return at_bound.any() & ((entries == 0) | (entries == self.total))


@dataclasses.dataclass(frozen=True)
class Ordered:
    """An increasing run between `floor` and `ceiling`, which are None when open.

    With an open end the coordinates are gaps, which keeps a linear predictor linear.
    """

    size: int
    floor: Array | None
    ceiling: Array | None

    @property
    def _between(self) -> Simplex | None:
        closed = self.floor is not None and self.ceiling is not None
        return Simplex(self.size + 1, self.ceiling - self.floor) if closed else None  # type: ignore[operator]

    def box(self) -> tuple[Array, Array]:
        if self._between:
            return self._between.box()
        first = -np.inf if self.floor is None and self.ceiling is None else 0.0
        return np.append(first, np.zeros(self.size - 1)), np.full(self.size, np.inf)

    def entries(self, x: Array) -> Array:
        if self._between:
            return self.floor + self._between.entries(x)[:-1].cumsum()
        if self.ceiling is not None:
            return self.ceiling - x.cumsum()[::-1]
        return x.cumsum() + (0.0 if self.floor is None else self.floor)

    def coordinates(self, entries: Array) -> Array:
        xp = namespace(entries, self.floor, self.ceiling)
        if self._between:
            return self._between.coordinates(xp.diff(entries, prepend=self.floor, append=self.ceiling))
        if self.ceiling is not None:
            return xp.diff(entries, append=self.ceiling)[..., ::-1]
        return xp.diff(entries, prepend=0.0 if self.floor is None else self.floor)

    def on_edge(self, at_bound: Array, entries: Array) -> Array:
        floor = -np.inf if self.floor is None else self.floor
        ceiling = np.inf if self.ceiling is None else self.ceiling
        gaps = jnp.diff(entries, prepend=floor, append=ceiling)
        tied = gaps <= 1e-14 * jnp.abs(entries).max()
        return at_bound.any() & (tied[:-1] | tied[1:])


@dataclasses.dataclass(frozen=True)
class PositiveDefinite:
    """C C' for any lower triangle C. It folds back at a singular matrix, where a diagonal entry is zero.

    Bounds on that diagonal would trap a search: at a first variance of zero, a covariance must change sign.
    """

    size: int

    @property
    def pivots(self) -> Array:
        """Marks the diagonal among the coordinates, and among the entries."""
        return np.equal(*np.tril_indices(self.size))

    def box(self) -> tuple[Array, Array]:
        return np.full(len(self.pivots), -np.inf), np.full(len(self.pivots), np.inf)

    def entries(self, x: Array) -> Array:
        root = jnp.tril(_symmetric(x, self.size))
        return (root @ root.T)[np.tril_indices(self.size)]

    def coordinates(self, entries: Array) -> Array:
        xp = namespace(entries)
        rest, columns = _symmetric(entries, self.size), []
        for j in range(self.size):
            pivot = rest[..., j, j, None]
            columns.append(column := rest[..., j] / xp.where(pivot > 0, pivot, np.nan) ** 0.5)
            rest = rest - column[..., :, None] * column[..., None, :]
        return xp.stack(columns, axis=-1)[(..., *np.tril_indices(self.size))]

    def on_edge(self, at_bound: Array, entries: Array) -> Array:
        rows, columns = np.tril_indices(self.size)
        singular = at_bound[self.pivots]
        return singular[rows] | singular[columns]


@dataclasses.dataclass(frozen=True)
class PartlyFixedMatrix:
    """The free entries themselves, such as a correlation matrix's. They are NaN if it is not definite."""

    size: int
    triangle: Array
    free: Array

    def box(self) -> tuple[Array, Array]:
        return np.full(self.free.sum(), -np.inf), np.full(self.free.sum(), np.inf)

    def entries(self, x: Array) -> Array:
        xp = namespace(x, self.triangle)
        triangle = xp.where(self.free, x[..., np.maximum(self.free.cumsum() - 1, 0)], self.triangle)
        definite = xp.isfinite(PositiveDefinite(self.size).coordinates(triangle)).all(-1, keepdims=True)
        return xp.where(definite, x, np.nan)

    coordinates = entries

    def on_edge(self, at_bound: Array, entries: Array) -> Array:
        return at_bound


def triangle_positions(size: int) -> Array:
    """For each entry of a symmetric matrix, its place in the lower triangle, read row by row."""
    rows, columns = np.indices((size, size))
    outer, inner = np.maximum(rows, columns), np.minimum(rows, columns)
    return outer * (outer + 1) // 2 + inner


def _symmetric(triangle: Array, size: int) -> Array:
    return triangle[..., triangle_positions(size)]
