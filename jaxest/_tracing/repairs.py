"""Rewrites that take silent errors out of a trace: single precision, and indices out of range."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxest._arrays import Array
from jaxest._tracing.jaxprs import (
    CUSTOM_DERIVATIVES,
    bind,
    body_of,
    descend,
    evaluate,
    variables,
    walk,
    widened,
)


def is_narrow(value: Any) -> bool:
    """Whether an array or an abstract value is floating-point with fewer than 64 bits."""
    return hasattr(value, "dtype") and widened(value.dtype) != value.dtype


def repair(eqn: JaxprEqn, inputs: list[Array]) -> list[Array]:
    """Evaluates an equation in float64. A read out of range gives NaN where JAX would clamp it.

    NaN is harmless in the unused branch of a `where`, so only a read that counts spoils the result.
    """
    inputs = [_widen(value) for value in inputs]
    name = eqn.primitive.name
    if name in CUSTOM_DERIVATIVES and _has_narrow_values(eqn):
        return evaluate(body_of(eqn), inputs, repair)
    if name == "gather" and eqn.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        if _is_float(inputs[0]):
            return bind(eqn, inputs, mode=lax.GatherScatterMode.FILL_OR_DROP, fill_value=np.nan)
    elif name == "dynamic_slice" and _is_float(inputs[0]):
        array, *starts = inputs
        room = np.subtract(array.shape, eqn.params["slice_sizes"])
        inside = jnp.all(jnp.stack([(start >= 0) & (start <= last) for start, last in zip(starts, room)]))
        return [jnp.where(inside, bind(eqn, inputs)[0], jnp.nan)]
    narrow = {key: np.dtype(np.float64) for key, value in eqn.params.items() if _is_narrow_dtype(value)}
    return bind(eqn, inputs, **narrow) if narrow else descend(eqn, inputs, repair)


def index_wraps(jaxpr: Jaxpr) -> set[Var]:
    """The results of `i + n if i < 0 else i`, where i is straight from the data.

    In a column, -1 is the code of a missing category and not a count from the end, so it must not wrap.
    """
    data, negative, wraps = set(jaxpr.invars), set(), set()
    for eqn in jaxpr.eqns:
        name, inputs = eqn.primitive.name, variables(eqn.invars)
        if name == "convert_element_type" and data.intersection(inputs):
            data.update(eqn.outvars)
        elif name == "lt" and len(inputs) == 1 and inputs[0] in data and not _is_float(inputs[0].aval):
            negative.update(eqn.outvars)
        elif name == "select_n" and len(inputs) == 3 and inputs[0] in negative and inputs[1] in data:
            wraps.update(eqn.outvars)
    return wraps


def _widen(value: Array) -> Array:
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
