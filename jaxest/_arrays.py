"""One body of array code for two settings: NumPy when called eagerly, JAX under a transformation.

Eager calls then compile nothing but the passes over the data.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

type Array = Any
"""A NumPy array, a JAX array or a tracer."""
type PyTree = Any

EPS = float(np.finfo(np.float64).eps)


def is_traced(*trees: PyTree) -> bool:
    if len(trees) == 1 and isinstance(trees[0], np.ndarray | np.generic):  # the solver's hot path
        return False
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def transformed() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or another transformation."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current != get_opaque_trace_state()


def namespace(*trees: PyTree) -> Any:
    return jnp if is_traced(*trees) else np


def to_host(tree: PyTree) -> PyTree:
    """Turns JAX arrays into NumPy's, which keep float64 outside the scope. Tracers pass through."""
    return jax.tree.map(lambda leaf: leaf if is_traced(leaf) else np.asarray(leaf), tree)


def stopped(tree: PyTree) -> PyTree:
    """With no derivative. Under a transformation all of it is traced, so that loops over it are too."""
    return jax.lax.stop_gradient(jax.device_put(tree)) if transformed() else tree


def while_loop[State](
    proceed: Callable[[State], Array], body: Callable[[State], State], state: State
) -> State:
    if is_traced(state):
        return jax.lax.while_loop(proceed, body, state)
    while proceed(state):
        state = body(state)
    return state


def cond[State](predicate: Array, if_true: Callable[[], State], if_false: Callable[[], State]) -> State:
    if is_traced(predicate):
        return jax.lax.cond(predicate, if_true, if_false)
    return if_true() if predicate else if_false()


def choose[State](predicate: Array, if_true: State, if_false: State) -> State:
    """`cond` for two pytrees that are already computed."""
    if is_traced(predicate):
        return jax.tree.map(lambda a, b: jnp.where(predicate, a, b), if_true, if_false)
    return if_true if predicate else if_false


def map_rows(fn: Callable[[Array], PyTree], rows: Array) -> PyTree:
    """Applies `fn` to each row in turn and stacks the results."""
    if is_traced(rows):
        return jax.lax.map(fn, rows)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *map(fn, rows))


def norm(x: Array, axis: int | None = None) -> Array:
    return (x * x).sum(axis) ** 0.5


def equilibrated(matrix: Array) -> tuple[Array, Array]:
    """A symmetric matrix with its positive diagonal entries scaled to one, and the scales."""
    scale = namespace(matrix).where(matrix.diagonal() > 0, matrix.diagonal(), 1.0) ** 0.5
    return matrix / scale / scale[:, None], scale


def eigen_root(matrix: Array, floor: float = 0.0) -> Array:
    """R with R @ R.T the matrix, less its eigenvalues up to `floor`."""
    xp = namespace(matrix)
    values, vectors = xp.linalg.eigh(matrix)
    return vectors * xp.where(values > floor, values, 0.0) ** 0.5


def cholesky_and_inverse(matrix: Array) -> tuple[Array, Array]:
    """The lower triangle and its inverse, which are NaN unless the matrix is definite."""
    if is_traced(matrix):
        triangle, eye = jax.lax.linalg.cholesky(matrix, symmetrize_input=False), jnp.eye(len(matrix))
        return triangle, jax.lax.linalg.triangular_solve(triangle, eye, left_side=True, lower=True)
    try:
        return (triangle := np.linalg.cholesky(matrix)), np.linalg.inv(triangle)
    except np.linalg.LinAlgError:
        return np.nan * matrix, np.nan * matrix
