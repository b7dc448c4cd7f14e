"""Traces a function against the data, to learn what it computes and which columns it reads."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxest._arrays import Array, PyTree, is_traced
from jaxest._inputs.columns import Column
from jaxest._inputs.groups import Mask
from jaxest._inputs.layout import Layout
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.table import Table
from jaxest._tracing.capture import Captured, capture_each, used_inputs
from jaxest._tracing.devices import cores
from jaxest._tracing.fresh import UNTRACEABLE, trace
from jaxest._tracing.jaxprs import aval, walk
from jaxest._tracing.streams import must_stream

Outputs = Callable[[PyTree, PyTree, Callable[[Column], Array]], tuple[list[Array], Any]]
"""From the parameters, a row, and a way to take any column's value in it: arrays, and notes on them."""


@dataclasses.dataclass(frozen=True)
class Model:
    outputs: list[Captured]
    """Each takes the flat parameters, then the used columns."""
    used: list[Column]
    dtypes: list[type]
    notes: Any

    def on(self, columns: Sequence[Column]) -> "Model":
        """The same function of other columns with the same names."""
        by_name = {column.name: column for column in columns}
        for old, dtype in zip(self.used, self.dtypes):
            if (new := by_name.get(old.name)) is None:
                raise ValueError(f"The model reads {old.title}, which these data lack. Add it.")
            if new.shape[1:] != old.shape[1:]:
                raise ValueError(
                    f"A row of {old.title} must have shape {old.shape[1:]}, not {new.shape[1:]}."
                )
            if dtype is not np.float64 and not new.traced and new.discrete_dtype is None:
                raise ValueError(f"The model uses {old.title} as an index or a flag. Give it whole numbers.")
        return dataclasses.replace(self, used=[by_name[column.name] for column in self.used])

    @property
    def is_large(self) -> bool:
        return must_stream(8 * sum(math.prod(column.shape) for column in self.used))

    def arrays(self, sampling: Sampling, *, borrow: bool = False) -> tuple[Array, ...]:
        """The used columns as the model takes them, on the rows that are kept. Without `borrow`, copies."""
        return tuple(_array(column, dtype, sampling, borrow) for column, dtype in zip(self.used, self.dtypes))


def _array(column: Column, dtype: type, sampling: Sampling, borrow: bool) -> Array:
    if isinstance(column, Mask) and sampling.groups is not None:
        return sampling.groups.mask
    if borrow and dtype is np.float64:
        return column.floats if sampling.kept is None else column.floats_on(sampling.kept)
    values = sampling.gather(column.floats)
    if is_traced(values):
        return values.astype(dtype)
    if dtype is not np.float64:
        if not is_traced(sampling.weights) and (np.isnan(values).T & (sampling.weights > 0)).any():
            raise ValueError(
                f"The model uses {column.title} as an index or a flag, which cannot hold NaN. Fill its gaps "
                'with a code of their own, or pass missing="drop" for it.'
            )
        values = np.nan_to_num(values)
    return aligned_copy(values, dtype)


def aligned_copy(values: Array, dtype: Any) -> Array:
    """JAX shares a host buffer that starts on a multiple of 64 bytes, and would copy any other again."""
    buffer = np.empty(values.size * np.dtype(dtype).itemsize + 64, np.uint8)
    offset = -buffer.ctypes.data % 64
    copy: Array = np.ndarray(values.shape, dtype, buffer, offset)
    if copy.size < 2**21:
        copy[...] = values
        return copy
    with ThreadPoolExecutor(cores()) as pool:  # most of the time goes to faulting in the new pages
        list(
            pool.map(
                np.copyto, *(np.array_split(a, cores()) for a in (copy, values.astype(dtype, copy=False)))
            )
        )
    return copy


def read_model(
    outputs: Outputs, layout: Layout, table: Table, rows: tuple[int, ...] | None, sides: Sequence[Column] = ()
) -> Model:
    """Columns reach the model as float64, but for those that it cannot be traced without as integers.

    `rows` is the shape that replaces each column's first axis, if any does. `sides` are not in the row.
    """
    tracer = _Tracer(outputs, layout, table, [*table.columns, *sides], rows)
    discrete: dict[int, type] = {}
    while isinstance(closed := tracer.attempt(discrete), Exception):
        candidates = {i: table.columns[i].discrete_dtype for i in tracer.read if i not in discrete}
        if not any(candidates.values()):
            raise closed
        discrete |= {i: dtype for i, dtype in candidates.items() if dtype}
    for i in list(discrete) if len(discrete) > 1 else ():
        fewer = {j: dtype for j, dtype in discrete.items() if j != i}
        if not isinstance(simpler := tracer.attempt(fewer), Exception):
            closed, discrete = simpler, fewer

    if discrete and any(
        e.primitive.name == "not" and aval(e.invars[0]).dtype != bool for e in walk(closed.jaxpr)
    ):
        raise TypeError("The model applies ~ to a column of numbers, not of True and False. Write `== 0`.")
    keep = [True, *used_inputs(closed)[1:]]
    used = [i for i, kept in enumerate(keep[1:]) if kept]
    columns, dtypes = [tracer.columns[i] for i in used], [tracer.dtype(i, discrete) for i in used]
    return Model(capture_each(closed, keep), columns, dtypes, tracer.notes)


@dataclasses.dataclass
class _Tracer:
    outputs: Outputs
    layout: Layout
    table: Table
    columns: list[Column]
    rows: tuple[int, ...] | None
    read: dict[int, None] = dataclasses.field(default_factory=dict)
    notes: Any = None

    def dtype(self, position: int, discrete: dict[int, type]) -> type:
        return np.bool_ if isinstance(self.columns[position], Mask) else discrete.get(position, np.float64)

    def attempt(self, discrete: dict[int, type]) -> ClosedJaxpr | Exception:
        """The trace, or the error if integer columns might cure it."""
        shapes = [
            jax.ShapeDtypeStruct(
                column.shape if self.rows is None else (*self.rows, *column.shape[1:]),
                self.dtype(i, discrete),
            )
            for i, column in enumerate(self.columns)
        ]
        try:
            return trace(self._call, jax.ShapeDtypeStruct((self.layout.size,), np.float64), *shapes)
        except UNTRACEABLE as error:
            raise untraceable("model") from error
        except (TypeError, ValueError, IndexError) as error:
            return error

    def _on_read(self, position: int) -> None:
        if not (column := self.columns[position]).traced:
            column.floats  # noqa: B018  (raises now: comparing a tracer with text would silently be False)
        if position < len(self.table.columns):
            self.read[position] = None

    def _call(self, flat: Array, *values: Array) -> list[Array]:
        def take(column: Column) -> Array:
            self._on_read(position := self.columns.index(column))
            return values[position]

        row = self.table.view(values[: len(self.table.columns)], self._on_read)
        arrays, self.notes = self.outputs(self.layout.tree(flat), row, take)
        return arrays


def untraceable(what: str) -> TypeError:
    return TypeError(
        f"JAX cannot trace the {what}, at the line shown above. Use jax.numpy and jax.scipy in place of "
        "numpy, math and scipy, jnp.where in place of `if`, and jnp.asarray(table)[i] to index an array."
    )
