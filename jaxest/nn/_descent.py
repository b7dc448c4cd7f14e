"""Turns a preconditioner into an Optax optimiser with no learning rate (Martens and Grosse, 2015, section 6.4 to 7).

The step is the best mix of the preconditioned gradient and the last step, under the quadratic model with the
batch's exact Fisher information. The damping follows how well that model predicts the loss.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxest._arrays import Array, PyTree
from jaxest._inputs.wording import check_size
from jaxest._resampling.seeds import key_from
from jaxest.nn._likelihoods import Likelihood
from jaxest.nn._network import Batch, Heads, Model, Network
from jaxest.nn._parameters import Parameters, all_finite, inner, plus
from jaxest.nn._skipping import unless_finite
from jaxest.nn._table import Layers

E = lambda name, default: float(os.environ.get(name, default))


class DescentState(NamedTuple):
    count: Array
    skipped: Array
    """Batches that were not finite."""
    damping: Array
    reduction_ratio: Array
    """The last step's fall in the loss, over what the quadratic model predicted."""
    step: list[Array]
    divisors: Array
    """Which of the ways to average the loss agree with the gradients so far."""
    key: Array
    memory: PyTree
    layers: Layers


class Point(NamedTuple):
    """What a preconditioner may use."""

    network: Network
    leaves: list[Array]
    examples: Array
    product: Callable[[list[Array]], list[Array]]
    """With the batch's Fisher information."""
    pull: Callable[[Array], list[Array]]
    count: Array
    key: Array


class Preconditioner(Protocol):
    def init(self, network: Network) -> PyTree: ...

    def observe(self, memory: PyTree, point: Point) -> tuple[PyTree, Array]:
        """The memory with this batch in it, and the mean eigenvalue of the Fisher information."""

    def solve(self, memory: PyTree, point: Point, gradient: list[Array], damping: Array) -> tuple[PyTree, list[Array]]: ...


