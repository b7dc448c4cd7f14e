"""Which entries of a parameter an array holds, after reshapes, transposes, slices and broadcasts."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxest._arrays import Array
from jaxest._tracing.jaxprs import aval
from jaxest._tracing.linearity import IDENTITIES

Axis = tuple[tuple[int, int], ...]
"""Sizes with their strides, from the slowest to the fastest. A stride of 0 repeats an entry."""


@dataclasses.dataclass(frozen=True)
class Joined:
    """Parameters that the network concatenates, such as the gates of an LSTM."""

    pieces: tuple["Window", ...]
    axis: int


@dataclasses.dataclass(frozen=True)
class Window:
    """A strided view of the flattened source, which is a leaf's number or a concatenation."""

    source: int | Joined
    offset: int
    axes: tuple[Axis, ...]

    @classmethod
    def whole(cls, source: int | Joined, shape: Sequence[int]) -> "Window":
        return cls(source, 0, tuple(_merged([(n, math.prod(shape[i + 1 :]))]) for i, n in enumerate(shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(size for size, _ in axis) for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def parts(self) -> Axis:
        return tuple(itertools.chain(*self.axes))

    @property
    def repeats(self) -> bool:
        return any(stride == 0 for _, stride in self.parts)

    @property
    def leaves(self) -> tuple[int, ...]:
        if isinstance(self.source, int):
            return (self.source,)
        return tuple(leaf for piece in self.source.pieces for leaf in piece.leaves)

    def with_axes(self, axes: Iterable[Axis]) -> "Window":
        return dataclasses.replace(self, axes=tuple(map(_merged, axes)))

    def grouped(self, *groups: Sequence[int]) -> "Window":
        """With one axis for each group of axes. Any other axis is read at its start."""
        return self.with_axes(tuple(part for i in group for part in self.axes[i]) for group in groups)

    def transposed(self, order: Iterable[int]) -> "Window":
        return self.with_axes(self.axes[i] for i in order)

    def broadcast(self, shape: Sequence[int], places: Iterable[int] | None = None) -> "Window":
        own = dict(zip(range(len(shape)) if places is None else places, self.axes))
        return self.with_axes(own.get(i) or ((n, 0),) for i, n in enumerate(shape))

    def reshaped(self, shape: Sequence[int]) -> "Window | None":
        left, axes = list(_merged(self.parts))[::-1], []
        for n in shape:
            axis = []
            while n > 1:
                size, stride = left.pop()
                taken = min(n, size)
                if max(n, size) % taken:
                    return None
                if taken < size:
                    left.append((size // taken, stride))
                axis.append((taken, stride * (size // taken)))
                n //= taken
            axes.append(tuple(axis))
        return self.with_axes(axes)

    def sliced(self, starts: Sequence[int], shape: Sequence[int], steps: Sequence[int]) -> "Window | None":
        offset, axes = self.offset, []
        for axis, old, start, new, step in zip(self.axes, self.shape, starts, shape, steps):
            if new != old:
                if len(axis) != 1 or new == 0:
                    return None
                offset, axis = offset + int(start) * axis[0][1], ((new, axis[0][1] * int(step)),)
            axes.append(axis)
        return dataclasses.replace(self, offset=offset).with_axes(axes)

    def take(self, leaves: Any, xp: Any = jnp) -> Array:
        """The entries, by slices and reshapes, which cost less than a gather. None may repeat."""
        if isinstance(self.source, Joined):
            array = xp.concatenate([piece.take(leaves, xp) for piece in self.source.pieces], self.source.axis)
        else:
            array = leaves[self.source]
        array, parts = array.reshape(-1)[self.offset :], self.parts
        order = sorted(range(len(parts)), key=lambda i: -parts[i][1])
        for size, stride in (parts[i] for i in order):
            if (short := size * stride - array.shape[-1]) > 0:
                array = xp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, short)])
            array = array[..., : size * stride].reshape(*array.shape[:-1], size, stride)
        return array[..., 0].transpose(np.argsort(order).tolist()).reshape(self.shape)


def _merged(parts: Iterable[tuple[int, int]]) -> Axis:
    """The shortest description of an axis, so that equal windows compare equal."""
    kept: list[tuple[int, int]] = []
    for size, stride in parts:
        if size != 1 and kept and kept[-1][1] == size * stride:
            kept[-1] = (kept[-1][0] * size, stride)
        elif size != 1:
            kept.append((size, stride))
    return tuple(kept)


def rearranged(eqn: JaxprEqn, window: Window) -> list[Window] | None:
    """The windows on the outputs of an equation that only moves entries about, or else None."""
    name, params = eqn.primitive.name, eqn.params
    shapes, rank = [aval(var).shape for var in eqn.outvars], len(window.axes)
    windows: list[Window | None] = [None]
    if name in IDENTITIES or name == "convert_element_type":
        windows = [window]
    elif name == "transpose":
        windows = [window.transposed(params["permutation"])]
    elif name == "broadcast_in_dim":
        windows = [window.broadcast(shapes[0], params["broadcast_dimensions"])]
    elif name in ("reshape", "squeeze") and (name == "squeeze" or params["dimensions"] is None):
        windows = [window.reshaped(shapes[0])]
    elif name == "tile":
        windows = [window.with_axes(((count, 0), *axis) for count, axis in zip(params["reps"], window.axes))]
    elif name == "slice":
        windows = [window.sliced(params["start_indices"], shapes[0], params["strides"] or [1] * rank)]
    elif name in ("split", "unstack"):
        along = np.eye(rank, dtype=int)[params["axis"]]
        sizes = params.get("sizes", [1] * len(shapes))
        pieces = [
            window.sliced(start * along, np.where(along, size, window.shape).tolist(), [1] * rank)
            for start, size in zip(np.cumsum([0, *sizes]), sizes)
        ]
        windows = [piece and piece.reshaped(shape) for piece, shape in zip(pieces, shapes)]
    found = [window for window in windows if window is not None]
    return found if len(found) == len(shapes) else None
