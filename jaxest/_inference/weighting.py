"""The weight matrices of the generalised method of moments, and the steps that update them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxest._arrays import (
    Array,
    cholesky_and_inverse,
    choose,
    equilibrated,
    is_traced,
    namespace,
    norm,
    to_host,
    while_loop,
)
from jaxest._inference.covariances import ClusterSandwich, Covariance, Sandwich
from jaxest._inference.evidence import Evidence
from jaxest._inference.hac import HAC
from jaxest._inputs.sampling import Sampling
from jaxest._solving.implicit import solve_tangent
from jaxest._solving.moments import MomentProblem, row_moments
from jaxest._solving.verdict import CONVERGED, STALLED

_MOST_ROUNDS = 500


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weigher:
    """Gives a root of inv(S), for the covariance S of the summed moments with no small-sample factor."""

    sampling: Sampling
    covariance: Covariance = dataclasses.field(metadata={"static": True})
    centre: bool = dataclasses.field(metadata={"static": True})
    bandwidth: Array | None = None

    def _evidence(self, moments: Array, weights: Array) -> Evidence:
        own, xp = self.sampling.weights, namespace(moments, weights, self.sampling)
        if self.centre:
            moments = moments - weights @ moments / weights.sum()
        if is_traced(weights, own) or (weights != own).any():
            drawn = weights > 0  # a unit that is drawn twice counts twice, and not four times
            moments = (
                moments
                * (drawn * (xp.where(drawn, weights, 1.0) / xp.where(drawn, own, 1.0)) ** 0.5)[:, None]
            )
        return Evidence(lambda: moments, moments.shape[1], 0)

    def frozen(self, problem: MomentProblem, x: Array) -> "Weigher":
        """With the lags that `x` calls for, since a search needs an objective that stays put."""
        if not isinstance(self.covariance, HAC) or self.bandwidth is not None:
            return self
        evidence = self._evidence(to_host(row_moments(problem, x)), self.sampling.weights)
        return dataclasses.replace(self, bandwidth=self.covariance.bandwidth(evidence, self.sampling))

    def __call__(self, moments: Array, weights: Array) -> Array:
        """NaN if S is singular."""
        evidence = self._evidence(moments, weights)
        if isinstance(self.covariance, HAC):
            meat = dataclasses.replace(self.covariance, adjust=False).meat(
                evidence, self.sampling, self.bandwidth
            )
        else:
            meat = (ClusterSandwich("CR0") if self.sampling.clusters else Sandwich("HC0")).meat(
                evidence, self.sampling
            )
        return inverse_root(meat.matrix)


def inverse_root(matrix: Array) -> Array:
    """A triangle R with R' R = inv(matrix), or NaN if the matrix is not positive definite."""
    xp, eye = namespace(matrix), np.eye(len(matrix))
    correlation, scale = equilibrated(xp.where(xp.isfinite(matrix).all(), matrix, 0.0))
    definite = (
        xp.linalg.eigvalsh(lax.stop_gradient(correlation) if is_traced(matrix) else correlation)[0] > 1e-14
    )
    root = cholesky_and_inverse(xp.where(definite, correlation, eye))[1] / scale
    return xp.where(definite, root, np.nan)


Solver = Callable[[MomentProblem, Array], Any]
"""From a start to a named tuple with `x` and `status`."""


class _Round(NamedTuple):
    x: Array
    status: Array
    change: Array
    rounds: Array


def in_steps(
    problem: MomentProblem,
    first: Any,
    weigher: Weigher,
    steps: Any,
    solve: Solver,
    tol: Array,
    *,
    differentiable: bool = True,
) -> tuple[MomentProblem, Any]:
    """Follows the solution `first` with the later steps. Returns the last problem, and its solution."""
    if steps == 1:
        return problem, first
    x, status = first.x, first.status
    weigher = weigher.frozen(problem, x)
    if steps == "iterate":
        x, later = _fixed_point(problem, weigher, x, solve, tol)
        x = _with_derivative(problem, weigher, x, solve) if differentiable and is_traced(x) else x
        status = choose(status == CONVERGED, later, status)
    problem = weighed_at(problem, weigher, x)
    found = solve(problem, x)
    if steps == "cue":
        problem = dataclasses.replace(problem, whitener_of=weigher)
        found = solve(problem, found.x)
    return problem, found._replace(status=choose(status == CONVERGED, found.status, status))


def weighed_at(problem: MomentProblem, weigher: Weigher, x: Array) -> MomentProblem:
    whitener = weigher(to_host(row_moments(problem, x)), to_host(problem.weights))
    return dataclasses.replace(problem, whitener=whitener, whitener_of=None)


def _fixed_point(
    problem: MomentProblem, weigher: Weigher, x: Array, solve: Solver, tol: Array
) -> tuple[Array, Array]:
    xp = namespace(x)
    held, held_weigher, x = (
        lax.stop_gradient((problem, weigher, x)) if is_traced(x) else (problem, weigher, x)
    )

    def advance(last: _Round) -> _Round:
        weighed = weighed_at(held, held_weigher, last.x)
        found = solve(weighed, last.x)
        moved = to_host(held.weights) @ (
            to_host(row_moments(held, found.x)) - to_host(row_moments(held, last.x))
        )
        return _Round(found.x, found.status, norm(weighed.whitener @ moved), last.rounds + 1)

    def is_open(last: _Round) -> Array:
        return (last.change > tol) & (last.status == CONVERGED) & (last.rounds < _MOST_ROUNDS)

    zero = xp.zeros((), int)
    last = while_loop(is_open, advance, _Round(x, zero + CONVERGED, xp.full((), np.inf, float), zero))
    status = xp.where(
        (last.status == CONVERGED) & (last.change > xp.maximum(tol, 1e-6)), STALLED, last.status
    )
    return last.x, status


def _with_derivative(problem: MomentProblem, weigher: Weigher, fixed_point: Array, solve: Solver) -> Array:
    def gap(x: Array) -> Array:
        return solve(weighed_at(problem, weigher, x), x).x - x

    return lax.custom_root(gap, fixed_point, lambda _, x: x, solve_tangent)
