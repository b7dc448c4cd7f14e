"""Sums over rows in blocks, so that a pass needs memory for one block and stays in the cache."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxest._arrays import Array, PyTree


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def block_length(width: int) -> int:
    """How many items of `width` numbers make a block: a CPU wants its cache filled, a GPU its cores."""
    return max(1, (2**17 if on_cpu() else 2**25) // width)


def sum_blocks(fn: Callable[[PyTree, Array], PyTree], rows: PyTree, weights: Array, length: int) -> PyTree:
    """The sum of `fn(rows, weights)` over blocks of at most `length` rows. Rows are on the first axis."""
    n = len(weights)
    count = -(-n // length)
    if count == 1:
        return fn(rows, weights)
    length = -(-n // count)

    def block(i: Array) -> PyTree:
        # The last block overlaps the one before it, with those rows at weight zero: no padded copy.
        start = jnp.minimum(i * length, n - length)
        part, part_weights = jax.tree.map(
            lambda a: lax.dynamic_slice_in_dim(a, start, length), (rows, weights)
        )
        fresh = start + jnp.arange(length) >= i * length
        return fn(part, jnp.where(fresh.reshape(-1, *[1] * (weights.ndim - 1)), part_weights, 0))

    block = jax.jit(block, inline=True)  # traced once, for its shapes and for the loop
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, 0))
    return lax.fori_loop(0, count, lambda i, total: jax.tree.map(jnp.add, total, block(i)), zeros)
