"""Refits of a regular optimum under new weights, in one or two passes each.

A replicate starts from a cubic model: its own gradient and Hessian at the estimate, with the full sample's
third derivatives. Newton steps follow, until the error left after one is negligible. Replicates that do not
settle are handed back, for the full solver.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxest._arrays import Array, norm, to_host
from jaxest._resampling.inverses import invert
from jaxest._resampling.passes import PlainPass, TappedPass, prepare_pass
from jaxest._resampling.schemes import Scheme, draw_weights
from jaxest._solving.problem import Problem
from jaxest._tracing.blocks import on_cpu
from jaxest._tracing.devices import Kernel, dealt, in_chunks, power_of_two, replicated, room

_MOST_PASSES = 30
_STEPS_SKIPPED = 9
_MOST_NEWTON = 16
"""Beyond this many parameters, several gradient passes cost less than one Hessian, and are tried first."""
_MOST_CUBIC = 48
"""Beyond this many parameters, the third derivatives cost more than the passes that they save."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FastRefits:
    """Lengths are in standard errors: the objective is divided by `unit`, and z is whitened."""

    derivatives: PlainPass | TappedPass
    flat: Array
    factor: Array
    unit: Array
    tolerance: Array
    third: Array
    """The full sample's third derivatives, k by k by k, or empty."""
    roughness: Array
    """Their norm."""
    block: int = dataclasses.field(metadata={"static": True})
    """How many replicates share a pass."""
    chunk: int = dataclasses.field(metadata={"static": True})
    """How many replicates share a call. The unsettled ones among them are packed into full blocks."""

    @classmethod
    def of(
        cls, problem: Problem, flat: Array, factor: Array, unit: float, tolerance: float, dtype: Any
    ) -> "FastRefits":
        """`factor` @ `factor`.T is the inverse Hessian, and `unit` scales it to a covariance.

        `dtype` is that of the weights to come, and can hold the problem's own.
        """
        factor, k = factor * unit**0.5, factor.shape[1]
        derivatives = prepare_pass(problem, flat, factor, unit)
        third = np.zeros((k * (k <= _MOST_CUBIC),) * 3)
        numbers = (np.float64(unit), np.float64(tolerance), third, np.float64(0))
        refits = replicated(cls(derivatives, flat, factor, *numbers, *_sizes(derivatives, k)))
        if not third.size:
            return refits
        third = _third_derivatives(refits, dtype, k)
        third, roughness = replicated((third, np.linalg.norm(third.reshape(k, -1), 2)))
        return dataclasses.replace(refits, third=third, roughness=roughness)

    def derivatives_at(self, z: Array | None, weights: Array) -> tuple[Array, ...]:
        parts, problem = self.derivatives(z, weights), self.derivatives.problem
        if problem.extra is not None:
            points = jnp.zeros((len(weights), self.factor.shape[1])) if z is None else z
            parts = jax.tree.map(
                jnp.add, parts, jax.vmap(self._extra, out_axes=-1)(points, weights.sum(1, dtype=float))
            )
        return tuple(part / self.unit for part in parts)

    def _extra(self, z: Array, total_weight: Array) -> tuple[Array, Array, Array]:
        problem = dataclasses.replace(self.derivatives.problem, total_weight=total_weight)

        def extra(z: Array) -> Array:
            return problem.added(self.flat + self.factor @ z)

        return *jax.value_and_grad(extra)(z), jax.hessian(extra)(z)

    def __call__(self, scheme: Scheme, numbers: Array) -> tuple[Array, Array]:
        """For each replicate a refit or else a start, and which are refits."""

        def chunk(wanted: Array, numbers: Array) -> tuple[Array, Array]:
            weights, wanted = draw_weights(scheme, numbers), dealt(wanted)
            return _refine((self, _MOST_PASSES), wanted, weights, *_start(self, wanted, weights))[:2]

        z, done = in_chunks(chunk, self.chunk, numbers)
        return to_host(self.flat) + z @ to_host(self.factor).T, done


