"""Arithmetic on pytrees of arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxest._arrays import Array, PyTree


def reciprocal(value: Array) -> Array:
    """Zero at zero."""
    return jnp.where(value == 0, 0, 1 / value)


def direction(vector: Array) -> tuple[Array, Array]:
    """The unit vector, and the length."""
    length = jnp.linalg.norm(vector)
    return vector * reciprocal(length), length


def inner(left: PyTree, right: PyTree) -> Array:
    return sum(jnp.sum(a * b) for a, b in zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True))


def plus(tree: PyTree, other: PyTree, times: Any = 1) -> PyTree:
    return jax.tree.map(lambda a, b: a + times * b, tree, other)


def all_finite(tree: PyTree) -> Array:
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]))


def conjugate_gradients(
    product: Callable[[PyTree], PyTree], target: PyTree, damping: Array, *, accuracy: float, most: int
) -> PyTree:
    """Solves product(v) + damping v = target in at most `most` steps, to this share of the type's digits."""
    tolerance = float(jnp.finfo(damping.dtype).eps) ** accuracy
    return jax.scipy.sparse.linalg.cg(
        lambda v: plus(product(v), v, damping), target, tol=tolerance, maxiter=most
    )[0]


def stacked(fn: Callable[[Array], Array], count: int, at_once: int) -> Array:
    """`fn` of each number below `count`. The last chunk is padded, so that one program serves all."""
    numbers = jnp.minimum(jnp.arange(-(-count // at_once) * at_once), count - 1)
    return lax.map(fn, numbers, batch_size=at_once)[:count]


def summed(fn: Callable[[PyTree], PyTree], items: PyTree) -> PyTree:
    """The sum of `fn` over the first axis, one item at a time."""
    first = jax.tree.map(lambda leaf: leaf[0], items)
    if len(jax.tree.leaves(items)[0]) == 1:
        return fn(first)
    fn = jax.jit(fn)  # so that it is traced once
    zeros = jax.tree.map(jnp.zeros_like, fn.eval_shape(first))
    return lax.scan(lambda total, item: (plus(total, fn(item)), None), zeros, items)[0]