def optimiser(
    preconditioner: Preconditioner,
    apply: Callable,
    example_inputs: PyTree,
    likelihood: Likelihood,
    l2: float,
    damping: float | None,
    example_context: Any,
    seed: Any,
) -> optax.GradientTransformationExtraArgs:
    model, example, key = Model(apply, likelihood, example_context), Batch.of(example_inputs), key_from(seed)
    check_size("l2", l2)
    if damping is not None:
        check_size("damping", damping)

    def init(params: PyTree) -> DescentState:
        network = model.on(params, example, key)
        parameters, count = network.parameters, jnp.zeros((), jnp.int32)
        zeros = functools.partial(jnp.zeros, dtype=parameters.precision)
        return DescentState(
            count=count,
            skipped=count.copy(),
            damping=zeros(()) + jnp.asarray(damping or 0, parameters.precision),
            reduction_ratio=zeros(()),
            step=list(map(zeros, parameters.shapes)),
            divisors=jnp.ones(jax.eval_shape(_divisors, network.shapes).shape, bool),
            key=jax.random.key_data(key).copy(),
            memory=preconditioner.init(network),
            layers=Layers(network.layout),
        )

    def update(
        grads: PyTree, state: DescentState, params: PyTree = None, *, batch: Any = None, context: Any = None, **_: Any
    ) -> tuple[PyTree, DescentState]:
        if params is None or not isinstance(batch, tuple | list) or len(batch) not in (2, 3) or batch[1] is None:
            raise TypeError(
                "This optimiser needs the parameters and the batch: "
                "opt.update(grads, state, params, batch=(inputs, targets)), with a mask as a third item if any."
            )
        own = model if context is None else Model(apply, likelihood, context)
        network = own.on(params, Batch.of(*batch), key)
        parameters, leaves = network.parameters, Parameters.of(params)[1]
        gradient = parameters.read(grads, "grads")
        step, state = _stepped(preconditioner, damping is None, network, leaves, gradient, state, l2)
        return parameters.build(step), state

    return optax.GradientTransformationExtraArgs(init, update)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _stepped(
    preconditioner: Preconditioner,
    is_adaptive: bool,
    network: Network,
    leaves: list[Array],
    gradient: list[Array],
    state: DescentState,
    l2: Array,
) -> tuple[list[Array], DescentState]:
    import dataclasses
    precision, is_first = network.parameters.precision, state.count == 0
    leaves, l2 = [leaf.astype(precision) for leaf in leaves], jnp.asarray(l2, precision)
    keys = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(state.key), state.count), len(network.keys) + 1)
    network = dataclasses.replace(network, keys=keys[1:])
    heads = network(leaves)
    examples = heads.examples
    _, push, pull = network.linearised(leaves, lambda heads: (heads.whitened, heads.losses.sum() / examples))
    _, push_outputs, pull_outputs = network.linearised(leaves, lambda heads: heads.whitened)
    point = Point(network, leaves, examples, lambda v: pull_outputs(push_outputs(v) / examples), pull_outputs, state.count, keys[0])

    memory, size = preconditioner.observe(state.memory, point)
    damping = jnp.where(is_first & is_adaptive, E("D0", 1) * size, state.damping)
    scales = _divisors(heads) / examples
    scale = scales[state.divisors.argmax()]
    memory, proposal = preconditioner.solve(memory, point, plus(gradient, leaves, l2), damping + scale * l2)

    basis = [_normalised(proposal), _normalised(state.step)]
    moves, own_slopes = zip(*map(push, basis))
    slopes = jnp.array([inner(gradient, v) for v in basis])
    divisors = _narrowed(state.divisors, scales * slopes[0] / own_slopes[0], is_first)
    scale = scales[divisors.argmax()]
    slopes, l2 = slopes * scale, l2 * scale
    decay = l2 * jnp.array([inner(leaves, v) for v in basis])
    gram = _gram(basis)
    fisher = _gram(moves) / examples
    curvature = fisher + (damping + l2) * gram
    mix = _minimiser(curvature, slopes + decay)

    def change(mix: Array) -> Array:
        step = plus([mix[0] * v for v in basis[0]], basis[1], mix[1])
        loss = (network(plus(leaves, step)).losses - heads.losses).sum() / examples
        return loss + mix @ (slopes - jnp.array(own_slopes) + decay) + l2 * (mix @ gram @ mix) / 2

    predicted = mix @ (slopes + decay) / 2
    ratio = jnp.nan_to_num(change(mix) / predicted, nan=-1.0)
    if E("BT", 1):
        mix = mix * jnp.where(ratio > 0, 1, jnp.where(ratio > -1, 1 / (2 - ratio), 0))
    if is_adaptive:
        damping *= jnp.where(ratio > E("HI", 0.75), E("DOWN", 0.9), jnp.where(ratio < E("LO", 0.25), E("UP", 1 / 0.9), 1))
    step = plus([mix[0] * v for v in basis[0]], basis[1], mix[1])
    after = state._replace(count=state.count + 1, damping=damping, reduction_ratio=ratio, step=step, divisors=divisors, memory=memory)
    is_finite = all_finite((size, heads.losses, mix, curvature, slopes))
    return unless_finite(is_finite, step, after, state)


def _gram(trees: Any) -> Array:
    across = inner(*trees)
    return jnp.array([[inner(trees[0], trees[0]), across], [across, inner(trees[1], trees[1])]])


def _normalised(leaves: list[Array]) -> list[Array]:
    length = jnp.sqrt(inner(leaves, leaves))
    return [leaf * jnp.where(length == 0, 0, 1 / length) for leaf in leaves]


def _minimiser(curvature: Array, slopes: Array) -> Array:
    """Of the model in two directions. The second is left out if it adds nothing to the first."""
    (a, b), (_, c) = curvature
    along = jnp.where(a > 0, b / a, 0)
    rest = c - along * b
    second = jnp.where(rest > 1e-3 * c, -(slopes[1] - along * slopes[0]) / rest, 0)
    return jnp.array([jnp.where(a > 0, -slopes[0] / a, 0) - along * second, second])


def _divisors(heads: Heads) -> Array:
    """What a summed loss may have been divided by to make it a mean."""
    weights = heads.weights
    counts = [(weights.reshape(math.prod(weights.shape[:rank]), -1).max(1)) for rank in range(1, weights.ndim + 1)]
    means = [*(count.sum() for count in counts), *(count.size for count in counts)]
    return jnp.array([*means, 1, *(mean / 2 for mean in means)], weights.dtype)


def _narrowed(divisors: Array, ratios: Array, is_first: Array) -> Array:
    misfit = jnp.where(divisors, abs(jnp.log(ratios)), jnp.inf)
    agree = (misfit <= misfit.min() + 0.01) & (misfit < 0.2)
    return jnp.where(agree.any(), agree, divisors & (~is_first | (jnp.arange(len(divisors)) == 0)))
