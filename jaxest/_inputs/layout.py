"""Between a pytree of parameters and the flat, labelled vector that results are written in."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxest._arrays import Array, PyTree, namespace
from jaxest._inputs.charts import triangle_positions
from jaxest._inputs.trees import Structure


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array. Its listed entries are all of them, or the lower triangle if it is symmetric."""

    path: str
    shape: tuple[int, ...]
    axis_labels: tuple[tuple[Any, ...] | None, ...] | None = None
    symmetric: bool = False
    fixed: tuple[bool, ...] | None = None
    """For each listed entry, whether it is fixed. None if none is."""

    @property
    def listed(self) -> int:
        size = math.prod(self.shape)
        return size // self.shape[-1] * (self.shape[-1] + 1) // 2 if self.symmetric else size

    @property
    def free(self) -> int:
        return self.listed - sum(self.fixed or ())

    def labels(self) -> list[str]:
        """The labels of the free entries."""
        stem = self.path if self.path[:1] not in ("", "[") else f"theta{self.path}"
        if not self.shape:
            return [stem] * self.free
        axes = [
            names or range(size)
            for names, size in zip(self.axis_labels or itertools.repeat(None), self.shape)
        ]
        if len(axes) == 1 and not self.fixed:  # predictions have millions
            return [f"{stem}[{name}]" for name in axes[0]]
        cells: Iterable[tuple[str, ...]] = itertools.product(*(map(str, axis) for axis in axes))
        if self.symmetric:
            cells = itertools.compress(cells, (i[-1] <= i[-2] for i in np.ndindex(self.shape)))
        labels = (f"{stem}[{','.join(cell)}]" for cell in cells)
        return [label for label, fixed in zip(labels, self.fixed or itertools.repeat(False)) if not fixed]

    def listed_entries(self, array: Array) -> Array:
        return (array[(..., *np.tril_indices(self.shape[-1]))] if self.symmetric else array).ravel()

    def free_among(self, listed: Array) -> Array:
        return listed[~np.array(self.fixed)] if self.fixed else listed

    def fill(self, free: Array, fixed: Array) -> Array:
        """The array from its free and fixed entries, over leading axes."""
        listed, batch = free, free.shape[:-1]
        if self.fixed:
            xp = namespace(free, fixed)
            both = xp.concatenate([free, xp.broadcast_to(fixed, (*batch, fixed.shape[-1]))], axis=-1)
            listed = both[..., np.argsort(np.argsort(self.fixed, kind="stable"))]
        if self.symmetric:
            return listed.reshape(*batch, *self.shape[:-2], -1)[..., triangle_positions(self.shape[-1])]
        return listed.reshape((*batch, *self.shape))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    structure: Structure = dataclasses.field(metadata={"static": True})
    leaves: tuple[Leaf, ...] = dataclasses.field(metadata={"static": True})
    fixed_values: Array = dataclasses.field(default_factory=lambda: np.zeros(0))

    @functools.cached_property
    def names(self) -> list[str]:
        return [label for leaf in self.leaves for label in leaf.labels()]

    @property
    def size(self) -> int:
        return sum(leaf.free for leaf in self.leaves)

    def tree(self, flat: Array) -> PyTree:
        """The pytree whose free entries are the last axis of `flat`."""
        free = split(flat, [leaf.free for leaf in self.leaves])
        fixed = split(self.fixed_values, [leaf.listed - leaf.free for leaf in self.leaves])
        arrays = (leaf.fill(*parts) for leaf, *parts in zip(self.leaves, free, fixed))
        return self.structure.build(array[()] if isinstance(array, np.ndarray) else array for array in arrays)

    def spread(self, flat: Array) -> PyTree:
        """Errors or biases as a pytree: they are 0 for the fixed entries."""
        return dataclasses.replace(self, fixed_values=np.zeros(self.fixed_values.shape)).tree(flat)


def split(flat: Array, sizes: Sequence[int]) -> list[Array]:
    """Consecutive pieces of the last axis."""
    if len(sizes) == 1:
        return [flat]
    ends = list(itertools.accumulate(sizes))
    if isinstance(flat, jax.core.Tracer):
        return list(jax.lax.split(flat, sizes, axis=flat.ndim - 1))
    return [flat[..., end - size : end] for size, end in zip(sizes, ends)]
