"""Chains of NumPyro's No-U-Turn sampler, in coordinates that have no bounds and are whitened at the mode."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, eigen_root, norm
from jaxest._resampling.runs import Replicator
from jaxest._resampling.seeds import key_of
from jaxest._solving.problem import Problem
from jaxest._solving.restrictions import Surroundings
from jaxest._solving.verdict import Solution
from jaxest._tracing.devices import Kernel, each_wanted, in_chunks, replicated


class Chains(NamedTuple):
    flat: Array
    """Chains by draws by parameters."""
    diverged: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Target:
    problem: Problem
    centre: Array
    root: Array
    independent: Array
    """The positions of the flat parameters in which the prior is a density."""
    key: Array
    acceptance: Array
    lengths: tuple[int, int] = dataclasses.field(metadata={"static": True})
    """Of the warm-up and of the draws."""

    def point(self, white: Array) -> tuple[Array, Array]:
        """The solver's coordinates, and the log of their Jacobian's determinant."""
        u, low, high = self.centre + self.root @ white, self.problem.lower, self.problem.upper
        below, above = jnp.isfinite(low), jnp.isfinite(high)
        low, high, linked = (
            jnp.where(below, low, 0.0),
            jnp.where(above, high, 0.0),
            jnp.where(below | above, u, 0.0),
        )
        kinds = [below & above, below, above]
        x = jnp.select(
            kinds,
            [low + (high - low) * jax.nn.sigmoid(linked), low + jnp.exp(linked), high - jnp.exp(linked)],
            u,
        )
        return x, (linked - 2 * kinds[0] * jax.nn.softplus(linked)).sum()

    def energy(self, white: Array) -> Array:
        (x, log_jacobian), problem = self.point(white), self.problem
        if problem.chart is not None:
            log_jacobian += jnp.linalg.slogdet(jax.jacfwd(problem.flat)(x)[self.independent])[1]
        return problem.objective(x, problem.weights != 0) - log_jacobian


def chains_of(
    problem: Problem,
    solution: Solution,
    independent: Array,
    key: Array,
    lengths: tuple[int, int],
    acceptance: float,
) -> Replicator:
    low, high, x, root = problem.lower, problem.upper, solution.near, solution.root
    if (solution.at_bound | solution.at_kink).any():  # there is no covariance, but there are rough scales
        root = Surroundings.of(problem, solution).axes
    inset = np.minimum(norm(root, axis=1) / 2, (high - low) / 10)
    x = np.clip(x, low + inset, high - inset)
    below, above = (np.where(np.isfinite(gap), gap, np.nan) for gap in (x - low, high - x))
    centre = np.select(
        [np.isfinite(below + above), below > 0, above > 0], np.log([below / above, below, above]), x
    )
    slope = np.select(
        [np.isfinite(below + above), below > 0, above > 0],
        [1 / below + 1 / above, 1 / below, -1 / above],
        1.0,
    )
    root = slope[:, None] * root
    # The Jacobian of a bound adds a curvature of about one.
    bounded = root[(below > 0) | (above > 0)]
    root = root @ eigen_root(np.linalg.inv(np.eye(len(x)) + bounded.T @ bounded))
    resident = dataclasses.replace(problem, stream=None)
    target = _Target(
        resident, centre, root, np.flatnonzero(independent), key, np.float64(acceptance), lengths
    )
    return Replicator(functools.partial(in_chunks, functools.partial(_chains, replicated(target)), 1), 1)


@Kernel
def _chains(target: _Target, wanted: Array, numbers: Array) -> Chains:
    return each_wanted(functools.partial(_chain, target), wanted, numbers)


def _chain(target: _Target, number: Array) -> Chains:
    from numpyro.infer.hmc import hmc

    (begin, advance), (warmup, draws) = hmc(target.energy, algo="NUTS"), target.lengths
    first, key = jax.random.split(key_of(target.key, number))
    start = jax.random.normal(first, target.centre.shape)
    start = jnp.where(jnp.isfinite(target.energy(start)), start, 1e-6 * start)
    state = begin(
        start,
        warmup,
        step_size=0.5,
        target_accept_prob=target.acceptance,
        trajectory_length=None,
        rng_key=key,
    )

    def step(state: Any, _: None) -> tuple[Any, Chains]:
        state = advance(state)
        return state, Chains(target.problem.flat(target.point(state.z)[0]), state.diverging)

    return jax.tree.map(lambda values: values[warmup:], jax.lax.scan(step, state, length=warmup + draws)[1])
