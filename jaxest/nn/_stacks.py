"""Algebra on a stack of matrices, or of their diagonals."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxest._arrays import Array, PyTree

# A GPU's default precision for float32 would leave a factor indefinite by 1e-3 of its size.
einsum = functools.partial(jnp.einsum, precision="highest")


def diagonal(factor: Array) -> Array:
    return factor if factor.ndim == 2 else jnp.diagonal(factor, axis1=1, axis2=2)


def trace(factor: Array) -> Array:
    return diagonal(factor).sum(1)


def scaled(factor: Array, by: Array) -> Array:
    """Each of the stack by its own number."""
    return factor * by.reshape(-1, *[1] * (factor.ndim - 1))


def times(left: Array | None, matrices: Array, right: Array | None) -> Array:
    """left' M right, for each of the stack. Either may be diagonal, or None for the identity."""
    if left is not None:
        matrices = left[..., None] * matrices if left.ndim == 2 else einsum("sij,sio->sjo", left, matrices)
    if right is not None:
        matrices = right[:, None] * matrices if right.ndim == 2 else einsum("sio,sop->sip", matrices, right)
    return matrices


def each_matrix(fn: Callable[[Array], PyTree], stack: Array) -> PyTree:
    """One at a time on a CPU, where LAPACK's batched calls can deadlock when they run side by side."""
    if len(stack) == 1:
        return jax.tree.map(lambda result: result[None], fn(stack[0]))
    return jax.lax.platform_dependent(stack, cpu=functools.partial(jax.lax.map, fn), default=jax.vmap(fn))
