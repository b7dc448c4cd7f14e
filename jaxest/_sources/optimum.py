"""The optimum of a log-likelihood or a loss."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxest._arrays import Array, cond, is_traced, namespace, norm, stopped, to_host, transformed
from jaxest._inference.covariances import Covariance, Meat, Sandwich
from jaxest._inference.evidence import ModelEvidence
from jaxest._inference.laws import Law
from jaxest._inference.linearisation import Linearisation
from jaxest._inputs.parameters import Parameters
from jaxest._inputs.sampling import Sampling
from jaxest._resampling.fast_refits import FastRefits
from jaxest._resampling.refits import Refits, full_refits, traced_refits
from jaxest._resampling.runs import Replicator
from jaxest._resampling.schemes import Scheme
from jaxest._solving.diagnosis import Labels
from jaxest._solving.newton import MAX_STEPS, Limits
from jaxest._solving.passes import evaluate
from jaxest._solving.problem import Problem
from jaxest._solving.verdict import CONVERGED, Solution, flat_root
from jaxest._sources.origin import Linearised, Origin
from jaxest._tracing.devices import replicated

Fact = tuple[str, str]
"""A line of a report: its heading and its text."""


class Criteria(NamedTuple):
    loglik: Array
    aic: Array
    bic: Array

    @classmethod
    def of(cls, loglik: Array, k: Array, sampling: Sampling) -> "Criteria":
        nobs = to_host(sampling).rowwise.nobs
        return cls(loglik, 2 * k - 2 * loglik, k * namespace(nobs).log(nobs) - 2 * loglik)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Optimum:
    problem: Problem
    solution: Solution
    limits: Limits
    law: Law | None
    on_bound: Array
    """A mask over the flat parameters."""

    added_term: ClassVar[str | None] = None
    """The name of what the estimator adds to the log-likelihood, to shrink the estimate."""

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
        if parameters.pivots.any():
            errors = norm(solution.root, axis=1)
            if not problem.is_likelihood:
                errors *= (
                    evaluate(*stopped((problem, solution.near, solution.root))).outer.diagonal().mean() ** 0.5
                )
            is_singular = parameters.is_singular(solution.x, errors)
            solution = solution._replace(at_bound=solution.at_bound | is_singular)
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

    def facts(self, sampling: Sampling) -> list[Fact]:
        """Of the objective."""
        if (figures := self.criteria(sampling)) is None:
            return [("Total loss", f"{float(self.solution.value):.7g}")]
        if sampling.weighting == "prob":
            beside = "pseudo, with the weights scaled to a mean of 1"
        else:
            beside = f"AIC {figures.aic:.2f}, BIC {figures.bic:.2f}"
        return [("Log-likelihood", f"{figures.loglik:.3f} ({beside})")]

    @property
    def cautions(self) -> list[str]:
        return []

    def errors_made(self, covariance: Covariance) -> str | None:
        """Where the covariance's own description would mislead."""
        if self.added_term is None or covariance.needs != "scale":
            return None
        return f"inverse of the observed information plus the curvature of the {self.added_term} (Laplace)"

    @property
    def status(self) -> Array:
        return self.solution.status

    @property
    def selects(self) -> bool:
        """Whether an l1 penalty chose the parameters."""
        return False

    @property
    def states(self) -> int:
        return 1

    @property
    def at_kink(self) -> Array:
        return ((self.solution.jacobian != 0) & self.solution.at_kink[..., None, :]).any(-1)

    @property
    def barred(self) -> Array:
        """The parameters that have no Wald error."""
        return self.on_bound | self.at_kink | self.solution.undetermined

    @property
    def is_regular(self) -> bool:
        """Whether the objective is smooth and free around the optimum."""
        return not (self.solution.at_bound | self.solution.at_kink).any()

    @property
    def objective_name(self) -> str:
        """Fits that share it have objectives that can be compared."""
        return "likelihood" if type(self) is Optimum and self.problem.is_likelihood else self.title

    @property
    def rowwise(self) -> tuple[Problem, Law | None]:
        """The problem whose terms are the user's own function, and the response's distribution in it."""
        return self.problem, self.law

    def drawing(self, sampling: Sampling, key: Array) -> ModelEvidence:
        """That from which a data set's responses are drawn."""
        (problem, law), x = self.rowwise, self.solution.x
        of_rows = dataclasses.replace(self, problem=problem, law=law)
        return of_rows.evidence_at(x, np.zeros((len(x), 0)), sampling.rowwise)

    def require_comparable(self, other: "Optimum") -> None:
        """Raises unless the difference of the two objectives means something."""
        if self.objective_name != other.objective_name:
            raise ValueError(
                "These fits' objectives cannot be compared: they are of different kinds. Pass the "
                "restrictions as a function."
            )

    @property
    def settings(self) -> dict[str, Any]:
        """By title: what two fits of the same data must share, beyond their columns."""
        return {}

    def require_ratios(self) -> None:
        """Raises if differences in the objective have no known distribution."""

    def cause(self, labels: Labels) -> str:
        """What the estimator knows about a failure, as sentences that each begin with a space."""
        return ""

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

    @property
    def uncharted(self) -> Self:
        """With the problem in the flat parameters, for derivatives away from the optimum."""
        return dataclasses.replace(self, problem=dataclasses.replace(self.problem, chart=None))

    def likelihood(self, sampling: Sampling) -> tuple[Array, Array] | None:
        """The log-likelihood, and how many parameters were fitted to it."""
        return (
            (-to_host(self.solution.value), self.solution.x.shape[-1]) if self.problem.is_likelihood else None
        )

    def criteria(self, sampling: Sampling) -> Criteria | None:
        found = self.likelihood(sampling)
        return None if found is None else Criteria.of(*found, sampling)

    def linearisation(self, is_trusted: bool) -> Linearisation:
        """With no meat yet. A failed fit's errors are all NaN unless `is_trusted`."""
        # A statistic traces its fits at every call, which JAX's cache then spares.
        return (_linearisation if is_traced(self.solution) else Optimum._linearisation)(self, is_trusted)

    def _linearisation(self, is_trusted: bool) -> Linearisation:
        trusted = is_trusted | (self.status == CONVERGED)
        solution = self.solution
        factor = flat_root(self.problem, solution, self.root)
        factor = namespace(solution.root, trusted).where(trusted, factor, np.nan)
        return Linearisation(solution.flat, factor, Meat(None), None, solution.void, self.barred)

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

    def replicator(self, origin: Origin, scheme: Scheme) -> Replicator:
        """Plain Newton steps settle most replicates of a regular optimum. The full solver takes the rest."""
        problem, solution, parameters = self.problem, self.solution, origin.inputs.parameters
        start = self.inner_start(parameters)
        if transformed():
            return Replicator(
                functools.partial(traced_refits, problem, self.refit_limits(scheme.accuracy), start, scheme),
                1,
            )
        problem, (unit, finest) = problem.resident_if_possible(), self.error_scales(origin)
        solved = self.full_refits(problem, self.refit_limits(scheme.accuracy * finest), scheme, parameters)
        if parameters is None or problem.stream or not unit > 0 or not self.is_regular:
            size = 1 if problem.stream else 256
            return Replicator(lambda numbers: solved(numbers, np.tile(start, (len(numbers), 1))), size)
        factor, tolerance = solution.jacobian @ solution.root, scheme.accuracy / 2 * finest
        fast, placed = (
            FastRefits.of(problem, solution.flat, factor, unit, tolerance, scheme.dtype),
            replicated(scheme),
        )

        def make(numbers: Array) -> Refits:
            flat, done = fast(placed, numbers)
            inside, status = parameters.contains(flat), np.full(len(numbers), CONVERGED)
            if (rest := np.flatnonzero(~(done & inside))).size:
                starts = np.where(inside[rest, None], parameters.coordinates(flat[rest]), start)
                flat[rest], status[rest], _ = solved(numbers[rest], starts)
            return Refits(flat, status)

        return Replicator(make, fast.chunk)

    def full_refits(
        self, problem: Problem, limits: Limits, scheme: Scheme, parameters: Parameters | None
    ) -> Callable[[Array, Array], Refits]:
        return full_refits(problem, limits, scheme)

    def lineariser(self, origin: Origin) -> Partial:
        return Partial(
            linearised_refit,
            self.uncharted.problem,
            self.solution.jacobian @ self.root,
        )

    def refit_limits(self, accuracy: float) -> Limits:
        xp = namespace(self.limits, accuracy)
        return Limits(xp.maximum(1e-2 * accuracy, 1e-9), xp.maximum(self.limits.max_steps, MAX_STEPS))

    def error_scales(self, origin: Origin) -> tuple[float, float]:
        """The solver's unit of variance, and the smallest reported standard error on that scale, up to 1."""
        is_likelihood, factor = self.problem.is_likelihood, self.solution.jacobian @ self.root
        covariances = [origin.covariance] if is_likelihood else [origin.covariance, Sandwich("HC0")]
        evidence = origin.evidence()
        meats = [covariance.meat(evidence, origin.sampling).matrix for covariance in covariances]
        xp = namespace(factor, meats)
        ratios = xp.stack([((factor @ meat) * factor).sum(1) / (factor**2).sum(1) for meat in meats])
        unit = 1.0 if is_likelihood else xp.nan_to_num(ratios[-1]).mean()
        return unit, xp.clip(xp.nan_to_num(ratios / unit, nan=1.0).min(), 1e-4, 1) ** 0.5


_linearisation = jax.jit(Optimum._linearisation, static_argnums=1)


def linearised_refit(problem: Problem, factor: Array, weights: Array, refit: Refits) -> Linearised:
    """The problem is in the flat parameters, which move along the fit's own factor."""
    problem = problem.reweighted(weights)
    hessian = problem.evaluated(refit.flat, factor).hessian + jnp.diag((factor == 0).all(0))
    return problem.scores(refit.flat, factor), jnp.linalg.solve(hessian, factor.T).T
