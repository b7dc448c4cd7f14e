"""Finds how the user's gradients average the loss.

"The mean negative log-likelihood" may be over examples, over tokens, or over those that a mask keeps, and the
step's length depends on which. One slope of the summed loss tells them apart.
"""

import math

import jax.numpy as jnp

from jaxest._arrays import Array


def divisors(weights: Array) -> Array:
    """What the summed loss may have been divided by. The first is the number of examples."""
    kept = [
        weights.reshape(math.prod(weights.shape[:rank]), -1).max(1) for rank in range(1, weights.ndim + 1)
    ]
    means = [(kept[0] != 0).sum(), *(each.sum() for each in kept), *(each.size for each in kept)]
    # A mean squared error is twice a Gaussian loss.
    return jnp.array([*means, 1, *(mean / 2 for mean in means)], weights.dtype)


def narrowed(candidates: Array, ratios: Array, is_first: Array) -> Array:
    """The candidates whose slope is nearest the user's.

    If none is near at first, the mean is over examples.
    """
    misfit = jnp.where(candidates, abs(jnp.log(ratios)), jnp.inf)
    agree = (misfit <= misfit.min() + 0.01) & (misfit < 0.2)
    return jnp.where(agree.any(), agree, candidates & (~is_first | (jnp.arange(len(candidates)) == 0)))
