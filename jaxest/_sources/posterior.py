"""The mode of a posterior."""

import dataclasses
from collections.abc import Collection

import jax
import numpy as np

from jaxest._arrays import Array, to_host
from jaxest._inference.evidence import ModelEvidence
from jaxest._inference.laws import Law
from jaxest._inputs.sampling import Sampling
from jaxest._solving.diagnosis import Labels
from jaxest._solving.problem import Problem
from jaxest._solving.verdict import CONVERGED, DIVERGED, NONFINITE
from jaxest._sources.optimum import Fact, Optimum


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Posterior(Optimum):
    plain: Problem
    """The likelihood's."""
    plain_law: Law | None
    log_likelihood: Array
    log_volume: Array
    """Half the log determinant of the Laplace covariance of the independent parameters."""
    jeffreys: str | None = dataclasses.field(metadata={"static": True})
    is_held: bool = dataclasses.field(metadata={"static": True})
    """Whether the prior counts parameters that have since been fixed."""

    added_term = "log prior"

    @property
    def title(self) -> str:
        return "Posterior mode"

    def facts(self, sampling: Sampling) -> list[Fact]:
        facts = [("Log-likelihood", f"{self.log_likelihood:.3f}")]
        if self.jeffreys:
            kind = "expected" if self.jeffreys == "jeffreys" else "observed"
            facts.append(("Prior", f"Jeffreys', from the {kind} information"))
        elif self.has_evidence(sampling):
            facts.append(("Log evidence", f"{self.log_evidence:.3f}, by Laplace's approximation"))
        return facts

    @property
    def rowwise(self) -> tuple[Problem, Law | None]:
        return dataclasses.replace(self.plain, chart=self.problem.chart), self.plain_law

    @property
    def offers(self) -> Collection[str]:
        return set(super().offers) - {"likelihood"}

    @property
    def log_evidence(self) -> Array:
        """By Laplace's approximation (Tierney and Kadane, 1986)."""
        return to_host(
            self.log_volume - self.solution.value + self.solution.x.shape[-1] / 2 * np.log(2 * np.pi)
        )

    def has_evidence(self, sampling: Sampling) -> bool:
        return self.status == CONVERGED and not self.no_evidence(sampling) and not self.barred.any()

    def no_evidence(self, sampling: Sampling) -> str | None:
        """Why there is none."""
        if self.jeffreys:
            return "Jeffreys' prior has no known constant. Give a proper prior"
        if self.is_held:
            return "the prior still counts what fix= holds. Call jx.posterior with jx.fixed in init"
        if sampling.weighting == "prob":
            return "prob_weights= give a pseudo-likelihood. Compare models with .test()"
        return None

    def likelihood(self, sampling: Sampling) -> tuple[Array, Array]:
        return to_host(self.log_likelihood), self.solution.x.shape[-1]

    def cause(self, labels: Labels) -> str:
        if self.status == DIVERGED and not self.jeffreys:
            return " A prior's density may be infinite on a bound, where there is then no mode."
        if self.status != NONFINITE or not self.jeffreys:
            return ""
        if self.jeffreys == "jeffreys":  # it raises if the density does not sum to one
            rows, x = Sampling(to_host(self.plain.weights), (), None, 0, None), self.solution.near
            ModelEvidence(self.plain, x, np.eye(len(x)), self.plain_law, rows).expected  # noqa: B018
        return (
            " The information is not positive definite there. Check for collinear columns, or start nearer."
        )
