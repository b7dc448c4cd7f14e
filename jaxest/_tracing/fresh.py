"""Traces a function past JAX's caches, and leaves nothing harmful in them."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxprs_in_params

from jaxest._arrays import Array
from jaxest._tracing.jaxprs import is_jaxs_own, walk
from jaxest._tracing.repairs import is_narrow

UNTRACEABLE = (
    jax.errors.TracerArrayConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerIntegerConversionError,
)

_generation = jax.make_user_context(0)  # part of the key of every cache in JAX
_generations = itertools.count(1)


def trace(fn: Callable[..., Any], *args: jax.ShapeDtypeStruct) -> ClosedJaxpr:
    def once() -> ClosedJaxpr:
        return jax.make_jaxpr(lambda *inputs: fn(*inputs))(*args)  # a new lambda, which JAX has not cached

    closed = once()
    # JAX remembers a NumPy array's float32 form for as long as any 32-bit trace of it lives.
    if any(map(is_narrow, _numpy_constants(closed))):
        del closed
        jax.clear_caches()
        closed = once()

    # A jitted helper or a module-level scan body is served from a cache, with the globals it once saw.
    own = _users_inner_traces(closed)
    if own and not own.isdisjoint(_users_inner_traces(once())):
        with _generation(next(_generations)):
            closed = once()
        # That cache would also keep the float64 form of its arrays, and break the user's 32-bit code.
        if _numpy_constants(closed) and not jax.enable_x64.get_global():
            jax.clear_caches()
    return closed


def _users_inner_traces(closed: ClosedJaxpr) -> set[Any]:
    inner = (jaxpr for eqn in walk(closed.jaxpr) for jaxpr in jaxprs_in_params(eqn.params))
    return {jaxpr for jaxpr in inner if not is_jaxs_own(jaxpr)}


def _numpy_constants(closed: ClosedJaxpr) -> list[Array]:
    bodies = [
        param for eqn in walk(closed.jaxpr) for param in eqn.params.values() if isinstance(param, ClosedJaxpr)
    ]
    return [const for body in [closed, *bodies] for const in body.consts if not isinstance(const, jax.Array)]
