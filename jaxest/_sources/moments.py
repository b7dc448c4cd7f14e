"""The optimum of the generalised method of moments."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxest._arrays import Array, namespace, to_host, transformed
from jaxest._inference.evidence import ModelEvidence
from jaxest._inference.reference import wald_tail
from jaxest._inference.wald import Outcome
from jaxest._inference.weighting import Weigher, in_steps
from jaxest._inputs.sampling import Sampling
from jaxest._report import report
from jaxest._resampling.refits import Refits, mapped, one_by_one
from jaxest._resampling.runs import Replicator
from jaxest._resampling.schemes import Scheme
from jaxest._solving.gauss_newton import descend, normal_equations
from jaxest._solving.moments import MomentProblem, row_moments
from jaxest._solving.newton import Limits
from jaxest._solving.solve import solve
from jaxest._solving.verdict import CONVERGED, STALLED, Solution
from jaxest._sources.optimum import Fact, Optimum, linearised_refit
from jaxest._sources.origin import Origin
from jaxest._tracing.replicate import listening

_TITLES = {1: "One-step", 2: "Two-step", "iterate": "Iterated", "cue": "Continuously updated"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """How the estimate was made."""

    first_whitener: Array
    weigher: Weigher
    steps: Any = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Moments(Optimum):
    problem: MomentProblem
    plan: Plan
    whitener: Array
    """With `centre`, for inference: after more than one step, that of the moments at the final estimate."""
    centre: Array
    bread_root: Array
    """Of inv(G' W G)."""

    @property
    def surplus(self) -> int:
        return self.whitener.shape[-1] - self.solution.x.shape[-1]

    @property
    def title(self) -> str:
        return f"{_TITLES[self.plan.steps]} GMM" if self.surplus else "Method of moments"

    def facts(self, sampling: Sampling) -> list[Fact]:
        moments = "Moments", f"{len(self.whitener)}, for {len(self.solution.x)} parameters"
        if not self.surplus or self.plan.steps == 1:
            return [moments]
        statistic, df, p_value, _ = self.j_test
        return [moments, ("J test", f"{statistic:.2f} on {df} df, p-value {report.p_value(p_value)}")]

    def require_comparable(self, other: Optimum) -> None:
        raise ValueError(
            "These fits' objectives cannot be compared: each has its own weights for the moments. Pass the "
            "restrictions as a function."
        )

    @property
    def offers(self) -> Collection[str]:
        return ()

    @property
    def root(self) -> Array:
        return self.bread_root

    @property
    def j_test(self) -> Outcome:
        statistic = 2 * to_host(self.solution.value)
        infinite = 0 * statistic + np.inf
        p_value = wald_tail(statistic, 1.0 * self.surplus, infinite)
        return Outcome(statistic, np.full(np.shape(statistic), self.surplus), p_value, infinite)

    @property
    def _final(self) -> MomentProblem:
        return dataclasses.replace(self.problem, whitener=self.whitener, whitener_of=None)

    def evidence_at(self, x: Array, basis: Array, sampling: Sampling) -> ModelEvidence:
        return _MomentEvidence(dataclasses.replace(self._final, centre=self.centre), x, basis, None, sampling)

    def curvature_at(self, x: Array, basis: Array) -> tuple[Array, Array, Array]:
        products = normal_equations(self._final, x, basis)
        return products[0, 1:], products[1:, 1:], products[1:, 1:]

    def _recentred(self, origin: Origin) -> MomentProblem:
        """With moments that are zero at the estimate (Hall and Horowitz, 1996)."""
        weights = origin.sampling.weights
        centre = (
            weights @ to_host(row_moments(self.problem, self.solution.x)) / weights.sum() * (self.surplus > 0)
        )
        return dataclasses.replace(self._final, centre=centre)

    def replicator(self, origin: Origin, scheme: Scheme) -> Replicator:
        """Every step is taken again."""
        plan, problem = (
            self.plan,
            dataclasses.replace(self._recentred(origin), whitener=self.plan.first_whitener),
        )
        (unit, finest), start = self.error_scales(origin), self.inner_start(origin.inputs.parameters)
        goal = max(scheme.accuracy / 100, 1e-9) * finest * unit**0.5
        quick = mapped(
            Partial(_quick_refit, problem, plan, start, goal, self.root), scheme, 8 * problem.whitener.size
        )
        full = Partial(_full_refit, problem, plan, start, self.refit_limits(scheme.accuracy * finest))

        def make(numbers: Array) -> Refits:
            if transformed() and not listening():
                return mapped(full, scheme).make(numbers)
            flat, status, _ = quick.make(numbers)
            if transformed():
                listening().needs_python |= (status != CONVERGED).any()  # type: ignore[union-attr]
            elif (rest := np.flatnonzero(status != CONVERGED)).size:
                flat[rest], status[rest], _ = one_by_one(full, scheme, numbers[rest])
            return Refits(flat, status)

        return Replicator(make, quick.size)

    def lineariser(self, origin: Origin) -> Partial:
        """With the weight matrix of the fit itself."""
        problem = dataclasses.replace(self._recentred(origin), chart=None)
        return Partial(linearised_refit, problem, self.solution.jacobian @ self.root)


class _MomentEvidence(ModelEvidence):
    def pilot(self) -> Array:
        return to_host(row_moments(self.problem, self.x))


class _Arrival(NamedTuple):
    x: Array
    status: Array
    bread: Array


def _quick_refit(
    problem: MomentProblem, plan: Plan, start: Array, goal: Array, root: Array, weights: Array
) -> Refits:
    def arrive(problem: MomentProblem, start: Array, goal: Array = goal) -> _Arrival:
        found = descend(problem, start, goal, most_steps=50)
        return _Arrival(
            found.x, jnp.where(found.arrived, CONVERGED, STALLED).astype(int), found.products[1:, 1:]
        )

    first = problem.reweighted(weights)
    # The first weight matrix has the user's units, in which this is the size of the moments' noise.
    noise = (
        weights @ (first.moments(start, first.columns, weights != 0) @ first.whitener.T) ** 2
    ).mean() ** 0.5
    found = arrive(first, start, goal if plan.steps == 1 else 1e-2 * goal * noise)
    found = in_steps(first, found, plan.weigher, plan.steps, arrive, 10 * goal, differentiable=False)[1]
    # Moments also vanish on the way to infinity, but their slopes do too. The full solver judges those.
    is_firm = jnp.linalg.eigvalsh(root.T @ found.bread @ root)[0] > 1e-3
    return Refits(problem.flat(found.x), jnp.where(is_firm, found.status, STALLED))


def _full_refit(problem: MomentProblem, plan: Plan, start: Array, limits: Limits, weights: Array) -> Refits:
    def settle(problem: MomentProblem, start: Array) -> Solution:
        return solve(problem, start, limits)

    problem = problem.reweighted(weights)
    found = in_steps(
        problem, settle(problem, start), plan.weigher, plan.steps, settle, limits.tol, differentiable=False
    )[1]
    return Refits.of(as_root(problem, found))


def as_root(problem: MomentProblem, found: Solution) -> Solution:
    """With as many moments as parameters, a minimum inside the bounds that is not a root is no answer."""
    xp, failed = namespace(found), found.status != CONVERGED
    if len(problem.whitener) == len(found.x):
        whitened = to_host(row_moments(problem, found.x)) @ problem.whitener.T
        weights = to_host(problem.weights)
        missed = ((weights @ whitened) ** 2).sum() > 1e-6 * (weights @ whitened**2).sum() + 1e-24
        failed |= missed & ~found.at_bound.any()
    status = xp.where(failed & (found.status == CONVERGED), STALLED, found.status)
    return found._replace(
        status=status, undetermined=found.undetermined | (failed & ~found.undetermined.any())
    )
