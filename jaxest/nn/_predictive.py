"""Predictions, given a normal distribution of each example's outputs."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree, eigen_root
from jaxest.nn._likelihoods import Likelihood, law_of
from jaxest.nn._network import Heads, Network
from jaxest.nn._stacks import each_matrix, einsum

_MOST_OUTPUTS = 2048
_POINTS = 1024


class Predictive(NamedTuple):
    """The examples are on the first axis of each."""

    outputs: PyTree
    """The network's, at the trained parameters."""
    se: PyTree
    """Their posterior standard deviations."""
    cov: Array
    """Their covariance within each example, flattened."""
    mean: Array
    """Of the target, over the posterior: for a classifier, the probabilities."""
    sd: Array
    """Of the target, with the likelihood's own noise."""


def by_example(heads: Heads) -> Array:
    """The outputs, with a row for each example."""
    count, leaves = len(heads.weights), jax.tree.leaves(heads.outputs)
    if any(leaf.shape[:1] != (count,) for leaf in leaves):
        raise ValueError(
            "To predict, every output needs the examples on its first axis. Broadcast those that they share."
        )
    rows = jnp.concatenate([leaf.reshape(count, -1) for leaf in leaves], 1)
    if rows.shape[1] > _MOST_OUTPUTS:
        raise ValueError(
            f"An example has {rows.shape[1]:,} outputs, and their covariance is formed for up to "
            f"{_MOST_OUTPUTS:,}. Run the network at parameters from .sample() instead."
        )
    return rows


def predictive(
    network: Network, leaves: Sequence[Array], likelihood: Likelihood, covariance: Array, key: Array
) -> Predictive:
    """Averages over quasi-random outputs, which have exactly the right mean and covariance."""
    from scipy.stats import qmc

    size, rng = covariance.shape[1], np.random.default_rng(np.asarray(jax.random.key_data(key)))
    half = qmc.MultivariateNormalQMC(np.zeros(size), rng=rng).random(
        max(_POINTS // 2, 2 << (size - 1).bit_length())
    )
    points = np.concatenate([half, -half])
    points = points @ np.linalg.inv(np.linalg.cholesky(points.T @ points / len(points))).T
    outputs, se, roots = _outputs_and_errors(network, leaves, covariance)

    def moments(point: Array) -> tuple[Array, Array]:
        return law_of(
            likelihood,
            jax.tree.map(jnp.add, outputs, _like_outputs(einsum("ncd,d->nc", roots, point), outputs)),
        ).moments()

    # Taken about the middle, so that a large mean does not round the variance away.
    middle = law_of(likelihood, outputs).moments()[0]
    totals = [0, 0]
    for some in np.split(points.astype(covariance.dtype), len(points) // 128):
        means, variances = jax.vmap(moments)(some)
        totals = [totals[0] + (means - middle).sum(0), totals[1] + (variances + (means - middle) ** 2).sum(0)]
    shift, square = (total / len(points) for total in totals)
    return Predictive(outputs, se, covariance, middle + shift, jnp.sqrt(square - shift**2))


@jax.jit
def _outputs_and_errors(
    network: Network, leaves: Sequence[Array], covariance: Array
) -> tuple[PyTree, PyTree, Array]:
    outputs = network(leaves).outputs
    se = _like_outputs(jnp.sqrt(jnp.diagonal(covariance, axis1=1, axis2=2)), outputs)
    return outputs, se, each_matrix(eigen_root, covariance)


def _like_outputs(rows: Array, outputs: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(outputs)
    parts = jnp.split(rows, np.cumsum([leaf.size // len(leaf) for leaf in leaves])[:-1], 1)
    return jax.tree.unflatten(structure, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves)])
