"""Shampoo: a preconditioner for each axis of each parameter, from the gradients alone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxest._arrays import Array, PyTree, is_traced
from jaxest._inputs.wording import check_count, check_size
from jaxest.nn._blocks import LARGEST_FACTOR
from jaxest.nn._skipping import unless_finite
from jaxest.nn._stacks import einsum
from jaxest.nn._trees import all_finite, reciprocal

_MOMENTUM, _KEPT = 0.9, 0.99


class Axes(NamedTuple):
    """A matrix for each axis that is preconditioned, by its number."""

    moments: dict[int, Array]
    roots: dict[int, Array]


class ShampooState(NamedTuple):
    count: Array
    skipped: Array
    """Batches that were not finite."""
    adam: Any
    axes: list[Axes]


def shampoo(
    learning_rate: optax.ScalarOrSchedule, *, refresh_every: int = 10
) -> optax.GradientTransformation:
    """Shampoo (Gupta, Koren and Singer, 2018), as a plain Optax optimiser.

    Each of a parameter's k axes multiplies the averaged gradient by its running second moment to the power
    -1/2k. Each parameter's step then gets the length of Adam's, so Adam's learning rates carry over. A
    gradient that is not finite gives no step, and adds one to `state.skipped`.

    Args:
        learning_rate: A number, or a schedule of the steps taken.
        refresh_every: The steps between updates of the matrix roots.

    >>> import jax.numpy as jnp, jaxest as jx
    >>> opt, w = jx.nn.shampoo(0.5), jnp.zeros((2, 2))
    >>> step, _ = opt.update(jnp.array([[100.0, 0.0], [0.0, 1.0]]), opt.init(w))
    >>> step.diagonal().round(2).tolist()
    [-0.5, -0.5]
    """
    if not is_traced(refresh_every):  # as it is under optax.inject_hyperparams
        check_count("refresh_every", refresh_every)
    if not callable(learning_rate):
        check_size("learning_rate", learning_rate)
    adam = optax.scale_by_adam(_MOMENTUM, _KEPT)

    def init(params: PyTree) -> ShampooState:
        leaves = _widened(params)
        axes = [Axes(_blank(leaf), _blank(leaf)) for leaf in leaves]
        return ShampooState(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), adam.init(leaves), axes)

    @jax.jit
    def update(grads: PyTree, state: ShampooState, params: PyTree = None) -> tuple[PyTree, ShampooState]:
        leaves = _widened(grads)
        adam_steps, adam_state = adam.update(leaves, state.adam)
        moments = [_updated(axes.moments, leaf) for axes, leaf in zip(state.axes, leaves)]
        roots = lax.cond(
            (state.count % refresh_every == 0) | (state.count < refresh_every),
            lambda: [{axis: _root(moment, 2 * len(own)) for axis, moment in own.items()} for own in moments],
            lambda: [axes.roots for axes in state.axes],
        )
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        steps = [
            (-rate * _grafted(mean, own, adam_step)).astype(jnp.result_type(given))
            for mean, own, adam_step, given in zip(adam_state.mu, roots, adam_steps, jax.tree.leaves(grads))
        ]
        after = ShampooState(state.count + 1, state.skipped, adam_state, list(map(Axes, moments, roots)))
        return unless_finite(
            all_finite((steps, after)), jax.tree.unflatten(jax.tree.structure(grads), steps), after, state
        )

    return optax.GradientTransformation(init, update)


def _widened(tree: PyTree) -> list[Array]:
    return [jnp.asarray(leaf, jnp.result_type(leaf, jnp.float32)) for leaf in jax.tree.leaves(tree)]


def _blank(leaf: Array) -> dict[int, Array]:
    """A vector keeps Adam's step, since its one matrix would be estimated from one gradient a step."""
    long = {axis: n for axis, n in enumerate(leaf.shape) if n > 1}
    return {
        axis: jnp.zeros((n, n), leaf.dtype)
        for axis, n in long.items()
        if len(long) > 1 and n <= LARGEST_FACTOR
    }


def _updated(moments: dict[int, Array], gradient: Array) -> dict[int, Array]:
    rows = {
        axis: jnp.moveaxis(gradient, axis, 0).reshape(len(moment), -1) for axis, moment in moments.items()
    }
    return {axis: _KEPT * moments[axis] + einsum("ip,jp->ij", row, row) for axis, row in rows.items()}


def _root(moment: Array, power: int) -> Array:
    """Up to a factor, which the step's length replaces."""
    values, vectors = jnp.linalg.eigh(moment / jnp.maximum(moment.trace(), jnp.finfo(moment.dtype).tiny))
    return einsum("ik,jk->ij", vectors * (jnp.maximum(values, 0) + 1e-7) ** (-1 / power), vectors)


def _grafted(mean: Array, roots: dict[int, Array], adam_step: Array) -> Array:
    if not roots:
        return adam_step
    for axis, root in roots.items():
        mean = jnp.moveaxis(jnp.tensordot(root, mean, (1, axis)), 0, axis)
    return mean * reciprocal(jnp.linalg.norm(mean.ravel())) * jnp.linalg.norm(adam_step.ravel())
