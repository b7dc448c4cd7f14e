"""The quadratic model of the loss on a plane of steps, and the damping that keeps it trustworthy."""

from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp

from jaxest._arrays import Array, PyTree
from jaxest.nn._trees import inner, reciprocal

_MEMORY = 0.9
_MOST_GAIN = 10
_NOISE_FLOOR = 0.003
"""The least damping while the batches' noise drives the steps, in typical eigenvalues."""
_MOST_CHANGE = 0.1
"""How far such a step may move the predictions, in nats for each target."""


class Plane(NamedTuple):
    """In two unit directions: the preconditioned gradient, and the last step."""

    slopes: Array
    curvature: Array
    gram: Array

    def change(self, mix: Array) -> Array:
        return mix @ (self.slopes + self.curvature @ mix / 2)

    def damped(self, damping: Array) -> "Plane":
        return self._replace(curvature=self.curvature + damping * self.gram)

    def minimiser(self) -> Array:
        """The second direction is left out if it adds nothing to the first."""
        (a, b), (_, c) = self.curvature
        along = jnp.where(a > 0, b / a, 0)
        rest = c - along * b
        second = jnp.where(rest > 1e-3 * c, (along * self.slopes[0] - self.slopes[1]) / rest, 0)
        return jnp.array([jnp.where(a > 0, -self.slopes[0] / a, 0) - along * second, second])


def gram_of(first: PyTree, second: PyTree) -> Array:
    across = inner(first, second)
    return jnp.array([[inner(first, first), across], [across, inner(second, second)]])


class Record(NamedTuple):
    """How well steps carry over.

    The model sees only its own batch, on which even pure noise looks like progress.
    """

    expected: Array
    """The running mean of the fall in the loss that steps promised on their own batches."""
    confirmed: Array
    """And of the fall on the batch after."""

    def judging(self, plane: Plane, length: Array) -> "Record":
        """Walks back along the last step, which has this length, on the new batch."""
        fall = plane.change(jnp.array([0, -1], length.dtype) * length)
        return self._replace(confirmed=_MEMORY * self.confirmed + (1 - _MEMORY) * fall)

    def promising(self, fall: Array) -> "Record":
        return self._replace(expected=_MEMORY * self.expected + (1 - _MEMORY) * fall)

    @property
    def is_noisy(self) -> Array:
        return self.confirmed < self.expected / 4

    def shortened(self, mix: Array, fisher: Array, targets: Array) -> Array:
        allowed = _MOST_CHANGE * targets + 4 * jnp.maximum(self.confirmed, 0)
        asked = mix @ fisher @ mix / 2
        return mix * jnp.where(self.is_noisy & (asked > allowed), jnp.sqrt(allowed / asked), 1)

    def drift_gain(self, horizon: Array, targets: Array) -> Array:
        """How many times to repeat the mean of the last `horizon` steps.

        Noise makes the model's steps far too short along a valley. The mean has less of it by the root of
        the horizon, and may use the room that the steps leave below half of `_MOST_CHANGE`.
        """
        room = _MOST_CHANGE / 2 * targets * reciprocal(self.expected) - 1
        return self.is_noisy * jnp.clip(room, 0, jnp.minimum(jnp.sqrt(horizon), _MOST_GAIN))


def adapted(damping: Array, ratio: Array, typical: Array, is_noisy: Array) -> Array:
    """By Levenberg and Marquardt's rule. `typical` is an eigenvalue of the Fisher information."""
    factor = jnp.select(
        [ratio < 0, ratio < 0.25, abs(ratio - 1) < 0.01, ratio > 0.75], [4, 1.5, 1 / 3, 0.9], 1
    )
    eps = jnp.finfo(damping.dtype).eps
    floor = typical * jnp.where(is_noisy, _NOISE_FLOOR, eps**2)
    return jnp.clip(damping * factor, floor, typical / eps).astype(damping.dtype)


def backed_off(ratio: Array) -> Array:
    """The share of a step to take. If the loss rose a little, it is the least point of the parabola."""
    return jnp.where(ratio > 0, 1, jnp.where(ratio > -2, 1 / (2 - ratio), 0))


def typical_of(diagonals: Iterable[tuple[Array, Array]], size: int) -> Array:
    """Of a diagonal that is given as stacks of outer products.

    Unlike the mean, a few huge entries do not set it.
    """
    return (sum(((a**0.25).sum(1) * (g**0.25).sum(1)).sum() for a, g in diagonals) / size) ** 4
