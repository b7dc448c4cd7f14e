"""Refits of a regular optimum under new weights, in about two passes each.

A replicate starts from a cubic model: its own gradient and Hessian at the estimate, with the full sample's
third derivatives. Newton steps follow, until the error left after one is negligible. Replicates that do not
behave are handed back, for the full solver.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxest._arrays import Array, norm, to_host
from jaxest._resampling.passes import PlainPass, TappedPass, prepare_pass
from jaxest._solving.problem import Problem
from jaxest._tracing.blocks import block_length, on_cpu

_MOST_PASSES = 12
_MOST_CUBIC = 64
"""Beyond this many parameters, the third derivatives cost more than the passes that they save."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stepper:
    """Lengths are in standard errors: the objective is divided by `unit`, and z is whitened."""

    derivatives: PlainPass | TappedPass
    unit: Array
    third: Array
    """The full sample's third derivatives, k by k by k, or empty."""


class _Stepped(NamedTuple):
    value: Array
    step: Array
    hessian: Array
    amplification: Array
    """The largest diagonal entry of the inverse Hessian, or NaN if the Hessian is not positive definite."""


class FastRefits:
    def __init__(self, problem: Problem, flat: Array, factor: Array, unit: float, tolerance: float) -> None:
        """`factor` @ `factor`.T is the inverse Hessian, and `unit` scales it to the covariance."""
        self.flat, self.factor, self.tolerance = flat, factor * unit**0.5, tolerance
        self.must_confirm = problem.model.program.may_have_kinks
        k, n = factor.shape[1], len(problem.weights)
        derivatives = prepare_pass(problem, flat, self.factor)
        self.block = replicates_in_block(n, k, derivatives.width)
        cubic = k * (k <= _MOST_CUBIC)
        self.stepper = Stepper(derivatives, np.float64(unit), np.zeros((cubic, cubic, cubic)))
        self.roughness = self._measure_bends(problem.weights, k) if cubic else np.inf

    def _measure_bends(self, weights: Array, k: int) -> float:
        """Sets the third derivatives from Hessians half a standard error away, and returns their norm."""
        z, weights = np.concatenate([np.eye(k), -np.eye(k)]) / 2, np.asarray(weights)[None]
        hessians = np.concatenate([found.hessian for found in self._steps(weights, np.zeros(2 * k, int), z)])
        third = np.nan_to_num(hessians[:k] - hessians[k:], posinf=0, neginf=0)
        self.stepper = dataclasses.replace(self.stepper, third=jax.device_put(third))
        return float(np.linalg.norm(third.reshape(k, -1), 2))

    def _steps(self, weights: Array, which: Array, z: Array | None) -> list[_Stepped]:
        """One pass for each of the rows `which` of `weights`, in blocks of one shape."""
        count, pending = len(which), []
        for start in range(0, count, self.block):
            picks = np.minimum(np.arange(start, start + self.block), count - 1)
            pending.append(_step(self.stepper, weights, which[picks], None if z is None else z[picks]))
        return [
            _Stepped(*(part[: count - start] for part in to_host(found)))
            for start, found in zip(range(0, count, self.block), pending)
        ]

    def __call__(self, weights: Array, count: int) -> tuple[Array, Array]:
        """The flat refits for the first `count` rows of `weights`, and which of them can be trusted."""
        active = np.arange(count)
        first = _joined(self._steps(weights, active, None))
        z, lowest = first.step, first.value
        # A Hessian that is indefinite at the estimate says nothing of where the optimum went.
        active = active[np.isfinite(first.amplification + first.value)]
        done = np.zeros(count, bool)
        for _ in range(_MOST_PASSES):
            if not active.size:
                break
            found = _joined(self._steps(weights, active, z[active]))
            length, travelled = norm(found.step, axis=1), norm(z[active], axis=1)
            drift = norm((found.hessian - np.eye(z.shape[1])).reshape(len(active), -1), axis=1)
            bend = np.maximum(
                self.roughness if np.isfinite(self.roughness) else 0, drift / np.maximum(travelled, 1)
            )
            error = length if self.must_confirm else length**2 * bend * np.maximum(found.amplification, 1)
            descended = found.value <= lowest[active] + 1e-6 + 1e-10 * abs(found.value)
            sound = np.isfinite(error + found.amplification + found.value) & descended
            z[active] += found.step
            lowest[active] = found.value
            finished = sound & (error < self.tolerance) & (length < 0.1)
            done[active[finished]] = True
            active = active[sound & ~finished]
        return self.flat + z @ self.factor.T, done


def _joined(parts: list[_Stepped]) -> _Stepped:
    return _Stepped(*map(np.concatenate, zip(*parts)))


def replicates_in_block(n: int, k: int, width: int) -> int:
    """Enough to share the work on each row, and no more than keeps their weights and Hessians small."""
    wanted = max(block_length(n * width), 32)
    most = max(1, min(2**24 if on_cpu() else 2**28, 2**28) // max(n, 4 * k * k))
    return 1 << (min(wanted, most, 256 if on_cpu() else 2**14).bit_length() - 1)


@jax.jit
def _step(stepper: Stepper, weights: Array, which: Array, z: Array | None) -> _Stepped:
    sums = stepper.derivatives(None if z is None else z.T, weights[which].T)
    value, gradient, hessian = (part / stepper.unit for part in sums)
    inverse, definite = _inverse(hessian)
    step = newton = -(inverse * gradient).sum(1)
    if z is None and stepper.third.size:
        for _ in range(2):
            pull = (jnp.einsum("ijl,lr->ijr", stepper.third, step) * step).sum(1) / 2
            correction = -(inverse * pull).sum(1)
            step = newton + jnp.where(norm(correction, 0) < 0.5 * norm(newton, 0), correction, 0.0)
    amplification = jnp.where(definite, inverse.diagonal().max(1), jnp.nan)
    return _Stepped(value, step.T, jnp.moveaxis(hessian, -1, 0), amplification)


def _inverse(matrices: Array) -> tuple[Array, Array]:
    """Inverts k by k by R symmetric matrices by sweeping, and says which are positive definite.

    LAPACK would loop over them one by one, and its batched Cholesky can deadlock when called from threads.
    """
    k = len(matrices)

    def sweep(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        swept, least = state
        row, is_pivot = swept[j], (jnp.arange(k) == j)[:, None]
        pivot = row[j]
        scaled = jnp.where(is_pivot, -1.0, row) / pivot
        rest = swept - row[:, None] * scaled
        return jnp.where(is_pivot[:, None], scaled, jnp.where(is_pivot, scaled[:, None], rest)), jnp.minimum(
            least, pivot
        )

    swept, least = lax.fori_loop(0, k, sweep, (matrices, jnp.ones(matrices.shape[-1])))
    return -swept, least > 1e-6
