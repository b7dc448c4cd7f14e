"""Sums over rows in blocks, so that a pass needs memory for one block and stays in the cache."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxest._arrays import Array, PyTree

WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
"""Compiler options for a top-level jit. By default XLA uses half of an AVX-512 register."""


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def block_length(width: int) -> int:
    """How many items of `width` numbers make a block: a CPU wants its cache filled, a GPU its cores."""
    return max(1, (2**15 if on_cpu() else 2**25) // width)


def sum_blocks(fn: Callable[[PyTree, Array], PyTree], rows: PyTree, weights: Array, length: int) -> PyTree:
    """The sum of `fn(rows, weights)` over blocks of at most `length` rows.

    The rows are on the first axis of `rows`, and on the last axis of `weights`.
    """
    n = weights.shape[-1]
    count = -(-n // length)
    if count == 1:
        return fn(rows, weights)
    length = min(n, -(-n // (8 * count)) * 8)

    def block(i: Array) -> tuple[PyTree, Array]:
        # The last block overlaps the one before it, with those rows at weight zero: no padded copy.
        start = jnp.minimum(i * length, n - length)
        fresh = start + jnp.arange(length) >= i * length
        cut = functools.partial(
            lax.dynamic_slice_in_dim, start_index=start, slice_size=length, allow_negative_indices=False
        )
        # Without the barrier, XLA cuts and masks the weights again for each use.
        return jax.tree.map(cut, rows), lax.optimization_barrier(jnp.where(fresh, cut(weights, axis=-1), 0))

    once = jax.jit(fn, inline=True)  # traced once, for its shapes and for the loop
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(once, *jax.eval_shape(block, 0)))
    return lax.fori_loop(0, count, lambda i, total: jax.tree.map(jnp.add, total, once(*block(i))), zeros)
