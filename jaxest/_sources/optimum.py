"""The optimum of a log-likelihood or a loss."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxest._arrays import Array, cond, is_traced, namespace, to_host
from jaxest._inference.covariances import Meat, Sandwich
from jaxest._inference.evidence import ModelEvidence
from jaxest._inference.laws import Law
from jaxest._inference.linearisation import Linearisation
from jaxest._inputs.parameters import Parameters
from jaxest._inputs.sampling import Sampling
from jaxest._resampling.fast_refits import FastRefits
from jaxest._resampling.refits import Refits, fast_refits, full_refits
from jaxest._solving.newton import MAX_STEPS, Limits
from jaxest._solving.problem import Problem, evaluate
from jaxest._solving.verdict import CONVERGED, Solution
from jaxest._sources.origin import Origin, Run

ACCURACY = 1e-4
"""Of a replicate, in standard errors."""


class Criteria(NamedTuple):
    loglik: Array
    aic: Array
    bic: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Optimum:
    problem: Problem
    solution: Solution
    limits: Limits
    law: Law | None
    on_bound: Array
    """A mask over the flat parameters."""

    @classmethod
    def of(
        cls,
        problem: Problem,
        solution: Solution,
        limits: Limits,
        law: Law | None,
        parameters: Parameters,
        *own: Any,
    ) -> Self:
        on_bound = solution.at_bound
        if not parameters.is_box:
            on_bound = cond(
                solution.at_bound.any(),
                lambda: to_host(parameters.on_edge(solution.at_bound, solution.flat)),
                lambda: np.zeros(len(solution.flat), bool),
            )
        return cls(problem, solution, limits, law, on_bound, *own)

    @property
    def title(self) -> str:
        return "Maximum likelihood fit" if self.problem.is_likelihood else "M-estimate"

    @property
    def status(self) -> Array:
        return self.solution.status

    @property
    def at_kink(self) -> Array:
        return ((self.solution.jacobian != 0) & self.solution.at_kink[..., None, :]).any(-1)

    @property
    def offers(self) -> Collection[str]:
        if not self.problem.is_likelihood:
            return {"leverage"}
        optional = {"likelihood": self.problem.extra is None, "law": self.law is not None}
        return {"leverage", "scale", *(need for need, met in optional.items() if met)}

    @property
    def root(self) -> Array:
        """Of the inverse of the bread, in the solver's coordinates."""
        return self.solution.root

    def likelihood(self, sampling: Sampling) -> tuple[Array, int] | None:
        """The log-likelihood, and how many parameters were fitted to it."""
        return (
            (-to_host(self.solution.value), self.solution.x.shape[-1]) if self.problem.is_likelihood else None
        )

    def criteria(self, sampling: Sampling) -> Criteria | None:
        if (found := self.likelihood(sampling)) is None:
            return None
        (loglik, k), nobs = found, to_host(sampling).nobs
        return Criteria(loglik, 2 * k - 2 * loglik, k * namespace(nobs).log(nobs) - 2 * loglik)

    def linearisation(self, is_trusted: bool) -> Linearisation:
        """With no meat yet. A failed fit's errors are all NaN unless `is_trusted`."""
        # A statistic traces its fits at every call, which JAX's cache then spares.
        return (_linearisation if is_traced(self.solution) else Optimum._linearisation)(self, is_trusted)

    def _linearisation(self, is_trusted: bool) -> Linearisation:
        trusted = is_trusted | (self.status == CONVERGED)
        solution = self.solution
        factor = namespace(solution.root, trusted).where(trusted, solution.jacobian @ self.root, np.nan)
        barred = self.on_bound | self.at_kink | solution.undetermined
        return Linearisation(solution.flat, factor, Meat(None), None, solution.void, barred)

    def evidence(self, sampling: Sampling) -> ModelEvidence:
        return self.evidence_at(self.solution.near, self.root, sampling)

    def evidence_at(self, x: Array, basis: Array, sampling: Sampling) -> ModelEvidence:
        return ModelEvidence(self.problem, x, basis, self.law, sampling)

    def curvature_at(self, x: Array, basis: Array) -> tuple[Array, Array, Array]:
        """Along the basis: the objective's gradient, the bread, and the outer product of the scores."""
        found = evaluate(self.problem, x, basis)
        return found.gradient @ basis, found.hessian, found.outer

    def inner_start(self, parameters: Parameters | None) -> Array:
        """Where to refit from. A hair from a bound, a library's derivatives can be all rounding."""
        solution = self.solution
        if parameters is None:
            return solution.near
        return namespace(solution).where(
            solution.at_bound, parameters.coordinates(parameters.flat), solution.near
        )

    def replicates(self, origin: Origin, run: Run) -> Refits:
        """Plain Newton steps settle most replicates of a regular optimum. The full solver takes the rest."""
        problem, solution, parameters = self.problem, self.solution, origin.inputs.parameters
        factor, start = solution.jacobian @ solution.root, self.inner_start(parameters)
        unit, finest = self.error_scales(origin)
        flat, status = np.zeros((run.total, len(factor))), np.full(run.total, CONVERGED)
        rest: Array = np.arange(run.total)
        starts: Array = np.broadcast_to(start, (run.total, len(start)))
        if parameters is not None and unit > 0 and not (solution.at_bound | solution.at_kink).any():
            refit = FastRefits.of(
                problem, solution.flat, factor, unit, ACCURACY / 2 * finest, run.scheme.dtype
            )
            flat, done = fast_refits(refit, *run)
            inside = parameters.contains(flat)
            run.advance(-int((done & ~inside).sum()))
            rest = np.flatnonzero(~(done & inside))
            starts = np.where(inside[rest, None], parameters.coordinates(flat[rest]), start)
        if rest.size:
            limits = self.refit_limits(finest)
            flat[rest], status[rest] = full_refits(problem, limits, run.scheme, rest, starts, run.advance)
        return Refits(flat, status)

    def refit_limits(self, finest: float) -> Limits:
        return Limits(np.float64(1e-2 * ACCURACY * finest), np.maximum(self.limits.max_steps, MAX_STEPS))

    def error_scales(self, origin: Origin) -> tuple[float, float]:
        """The solver's unit of variance, and the smallest reported standard error on that scale, up to 1."""
        is_likelihood, factor = self.problem.is_likelihood, self.solution.jacobian @ self.root
        covariances = [origin.covariance] if is_likelihood else [origin.covariance, Sandwich("HC0")]
        evidence = origin.evidence()
        meats = [covariance.meat(evidence, origin.sampling).matrix for covariance in covariances]
        ratios = np.array([((factor @ meat) * factor).sum(1) / (factor**2).sum(1) for meat in meats])
        unit = 1.0 if is_likelihood else np.nan_to_num(ratios[-1]).mean()
        return unit, np.clip(np.nan_to_num(ratios / unit, nan=1.0).min(), 1e-4, 1) ** 0.5


_linearisation = jax.jit(Optimum._linearisation, static_argnums=1)
