"""Traces the user's model against their data, to learn what it computes and which columns it reads."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxest._arrays import Array, is_traced
from jaxest._inputs.columns import Column
from jaxest._inputs.layout import Layout
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.table import Table
from jaxest._tracing.capture import Captured, capture, used_inputs
from jaxest._tracing.fresh import trace
from jaxest._tracing.jaxprs import aval, walk

_UNTRACEABLE = (
    jax.errors.TracerArrayConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
)


@dataclasses.dataclass(frozen=True)
class Model:
    captured: Captured
    """Takes the flat parameters, then the used columns."""
    used: list[Column]
    dtypes: list[type]

    def arrays(self, sampling: Sampling) -> tuple[Array, ...]:
        """Copies of the used columns as the model takes them, on the rows that are kept."""
        arrays = []
        for column, dtype in zip(self.used, self.dtypes):
            values = sampling.select(column.floats)
            if is_traced(values):
                arrays.append(values.astype(dtype))
                continue
            if dtype is not np.float64:
                if not is_traced(sampling.weights) and (np.isnan(values) & (sampling.weights > 0)).any():
                    raise ValueError(
                        f"The model uses {column.title} as an index or a flag, which cannot hold NaN. Fill "
                        'its gaps with a code of their own, or pass missing="drop" for it.'
                    )
                values = np.nan_to_num(values)
            arrays.append(_aligned_copy(values, dtype))
        return tuple(arrays)


def _aligned_copy(values: Array, dtype: type) -> Array:
    """JAX shares a host buffer that starts on a multiple of 64 bytes, and would copy any other again."""
    buffer = np.empty(values.size * np.dtype(dtype).itemsize + 64, np.uint8)
    offset = -buffer.ctypes.data % 64
    copy: Array = np.ndarray(values.shape, dtype, buffer, offset)
    copy[...] = values
    return copy


def read_model(fn: Callable, layout: Layout, table: Table, *, per_row: bool, response: Any) -> Model:
    """Columns reach the model as float64, but for those that it cannot be traced without as integers."""
    if not callable(fn):
        raise TypeError(f"The model must be a function of (params, row), not {type(fn).__name__}.")
    tracer = _Tracer(fn, layout, table, per_row, response)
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
    columns = [table.columns[i] for i in used]
    _check_shape(closed.out_avals[0].shape, table.count_rows(columns), per_row, columns)
    return Model(capture(closed, keep), columns, [discrete.get(i, np.float64) for i in used])


class _Tracer:
    def __init__(self, fn: Callable, layout: Layout, table: Table, per_row: bool, response: Any) -> None:
        self.fn, self.layout, self.table, self.per_row = fn, layout, table, per_row
        self.response = 0 if table.is_one_array and response is None else None
        if response is not None:
            self.response = table.position(response, "response=")
        self.read: dict[int, None] = {}

    def attempt(self, discrete: dict[int, type]) -> ClosedJaxpr | Exception:
        """The trace, or the error if integer columns might cure it."""
        shapes = [
            jax.ShapeDtypeStruct(column.shape[self.per_row :], discrete.get(i, np.float64))
            for i, column in enumerate(self.table.columns)
        ]
        try:
            return trace(self._terms, jax.ShapeDtypeStruct((self.layout.size,), np.float64), *shapes)
        except _UNTRACEABLE as error:
            raise TypeError(
                "JAX cannot trace the model, at the line shown above. Use jax.numpy and jax.scipy in place "
                "of numpy, math and scipy, jnp.where in place of `if`, and jnp.asarray(table)[i] to index "
                "an array."
            ) from error
        except (TypeError, ValueError, IndexError) as error:
            return error

    def _on_read(self, position: int) -> None:
        if not (column := self.table.columns[position]).traced:
            column.floats  # noqa: B018  (raises now: comparing a tracer with text would silently be False)
        self.read[position] = None

    def _terms(self, flat: Array, *values: Array) -> Array:
        output = self.fn(self.layout.tree(flat), self.table.view(values, self._on_read))
        if hasattr(output, "log_prob"):
            if self.response is None:
                raise ValueError(
                    'The model returns a distribution. Name the column that it is for: response="y".'
                )
            self._on_read(self.response)
            output = _log_density(output, values[self.response])
        if not isinstance(output, jax.Array | np.ndarray | np.number | float | int):
            raise TypeError(f"The model must return a number or a distribution, not {type(output).__name__}.")
        if jnp.iscomplexobj(output):
            raise TypeError("The model returns complex numbers. Take the real part with jnp.real.")
        return jnp.asarray(output, float)


def _log_density(distribution: Any, response: Array) -> Array:
    """NumPyro checks the support only when validation is on, and its versions differ in that default."""
    from numpyro.distributions import constraints

    density = distribution.log_prob(response)
    support = distribution.support
    if support is None or constraints.is_dependent(support):
        return density
    return jnp.where(support(response), density, -jnp.inf)


def _check_shape(shape: tuple[int, ...], n: int, per_row: bool, used: list[Column]) -> None:
    if shape == (() if per_row else (n,)):
        return
    if per_row:
        wanted = "one number for one row"
        remedy = "Sum over the parts of a row; pass per_row=False if the model works on whole columns."
    else:
        wanted = f"one term for each of the {n} rows, as per_row=False asks"
        remedy = "Return the terms without summing them, and pad with 0 for a row that has no term."
    if upright := [column for column in used if column.shape[1:] == (1,)]:
        remedy += f" Note that {upright[0].title} has shape {upright[0].shape}: flatten it with .ravel()."
    raise ValueError(f"The model returns shape {shape}, but must return {wanted}. {remedy}")
