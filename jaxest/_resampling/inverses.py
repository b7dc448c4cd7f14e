"""Inverts a block of symmetric matrices.

LAPACK's batched Cholesky is avoided: it can deadlock when it is called from several threads.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxest._arrays import Array, cholesky_and_inverse
from jaxest._tracing.blocks import on_cpu

_MOST_SWEPT = 24
_LEAST_PIVOT = 1e-9


def invert(matrices: Array) -> tuple[Array, Array]:
    """The inverses of k by k by R matrices, and which of those are positive definite."""
    if len(matrices) <= _MOST_SWEPT:
        return _by_sweeping(matrices)
    stack = jnp.moveaxis(matrices, -1, 0)
    inverses, definite = lax.map(_by_cholesky, stack) if on_cpu() else jax.vmap(_by_cholesky)(stack)
    return jnp.moveaxis(inverses, 0, -1), definite


def _by_cholesky(matrix: Array) -> tuple[Array, Array]:
    root, inverse_root = cholesky_and_inverse(matrix)
    return inverse_root.T @ inverse_root, root.diagonal().min() ** 2 > _LEAST_PIVOT


def _by_sweeping(matrices: Array) -> tuple[Array, Array]:
    """Gauss-Jordan steps on all the matrices at once, which beats a library call for each small one."""

    def sweep(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        swept, least = state
        row, is_pivot = swept[j], (jnp.arange(len(matrices)) == j)[:, None]
        scaled = jnp.where(is_pivot, -1.0, row) / row[j]
        rest = jnp.where(is_pivot, scaled[:, None], swept - row[:, None] * scaled)
        return jnp.where(is_pivot[:, None], scaled, rest), jnp.minimum(least, row[j])

    swept, least = lax.fori_loop(0, len(matrices), sweep, (matrices, jnp.ones(matrices.shape[-1])))
    return -swept, least > _LEAST_PIVOT
