"""Turns a preconditioner into an Optax optimiser with no learning rate (Martens and Grosse, 2015).

The step is the best mix of the preconditioned gradient and the last step, under the quadratic model with the
batch's exact Fisher information. The damping follows how well that model predicts the loss.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxest._arrays import Array, PyTree
from jaxest._inputs.wording import check_size
from jaxest._resampling.seeds import key_from
from jaxest.nn._compiling import compiled
from jaxest.nn._likelihoods import Likelihood
from jaxest.nn._network import Batch, Heads, Model, Network
from jaxest.nn._quadratic import Plane, Record, adapted, backed_off, gram_of
from jaxest.nn._sharding import with_automatic_axes
from jaxest.nn._skipping import unless_finite
from jaxest.nn._surplus import Surplus, compared, reconciled
from jaxest.nn._trees import all_finite, direction, inner, plus, reciprocal


class DescentState(NamedTuple):
    count: Array
    skipped: Array
    """Batches that were not finite."""
    damping: Array
    reduction_ratio: Array
    """The last step's fall in its batch's loss, over what the quadratic model predicted."""
    step: Array
    trend: Array
    """The mean of about the last tenth of the steps."""
    record: Record
    surplus: Surplus
    scale: Array
    """The mean loss of an example, over the loss that the gradients are of."""
    key: Array
    memory: PyTree


class Point(NamedTuple):
    """What a preconditioner may use."""

    network: Network
    leaves: list[Array]
    examples: Array
    push: Callable[[list[Array]], Array]
    pull: Callable[[Array], list[Array]]
    """The Jacobian of the whitened outputs, and its transpose."""
    count: Array
    key: Array


class Preconditioner(Protocol):
    def init(self, network: Network) -> PyTree: ...

    def observe(self, memory: PyTree, point: Point) -> tuple[PyTree, Array]:
        """The memory with this batch in it, and a typical eigenvalue of the Fisher information."""

    def solve(
        self, memory: PyTree, point: Point, gradient: list[Array], damping: Array
    ) -> tuple[PyTree, list[Array]]: ...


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
        parameters = network.parameters
        zeros = functools.partial(jnp.zeros, dtype=parameters.precision)
        return DescentState(
            count=jnp.zeros((), jnp.int32),
            skipped=jnp.zeros((), jnp.int32),
            damping=jnp.array(0 if damping is None else damping, parameters.precision),
            reduction_ratio=zeros(()),
            step=zeros(parameters.size),
            trend=zeros(parameters.size),
            record=Record(zeros(()), zeros(())),
            surplus=Surplus(zeros(()), zeros(())),
            scale=zeros(()) + 1,
            key=jnp.array(jax.random.key_data(key)),
            memory=preconditioner.init(network),
        )

    def update(
        grads: PyTree,
        state: DescentState,
        params: PyTree = None,
        *,
        batch: Any = None,
        context: Any = None,
        **_: Any,
    ) -> tuple[PyTree, DescentState]:
        if (
            params is None
            or not isinstance(batch, tuple | list)
            or len(batch) not in (2, 3)
            or batch[1] is None
        ):
            raise TypeError(
                "This optimiser needs the parameters and the batch: "
                "opt.update(grads, state, params, batch=(inputs, targets)), with a mask as a third item "
                "if any."
            )
        given = (grads, state, params, batch, example_context if context is None else context)
        return with_automatic_axes(stepped, *given)

    def stepped(
        grads: PyTree, state: DescentState, params: PyTree, batch: Any, context: Any
    ) -> tuple[PyTree, DescentState]:
        network = Model(apply, likelihood, context).on(
            params, Batch.of(*batch), jax.random.wrap_key_data(state.key)
        )
        read = network.parameters.read
        arguments = (network, read(params, "params"), read(grads, "grads"), state, l2)
        step, state = _stepped(
            *arguments,
            preconditioner=preconditioner,
            is_adaptive=damping is None,
            is_gaussian=likelihood == "gaussian",
        )
        return network.parameters.build(step), state

    return optax.GradientTransformationExtraArgs(init, update)


@compiled
def _stepped(
    network: Network,
    leaves: list[Array],
    gradient: list[Array],
    state: DescentState,
    l2: Array,
    *,
    preconditioner: Preconditioner,
    is_adaptive: bool,
    is_gaussian: bool,
) -> tuple[list[Array], DescentState]:
    """Inside, the loss is a mean over examples, so that the damping does not depend on the user's average."""
    is_first, l2 = state.count == 0, jnp.asarray(l2, state.damping.dtype)
    keys = jax.random.split(
        jax.random.fold_in(jax.random.wrap_key_data(state.key), state.count), len(network.keys) + 1
    )
    network = dataclasses.replace(network, keys=keys[1:])
    heads, push, pull = network.linearised(leaves)
    examples = heads.examples
    point = Point(network, leaves, examples, lambda v: push(v)[0], pull, state.count, keys[0])

    memory, typical = preconditioner.observe(state.memory, point)
    damping = jnp.where(is_first & is_adaptive, typical, state.damping)
    total = damping + l2 * state.scale + state.surplus.curvature
    memory, proposal = preconditioner.solve(memory, point, plus(gradient, leaves, l2), total)

    # As one vector, the parameters cost a few kernels in place of a few for each leaf.
    (theta, unravel), flat_gradient = ravel_pytree(leaves), ravel_pytree(gradient)[0]
    basis, (_, length) = zip(direction(ravel_pytree(proposal)[0]), direction(state.step))
    moves, own_slopes = zip(*(push(unravel(v)) for v in basis))
    own_slopes, slopes = jnp.array(own_slopes) / examples, jnp.array([inner(flat_gradient, v) for v in basis])
    fisher = gram_of(*moves) / examples
    rounding = 10 * network.parameters.eps * jnp.sqrt(fisher.diagonal() * abs(heads.losses).sum() / examples)
    scale, sure_slopes, guess = reconciled(
        slopes,
        own_slopes,
        rounding,
        state.scale,
        lambda: compared(
            flat_gradient, ravel_pytree(pull(None, 1 / examples))[0], theta, state.scale, is_first
        ),
    )
    extra_slopes, surplus = scale * slopes - own_slopes, state.surplus.revised(sure_slopes[1], length, guess)
    gram, decay = gram_of(*basis), scale * l2 * jnp.array([inner(theta, v) for v in basis])
    penalty = Plane(extra_slopes + decay, (scale * l2 + surplus.curvature) * gram, gram)
    plane = Plane(scale * slopes + decay, fisher + penalty.curvature, gram)

    # Unit variance is only a convention, so a Gaussian's nats are counted at the residuals' own.
    targets = (2 * heads.losses if is_gaussian else heads.weights).sum() / examples
    record = state.record.judging(plane, length)
    mix = record.shortened(plane.damped(damping).minimiser(), fisher, targets)
    step = mix[0] * basis[0] + mix[1] * basis[1]
    horizon = jnp.maximum(state.count / 10, 1).astype(length.dtype)
    drift = record.drift_gain(horizon, targets) * state.trend
    # The drift is outside the model, so what its slope promises is not counted.
    rest = penalty.change(mix) - scale * inner(flat_gradient + l2 * theta, drift)
    ratio = _reduction_ratio(heads, network(unravel(theta + step + drift)), rest, plane.change(mix), network)
    share = backed_off(ratio)

    after = state._replace(
        count=state.count + 1,
        damping=adapted(damping, ratio, typical, record.is_noisy) if is_adaptive else damping,
        reduction_ratio=ratio,
        step=share * step,
        trend=share * (state.trend + (step - state.trend) / horizon),
        record=record.promising(-plane.change(share * mix)),
        surplus=surplus._replace(slope=inner(sure_slopes, mix) * reciprocal(jnp.linalg.norm(step))),
        scale=scale,
        memory=memory,
    )
    is_finite = all_finite(ravel_pytree((typical, heads.losses.sum(), plane, mix, record))[0])
    step, after = unless_finite(is_finite, share * (step + drift), after, state)
    return unravel(step), after


def _reduction_ratio(before: Heads, after: Heads, rest: Array, predicted: Array, network: Network) -> Array:
    """A change that is lost in the rounding of the loss neither raises the damping nor lowers it."""
    actual = (after.losses - before.losses).sum() / before.examples + rest
    rounding = 2 * network.parameters.eps * jnp.linalg.norm(before.losses.ravel()) / before.examples
    ratio = jnp.where(abs(actual) - predicted <= rounding, 0.5, actual / predicted)
    return jnp.clip(jnp.nan_to_num(ratio, nan=-100), -100, 100)
