"""Gives both modes of differentiation to a function that JAX can differentiate in only one.

A `while_loop` has no reverse mode, and a `custom_vjp`, such as `odeint`, has no forward mode.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxest._arrays import Array, PyTree


def available_mode(primitives: frozenset[str]) -> Callable | None:
    """The one Jacobian transformation that works on these primitives, or None if both do."""
    return jax.jacrev if "custom_vjp_call" in primitives else jax.jacfwd if "while" in primitives else None


def in_both_modes(fn: Callable[..., Array], jacobian: Callable) -> Callable[..., Array]:
    """`fn` of pytrees, with derivatives of every order written as products with explicit Jacobians."""

    def of_trees(*trees: PyTree) -> Array:
        leaves, structure = jax.tree.flatten(trees)
        return _of_arrays(lambda *leaves: fn(*jax.tree.unflatten(structure, leaves)), jacobian)(*leaves)

    return of_trees


def _of_arrays(fn: Callable[..., Array], jacobian: Callable) -> Callable[..., Array]:
    def rule(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        value = wrapped(*primals)
        change = jnp.zeros_like(value)
        for i, tangent in enumerate(tangents):
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0:
                change += jnp.tensordot(
                    _of_arrays(jacobian(fn, i), jacobian)(*primals), tangent, tangent.ndim
                )
        return value, change

    wrapped: Any = jax.custom_jvp(lambda *args: fn(*args))
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped
