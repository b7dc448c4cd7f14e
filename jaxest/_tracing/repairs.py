"""Rewrites that take silent errors out of a trace: single precision, and indices out of range."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxest._arrays import Array
from jaxest._tracing import incomplete
from jaxest._tracing.jaxprs import (
    CUSTOM_DERIVATIVES,
    aval,
    bind,
    body_of,
    descend,
    evaluate,
    variables,
    walk,
    widened,
)
from jaxest._tracing.log_beta import is_betaln, log_beta

_MOVES = ("convert_element_type", "slice", "squeeze", "reshape", "broadcast_in_dim")


def is_narrow(value: Any) -> bool:
    """Whether an array or an abstract value is floating-point with fewer than 64 bits."""
    return hasattr(value, "dtype") and widened(value.dtype) != value.dtype


def repair(eqn: JaxprEqn, inputs: list[Array]) -> list[Array]:
    """Evaluates an equation in float64. A read out of range gives NaN where JAX would clamp it.

    NaN is harmless in the unused branch of a `where`, so only a read that counts spoils the result.
    """
    inputs = [widen(value) for value in inputs]
    name = eqn.primitive.name
    if name in CUSTOM_DERIVATIVES and _has_narrow_values(eqn):
        return evaluate(body_of(eqn), inputs, repair)
    if is_betaln(eqn):
        return [log_beta(*inputs)]
    if name in incomplete.LOGS:
        return [jnp.exp(incomplete.LOGS[name](*inputs))]
    if name == "call_hi_primitive" and (_is_plain(eqn) or _has_narrow_values(eqn)):
        return evaluate(_expanded(eqn), inputs, repair)
    if name == "gather" and eqn.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        fill = False if (poison := _poison(inputs[0])) is None else poison
        return bind(eqn, inputs, mode=lax.GatherScatterMode.FILL_OR_DROP, fill_value=fill)
    if name == "dynamic_slice" and (poison := _poison(inputs[0])) is not None:
        return [jnp.where(starts_inside(eqn, inputs), bind(eqn, inputs)[0], poison)]
    narrow = {key: np.dtype(np.float64) for key, value in eqn.params.items() if _is_narrow_dtype(value)}
    return bind(eqn, inputs, **narrow) if narrow else descend(eqn, inputs, repair)


def _is_plain(eqn: JaxprEqn) -> bool:
    """Whether a high-level primitive has no derivative rule to lose. Opened, it shows what it compares."""
    return type(eqn.params["_prim"]).__name__ in ("SearchSorted", "Nonzero", "Einsum")


def _expanded(eqn: JaxprEqn) -> ClosedJaxpr:
    expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
    return jax.make_jaxpr(expand)(*map(aval, eqn.invars))


def starts_inside(eqn: JaxprEqn, inputs: list[Array]) -> Array:
    """Whether a `dynamic_slice` lies within its array."""
    array, *starts = inputs
    room = np.subtract(array.shape, eqn.params["slice_sizes"])
    return jnp.all(jnp.stack([(start >= 0) & (start <= last) for start, last in zip(starts, room)]))


def _poison(array: Array) -> Any:
    """An integer cannot be NaN, but a huge one is out of range in the next read."""
    if jnp.issubdtype(array.dtype, jnp.integer):
        return int(min(jnp.iinfo(array.dtype).max, 2**30))
    return np.nan if _is_float(array) else None


def without_index_wraps(closed: ClosedJaxpr, first_argument: int) -> ClosedJaxpr:
    """Removes `i + n if i < 0 else i`, where i is straight from the data.

    In a column, -1 is the code of a missing category and not a count from the end.
    """
    data, numbers = set(closed.jaxpr.invars[first_argument:]), _used_as_numbers(closed)
    made_by: dict[Var, str] = {}
    wraps = set()
    for eqn in closed.jaxpr.eqns:
        name, inputs = eqn.primitive.name, variables(eqn.invars)
        if len(inputs) == 1 and inputs[0] in data:
            if name in _MOVES:
                data.update(eqn.outvars)
            elif not _is_float(inputs[0].aval) and (name != "lt" or getattr(eqn.invars[1], "val", None) == 0):
                made_by[eqn.outvars[0]] = name
        elif name == "select_n" and [v in data or made_by.get(v) for v in inputs] == ["lt", True, "add"]:
            wraps.update(set(eqn.outvars) - numbers)

    def rule(eqn: JaxprEqn, values: list[Array]) -> list[Array]:
        return [values[1]] if wraps.intersection(eqn.outvars) else bind(eqn, values)

    return jax.make_jaxpr(lambda *args: evaluate(closed, args, rule))(*closed.in_avals) if wraps else closed


def _used_as_numbers(closed: ClosedJaxpr) -> set[Var]:
    """The variables that serve as more than an index, or a check that one is in range."""
    numbers = set(variables(closed.jaxpr.outvars))
    for eqn in reversed(closed.jaxpr.eqns):
        name = eqn.primitive.name
        if name in ("gather", "dynamic_slice"):
            numbers.update(variables(eqn.invars[:1]))
        elif name in ("ge", "le") and not _is_float(aval(eqn.invars[0])):
            continue
        elif name not in (*_MOVES, "concatenate", "stack") or numbers.intersection(eqn.outvars):
            numbers.update(variables(eqn.invars))
    return numbers


def widen(value: Array) -> Array:
    if not is_narrow(value):
        return value
    return value.astype(np.float64) if isinstance(value, jnp.ndarray) else np.asarray(value, np.float64)


def _is_float(value: Array) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def _is_narrow_dtype(param: Any) -> bool:
    return isinstance(param, np.dtype) and widened(param) != param


def _has_narrow_values(eqn: JaxprEqn) -> bool:
    nested = [inner for jaxpr in jaxprs_in_params(eqn.params) for inner in walk(jaxpr)]
    return any(is_narrow(atom.aval) for step in [eqn, *nested] for atom in [*step.invars, *step.outvars])
