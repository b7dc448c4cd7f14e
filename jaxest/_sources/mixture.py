"""The optimum of a mixture, whose states keep their order."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxest._arrays import Array, choose, cond, stopped, to_host, transformed
from jaxest._inputs.parameters import Parameters
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.wording import listing, rows_phrase
from jaxest._resampling.refits import Refits
from jaxest._resampling.schemes import Scheme
from jaxest._solving.diagnosis import Labels
from jaxest._solving.em import expectation, log_joints, matching, maximisation
from jaxest._solving.newton import Limits
from jaxest._solving.problem import Problem
from jaxest._solving.starts import best_solution
from jaxest._solving.verdict import CONVERGED, NONFINITE, Solution
from jaxest._sources.optimum import Fact, Optimum
from jaxest._tracing.replicate import listening


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixture(Optimum):
    path: Array
    """The start and the point after each round of EM, padded with NaN."""

    @property
    def title(self) -> str:
        return "Mixture fit"

    def facts(self, sampling: Sampling) -> list[Fact]:
        rounds = np.isfinite(self.path).all(1).sum() - 1
        states = "States", f"{self.states}; {rounds} rounds of EM, then Newton's method"
        return [states, *super().facts(sampling)]

    @property
    def objective_name(self) -> str:
        return "likelihood"

    @property
    def states(self) -> int:
        assert self.problem.joint is not None
        return self.problem.joint.shape[0]

    def cause(self, labels: Labels) -> str:
        if self.status == NONFINITE:
            return (
                " A state that cannot give a row must be a constant -inf there, as in jnp.where(y == 0, 0, "
                "-jnp.inf), since the logarithm of 0 has no derivative."
            ) * bool(np.isneginf(log_joints(self.problem, self.solution.near)).any())
        shares, weights = expectation(self.problem, self.solution.near)[0], to_host(self.problem.weights)
        joints, sizes = log_joints(self.problem, self.solution.near), weights @ shares
        if (empty := np.flatnonzero(sizes < 1e-4 * min(1, sizes.sum()))).size:
            return f" No rows are left in state {listing(list(empty))}: use fewer states, or try starts=10."
        rows, states = np.nonzero(joints > np.median(joints.max(1)) + 15)
        if not rows.size:
            return " If two states coincide, use fewer, or try starts=10."
        place = rows_phrase(labels.positions(rows[states == states[0]]))
        return f" State {states[0]} has collapsed onto {place}."

    def full_refits(
        self, problem: Problem, limits: Limits, scheme: Scheme, parameters: Parameters | None
    ) -> Callable[[Array, Array], Refits]:
        """Plain Newton steps stay in the estimate's basin, but the full solver may reach a mirror image."""
        solved, near = super().full_refits(problem, limits, scheme, parameters), self.solution.near
        if parameters is None:
            return solved
        reference = log_joints(problem, near)

        def make(numbers: Array, starts: Array) -> Refits:
            flat, status, _ = solved(numbers, starts)
            flat = flat.copy()
            for i in np.flatnonzero((status == CONVERGED) & parameters.contains(flat)):
                own = problem.reweighted(scheme.weights_of(numbers[i]))
                x = parameters.coordinates(flat[i])
                shares, loglik = expectation(own, x)
                if ((order := matching(shares, reference, own.weights)) != np.arange(self.states)).any():
                    found, is_mirror = _mirrored(own, shares[:, order], -loglik, near, limits)
                    flat[i] = found.flat if is_mirror else flat[i]
            return Refits(flat, status)

        return make


def aligned(problem: Problem, sample: Problem, solution: Solution, start: Array, limits: Limits) -> Solution:
    """The mirror image of the optimum whose states, on the `sample` of rows, are most like the start's."""
    frozen, sample, x, value, start = stopped((problem, sample, solution.near, solution.value, start))
    order = matching(expectation(sample, x)[0], log_joints(sample, start), to_host(sample.weights))
    is_switched = (order != np.arange(len(order))).any() & (solution.status == CONVERGED)
    if transformed() and (replicate := listening()):  # it is rare, so it is not worth compiling
        replicate.needs_python |= is_switched
        return solution

    def mirrored() -> Solution:
        found, is_mirror = _mirrored(problem, expectation(frozen, x)[0][:, order], value, start, limits)
        return choose(is_mirror, found, solution)

    return cond(is_switched, mirrored, lambda: solution)


def _mirrored(
    problem: Problem, shares: Array, value: Array, start: Array, limits: Limits
) -> tuple[Solution, Array]:
    """The optimum nearest to these shares, and whether it is as good: the states may not be exchangeable."""
    found = best_solution(problem, maximisation(stopped(problem), shares, start, limits)[0][None], limits)
    return found, (found.status == CONVERGED) & (found.value < value + 1e-6 + 1e-11 * abs(value))
