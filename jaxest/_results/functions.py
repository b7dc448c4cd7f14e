"""The user's functions of the parameters, captured as maps between flat vectors."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._inputs.layout import Layout, Leaf
from jaxest._inputs.trees import flatten
from jaxest._tracing.capture import Captured, capture
from jaxest._tracing.fresh import trace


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
        structure, items = flatten(fn(layout.tree(flat)))
        if not sum(np.size(leaf) for _, leaf in items):
            raise ValueError("The function returns no numbers. Return a number, an array or a dict of them.")
        if any(jnp.iscomplexobj(leaf) for _, leaf in items):
            raise TypeError("The function returns complex numbers. Return their real and imaginary parts.")
        if smooth and any(jnp.asarray(leaf).dtype == bool for _, leaf in items):
            raise TypeError("The function returns True or False. Write the hypothesis a = b as a - b.")
        paths = [path if path[:1] not in ("", "[") else f"value{path}" for path, _ in items]
        layouts.append(
            Layout(structure, tuple(Leaf(path, np.shape(leaf)) for path, (_, leaf) in zip(paths, items)))
        )
        return jnp.concatenate([jnp.ravel(jnp.asarray(leaf, float)) for _, leaf in items])

    return capture(trace(flat_output, jax.ShapeDtypeStruct((layout.size,), np.float64))), layouts[-1]


@jax.jit
def value_and_jacobian(fn: Captured, flat: Array) -> tuple[Array, Array]:
    return fn(flat), jax.jacfwd(fn.__call__)(flat)


@jax.jit
def on_each(fn: Captured, rows: Array) -> Array:
    return jax.vmap(fn.__call__)(rows)
