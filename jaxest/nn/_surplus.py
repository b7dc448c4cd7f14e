"""How the user's gradient differs from that of the mean loss of an example: by a factor, and by other terms.

A step's length rests on the loss's curvature, so neither can be passed over.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxest._arrays import Array
from jaxest.nn._trees import direction, inner, reciprocal

_MEMORY = 0.9


class Surplus(NamedTuple):
    """The other terms, such as a penalty."""

    slope: Array
    """Along the last step, before it was taken."""
    curvature: Array

    def revised(self, slope: Array, length: Array, guess: Array) -> "Surplus":
        """From the slope after that step. The steepest recent secant stands for every direction."""
        secant = (slope - self.slope) * reciprocal(length)
        return self._replace(curvature=jnp.array([_MEMORY * self.curvature, secant, guess]).max())


def reconciled(
    slopes: Array,
    own_slopes: Array,
    rounding: Array,
    scale: Array,
    compare: Callable[[], tuple[Array, Array]],
) -> tuple[Array, Array, Array]:
    """The factor, the other terms' slopes where they exceed rounding, and a guess at their curvature.

    `compare` costs a backward pass, so it is called only if the last factor no longer fits the first slope.
    """
    tolerance = 1e-3 * abs(own_slopes) + rounding
    still_fits = abs(scale * slopes - own_slopes)[0] <= tolerance[0]
    scale, guess = jax.lax.cond(still_fits, lambda: (scale, jnp.zeros_like(scale)), compare)
    extra_slopes = scale * slopes - own_slopes
    return scale, jnp.where(abs(extra_slopes) > tolerance, extra_slopes, 0), guess


def compared(given: Array, own: Array, params: Array, scale: Array, is_first: Array) -> tuple[Array, Array]:
    """The factor from the given gradient to our own, and a first guess at the other terms' curvature.

    The user's loss may be a mean over examples, over tokens or over those that a mask keeps, or a sum. Where
    the two are not parallel it has other terms too, and the first step's factor stands.
    """
    (given_way, given_length), (own_way, own_length) = direction(given), direction(own)
    cosine = inner(given_way, own_way)
    scale = jnp.where(cosine > jnp.where(is_first, 0.5, 0.999), own_length / given_length / cosine, scale)
    # This is exact for weight decay.
    return scale, is_first * jnp.linalg.norm(scale * given - own) * reciprocal(jnp.linalg.norm(params))
