"""One use of a parameter, read as a stack of matrices between inputs a and output gradients g.

The gradient of each matrix is the sum over positions of a g'. The positions are the examples, and the
places in a sequence or an image.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxest._arrays import Array
from jaxest._tracing.jaxprs import aval
from jaxest.nn._windows import Window


class Roles(NamedTuple):
    """A shape for an array, and which of those axes count matrices, positions and features."""

    shape: tuple[int, ...]
    stack: Sequence[int]
    positions: Sequence[int]
    features: Sequence[int]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(self.shape[i] for i in axes) for axes in self[1:]]

    def arrange(self, array: Array) -> Array:
        order = [*self.stack, *self.positions, *self.features]
        return array.reshape(self.shape).transpose(order).reshape(self.sizes)


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    kind: str
    eqn: JaxprEqn
    operand: int
    matrices: Window
    """Shaped (matrices, inputs, outputs)."""
    outputs: Roles
    inputs: Roles | None = None
    """None where the parameter acts entry by entry, so that the one input is 1."""

    def activations(self, x: Array) -> Array:
        """Shaped (matrices, positions, inputs). An embedding's one input is the row's number."""
        assert self.inputs is not None
        if self.kind == "convolution":
            x = _patches(self.eqn, x)
        if self.kind == "embedding":
            x = jnp.clip(x[..., _looked_up(self.eqn)[0]].astype(jnp.int32), 0, self.matrices.shape[1] - 1)
        return self.inputs.arrange(x)


def matrix_use(eqn: JaxprEqn, operand: int, window: Window) -> Use | None:
    """The use as a dense layer, a convolution or an embedding, if it is one."""
    use: Use | None = None
    match eqn.primitive.name, operand:
        case "dot_general", _:
            use = _dense(eqn, operand, window)
        case "conv_general_dilated", 1:
            use = _convolution(eqn, window)
        case "gather", 0:
            use = _embedding(eqn, window)
    return None if use is None or use.matrices.repeats else use


def entrywise_use(kind: str, eqn: JaxprEqn, operand: int, window: Window) -> Use:
    """A scale or a bias, whose window is already broadcast. Wherever it repeats is a position."""
    parts = window.with_axes((part,) for part in window.parts)
    positions = [i for i, (_, stride) in enumerate(window.parts) if stride == 0]
    features = _in_stored_order(parts, _others(len(parts.axes), positions))
    return Use(
        kind, eqn, operand, parts.grouped([], [], features), Roles(parts.shape, [], positions, features)
    )


def _dense(eqn: JaxprEqn, operand: int, window: Window) -> Use:
    (summed, x_summed), (paired, x_paired) = (
        (dims[operand], dims[1 - operand]) for dims in eqn.params["dimension_numbers"]
    )
    x_shape, shape = aval(eqn.invars[1 - operand]).shape, aval(eqn.outvars[0]).shape
    free, x_free = _others(len(window.axes), summed, paired), _others(len(x_shape), x_summed, x_paired)
    # The output has the paired axes, then the left operand's free ones, then the right one's.
    start, x_start = (len(paired) + n for n in ((len(x_free), 0) if operand else (0, len(free))))
    shared = [i for i, axis in enumerate(paired) if window.grouped([axis]).repeats]
    stack = _others(len(paired), shared)
    rows, columns = _in_stored_order(window, summed), _in_stored_order(window, free)
    return Use(
        "dense",
        eqn,
        operand,
        window.grouped([paired[i] for i in stack], rows, columns),
        Roles(
            shape,
            stack,
            [*shared, *range(x_start, x_start + len(x_free))],
            [start + free.index(axis) for axis in columns],
        ),
        Roles(
            x_shape,
            [x_paired[i] for i in stack],
            [*(x_paired[i] for i in shared), *x_free],
            [x_summed[summed.index(axis)] for axis in rows],
        ),
    )


def _convolution(eqn: JaxprEqn, window: Window) -> Use | None:
    """Grosse and Martens (2016). Each group of channels is one matrix."""
    _, kernel_axes, (batch, channel, *space) = eqn.params["dimension_numbers"]
    groups, shape = eqn.params["feature_group_count"], aval(eqn.outvars[0]).shape
    outputs, inputs, *extent = (window.shape[i] for i in kernel_axes)
    kernel = window.transposed(kernel_axes).reshaped([groups, outputs // groups, inputs, *extent])
    if kernel is None or eqn.params["batch_group_count"] != 1:
        return None
    rows = _in_stored_order(kernel, range(2, len(kernel.axes)))
    places = [size for axis, taps in zip(space, extent) for size in (shape[axis], taps)]
    patches = (shape[batch], *places, groups, inputs)
    last = len(patches) - 1
    return Use(
        "convolution",
        eqn,
        1,
        kernel.grouped([0], rows, [1]),
        Roles(
            (*shape[:channel], groups, outputs // groups, *shape[channel + 1 :]),
            [channel],
            [axis + (axis > channel) for axis in (batch, *space)],
            [channel + 1],
        ),
        Roles(patches, [last - 1], [0, *range(1, last - 1, 2)], [2 * i - 4 or last for i in rows]),
    )


def _patches(eqn: JaxprEqn, x: Array) -> Array:
    """Shaped (examples, then places and taps for each direction, then channels)."""
    params = eqn.params
    (batch, channel, *space), kernel_axes, output_axes = params["dimension_numbers"]
    margins = [(*edges, gap - 1) for edges, gap in zip(params["padding"], params["lhs_dilation"])]
    x = lax.pad(
        x.transpose([batch, *space, channel]), jnp.zeros((), x.dtype), [(0, 0, 0), *margins, (0, 0, 0)]
    )
    for i in reversed(range(len(space))):
        places = aval(eqn.outvars[0]).shape[output_axes[2 + i]]
        taps = aval(eqn.invars[1]).shape[kernel_axes[2 + i]]
        index = np.add.outer(
            np.arange(places) * params["window_strides"][i], np.arange(taps) * params["rhs_dilation"][i]
        )
        x = jnp.take(x, index, 1 + i, mode="clip")
    return x


def _looked_up(eqn: JaxprEqn) -> list[int]:
    """The columns of a gather's indices that choose something."""
    shape, sizes = aval(eqn.invars[0]).shape, eqn.params["slice_sizes"]
    return [
        i
        for i, axis in enumerate(eqn.params["dimension_numbers"].start_index_map)
        if sizes[axis] < shape[axis]
    ]


def _embedding(eqn: JaxprEqn, window: Window) -> Use | None:
    numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    chosen = [numbers.start_index_map[i] for i in _looked_up(eqn)]
    if len(chosen) != 1 or math.prod(sizes) * window.shape[chosen[0]] != window.size:
        return None
    shape = aval(eqn.outvars[0]).shape
    kept = _others(len(sizes), numbers.collapsed_slice_dims, numbers.operand_batching_dims)
    columns, positions = _in_stored_order(window, kept), _others(len(shape), numbers.offset_dims)
    return Use(
        "embedding",
        eqn,
        0,
        window.grouped([], chosen, [axis for axis in columns if axis not in chosen]),
        Roles(shape, [], positions, [numbers.offset_dims[kept.index(axis)] for axis in columns]),
        Roles((math.prod(shape[i] for i in positions),), [], [0], []),
    )


def _others(rank: int, *taken: Sequence[int]) -> list[int]:
    return [i for i in range(rank) if not any(i in axes for axes in taken)]


def _in_stored_order(window: Window, axes: Sequence[int]) -> list[int]:
    """So that a factor's rows follow the parameter's own, however the network has turned it."""
    return sorted(axes, key=lambda i: -max((stride for _, stride in window.axes[i]), default=0))