def _sizes(derivatives: PlainPass | TappedPass, k: int) -> tuple[int, int]:
    """Powers of two that depend on the problem alone, so that any number of replicates compiles once."""
    n = len(derivatives.problem.weights)
    held = n * (k if isinstance(derivatives, PlainPass) and not derivatives.problem.per_row else 1)
    held = max(held, 32 * derivatives.problem.breadth)
    (wanted, most), budget = (64, 1024) if on_cpu() else (2**12, 2**15), room()
    block = power_of_two(min(wanted, budget // max(held, 4 * k * k)))
    return block, max(block, power_of_two(min(most, budget // 4 // max(n, 4 * k * k))))


def _third_derivatives(refits: FastRefits, dtype: Any, k: int) -> Array:
    """Differences of Hessians half a standard error away. They reuse the compiled pass."""
    weights = np.asarray(refits.derivatives.problem.weights).astype(dtype)

    def chunk(wanted: Array, z: Array) -> Array:
        size = len(wanted)
        each = wanted, np.broadcast_to(weights, (size, len(weights))), z, np.zeros(size), np.zeros(size, bool)
        return _refine((refits, 1), *dealt(each))[2]

    hessians = in_chunks(chunk, refits.chunk, np.concatenate([np.eye(k), -np.eye(k)]) / 2)
    return np.nan_to_num(hessians[:k] - hessians[k:], posinf=0, neginf=0)


@Kernel
def _start(refits: FastRefits, wanted: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Each replicate's first point, its objective at the estimate (NaN if not convex), and if it is done."""
    k, size = refits.factor.shape[1], min(refits.chunk, 2 * refits.block)

    def of_block(weights: Array) -> tuple[Array, Array, Array]:
        value, gradient, hessian = refits.derivatives_at(None, weights)
        inverse, definite = invert(hessian)
        step = newton = -(inverse * gradient).sum(1)
        for _ in range(2 if refits.third.size else 0):
            pull = (jnp.tensordot(refits.third, step, 1) * step).sum(1) / 2
            correction = -(inverse * pull).sum(1)
            step = newton + jnp.where(norm(correction, 0) < 0.5 * norm(newton, 0), correction, 0.0)
        z, value = _capped(step, gradient).T, jnp.where(definite, value, jnp.nan)
        z, done = (
            _chord_steps(refits, weights, z, value, inverse) if k > _MOST_NEWTON else (z, definite & False)
        )
        return z, value, done

    def fill(i: Array, results: tuple) -> tuple:
        found = of_block(lax.dynamic_slice_in_dim(weights, i * size, size))
        return jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, i * size, 0), results, found)

    blank = (jnp.zeros((refits.chunk, k)), jnp.zeros(refits.chunk), jnp.zeros(refits.chunk, bool))
    return lax.fori_loop(0, -(-wanted.sum() // size), fill, blank)


def _chord_steps(
    refits: FastRefits, weights: Array, z: Array, ceiling: Array, inverse: Array
) -> tuple[Array, Array]:
    """Steps with the Hessian at the estimate, for as long as each is at most half the one before.

    The steps still to come then add up to less than the last.
    """

    def advance(state: tuple) -> tuple:
        z, last_length, active, done = state
        value, gradient, _ = refits.derivatives_at(z, weights)  # the unused Hessian is never computed
        step = -(inverse * gradient).sum(1)
        length = norm(step, 0)
        moves = active & (length <= last_length / 2) & (value <= ceiling + 1e-6)
        finished = moves & (length < refits.tolerance / 2)
        return jnp.where(moves[:, None], z + step.T, z), length, moves & ~finished, done | finished

    first = (z, norm(z, 1) + refits.tolerance, jnp.isfinite(ceiling), jnp.zeros(len(z), bool))
    z, _, _, done = lax.while_loop(lambda state: state[2].any(), advance, first)
    return z, done


class _Progress(NamedTuple):
    z: Array
    """The point to try next, or the refit."""
    best: Array
    lowest: Array
    passes: Array
    active: Array
    done: Array
    fading: Array
    hessian: Array


@Kernel
def _refine(
    shared: tuple[FastRefits, int], wanted: Array, weights: Array, z: Array, lowest: Array, done: Array
) -> tuple[Array, Array, Array]:
    """Newton steps with backtracking. Returns the points, which of them are refits, and the last Hessians."""
    (refits, most_passes), (size, k) = shared, z.shape

    active, no, passes = wanted & ~done, jnp.zeros(size, bool), jnp.zeros(size, int)
    first = _Progress(z, jnp.zeros_like(z), lowest, passes, active, done, no, jnp.zeros((size, k, k)))
    # In one array, the state takes one gather and one scatter, which are slow to compile.
    packed = jax.vmap(lambda own: ravel_pytree(own)[0])
    unpacked = jax.vmap(ravel_pytree(jax.tree.map(lambda rows: rows[0], first))[1])

    def advance(everyone: Array) -> Array:
        which = jnp.flatnonzero(unpacked(everyone).active, size=refits.block, fill_value=size)
        old, own_weights = (rows.at[which].get(mode="clip") for rows in (everyone, weights))
        new = _newton_pass(refits, unpacked(old), own_weights)
        new = new._replace(active=new.active & (new.passes < most_passes))
        return everyone.at[which].set(packed(new), mode="drop")

    last = unpacked(lax.while_loop(lambda everyone: unpacked(everyone).active.any(), advance, packed(first)))
    # A march goes on in like steps, so the full solver may take it up nearer to its end.
    further = (last.best + _STEPS_SKIPPED * (last.z - last.best)) * last.fading[:, None]
    return jnp.where(last.done[:, None], last.z, further), last.done, last.hessian


def _newton_pass(refits: FastRefits, old: _Progress, weights: Array) -> _Progress:
    value, gradient, hessian = refits.derivatives_at(old.z, weights)
    inverse, definite = invert(hessian)
    step = -(inverse * gradient).sum(1)
    length, softness = norm(step, 0), inverse.diagonal().max(1)

    # A Newton step leaves an error of about its square times the third derivative, over the curvature.
    drift = norm((hessian - jnp.eye(len(step))[..., None]).reshape(-1, len(value)), 0)
    bend = jnp.maximum(refits.roughness, drift / jnp.maximum(norm(old.z, 1), 1))
    error = length**2 * bend * jnp.maximum(softness, 1)
    if refits.derivatives.problem.may_have_kinks:  # the step could cross one
        error = jnp.maximum(error, length)

    descended = (value <= old.lowest + 1e-6 + 1e-11 * abs(value)) & definite & jnp.isfinite(value + length)
    done = descended & (error < refits.tolerance) & (length < 0.05)
    # The full solver takes over where the curvature has all but vanished, to name the failure. Where the
    # objective is not convex it starts again from the estimate, since there may be several optima.
    fading = descended & (softness > 1e5)
    lost = ~jnp.isfinite(old.lowest) | (~definite & jnp.isfinite(value))
    hopeless = fading | lost
    ahead, back = old.z + _capped(step, gradient).T, old.best + 0.3 * (old.z - old.best)
    return _Progress(
        z=jnp.where(descended[:, None], ahead, back),
        best=jnp.where(descended[:, None], old.z, old.best),
        lowest=jnp.where(descended, value, old.lowest),
        passes=old.passes + 1,
        active=~done & ~hopeless,
        done=done & ~hopeless,
        fading=fading,
        hessian=jnp.moveaxis(hessian, -1, 0),
    )


def _capped(step: Array, gradient: Array) -> Array:
    """Where the curvature has fallen, a step goes no further than a few errors beyond a gradient step."""
    return step * jnp.minimum(1, (3 + 2 * norm(gradient, 0)) / norm(step, 0))
