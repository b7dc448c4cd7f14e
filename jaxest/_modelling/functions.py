"""The user's functions of the parameters, captured as maps between flat vectors."""

import numbers
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxest._arrays import Array, PyTree, is_traced, to_host, transformed
from jaxest._inputs.layout import Layout, Leaf
from jaxest._inputs.trees import flatten
from jaxest._solving.problem import along
from jaxest._solving.steps import generic_vector
from jaxest._tracing.capture import Captured, capture
from jaxest._tracing.devices import power_of_two
from jaxest._tracing.fresh import trace

Map = Callable[[Array], Array]
"""A pytree that takes one flat vector to another."""


def read_output(result: PyTree, *, smooth: bool) -> tuple[Layout, list[Array]]:
    """The layout of what a function returned, and its arrays."""
    structure, items = flatten(result)
    for _, leaf in items:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | numbers.Number):
            raise TypeError(
                f"The function returns a {type(leaf).__name__}. Return numbers, such as its .params."
            )
    if not sum(np.size(leaf) for _, leaf in items):
        raise ValueError("The function returns no numbers. Return a number, an array or a dict of them.")
    if any(jnp.iscomplexobj(leaf) for _, leaf in items):
        raise TypeError("The function returns complex numbers. Return their real and imaginary parts.")
    if smooth and any(jnp.result_type(leaf).kind == "b" for _, leaf in items):
        raise TypeError("The function returns True or False. Write the hypothesis a = b as a - b.")
    leaves = (
        Leaf(path if path[:1] not in ("", "[") else f"value{path}", np.shape(leaf)) for path, leaf in items
    )
    return Layout(structure, tuple(leaves)), [
        (jnp if transformed() else np).asarray(leaf, float) for _, leaf in items
    ]


def capture_function(
    fn: Callable[[PyTree], PyTree], layout: Layout, *, smooth: bool
) -> tuple[Captured, Layout]:
    """`fn` on flat parameters with a flat output, and the layout of that output."""
    if not callable(fn):
        raise TypeError(
            f'Expected a function of the parameters, such as lambda p: p["a"] - p["b"], not {fn!r}.'
        )
    layouts = []

    def flat_output(flat: Array) -> Array:
        found, arrays = read_output(fn(layout.tree(flat)), smooth=smooth)
        layouts.append(found)
        return jnp.concatenate([array.ravel() for array in arrays])

    return capture(trace(flat_output, jax.ShapeDtypeStruct((layout.size,), np.float64))), layouts[-1]


def along_columns(fn: Map, flat: Array, directions: Array) -> tuple[Array, Array]:
    """The value, and its derivatives along the columns of `directions`."""
    value, slopes = to_host(_along(fn, flat, directions))
    return value, slopes.T


@jax.jit
def _along(fn: Map, flat: Array, directions: Array) -> tuple[Array, Array]:
    return along(fn, flat, directions)


def pushed(maps: Sequence[Map], flat: Array, factor: Array) -> Array:
    """The factor of a covariance, after each of the maps in turn."""
    for fn in maps:
        flat, factor = along_columns(fn, flat, factor)
    return factor


def through(maps: Sequence[Map], replicates: Array) -> Array:
    for fn in maps:
        if is_traced(replicates, fn):
            replicates = _on_each(Partial(at_failure, fn), replicates)
            continue
        mapped, failed = np.array(_on_each(fn, replicates)), np.flatnonzero(~np.isfinite(replicates).all(1))
        if failed.size:  # padded, so that few shapes are compiled
            padded = np.resize(failed, power_of_two(2 * failed.size))
            mapped[failed] = np.asarray(_on_each(Partial(at_failure, fn), replicates[padded]))[: failed.size]
        replicates = mapped
    return replicates


def at_failure(fn: Map, flat: Array) -> Array:
    """`fn` of a replicate that may not be finite, so that 0 times NaN does not spoil what is still known.

    A value stands if it is the same for very different numbers in place of the unknown ones. Several infinite
    parameters count as unknown, since their sum may be finite.
    """
    is_unknown = jnp.isnan(flat) | (jnp.isinf(flat) & (jnp.isinf(flat).sum() > 1))
    far = jnp.where(jnp.isinf(flat), jnp.sign(flat) * np.array([[1e9], [1e12], [1e15]]), flat)
    trials = jnp.where(is_unknown, np.outer([1, 1e9, -1e9], generic_vector(len(flat))), far)
    direct, first, *others = jax.vmap(fn)(jnp.vstack([flat, trials]))
    is_known = (abs(jnp.stack(others) - first) <= 1e-12 * abs(first)).all(0)
    return jnp.where(is_known, first, jnp.where(jnp.isnan(flat).any() & jnp.isfinite(direct), np.nan, direct))


@jax.jit
def _on_each(fn: Map, rows: Array) -> Array:
    largest = max(np.size(leaf) for leaf in jax.tree.leaves((fn, 0.0)))
    return jax.lax.map(lambda row: fn(row), rows, batch_size=max(1, 2**22 // largest))
