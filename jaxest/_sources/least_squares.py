"""The optimum of a sum of squares, whose errors have an unknown or a known variance."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxest._arrays import Array, namespace, to_host
from jaxest._inference.covariances import Covariance, residual_df, trusts_the_model
from jaxest._inference.evidence import ModelEvidence
from jaxest._inference.laws import Gaussian
from jaxest._inputs.sampling import Sampling
from jaxest._sources.optimum import Fact, Optimum


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LeastSquares(Optimum):
    log_sigmas: Array
    """The weighted sum of the logs of the rows' relative errors."""
    is_absolute: bool = dataclasses.field(metadata={"static": True})

    @property
    def title(self) -> str:
        return "Least-squares fit"

    def facts(self, sampling: Sampling) -> list[Fact]:
        return [("Sum of squares", f"{self.rss:.7g}"), *super().facts(sampling)]

    def errors_made(self, covariance: Covariance) -> str | None:
        if not trusts_the_model(covariance):
            return None
        bread = "inv(J'J)" if covariance.needs == "law" else "inverse of the observed information"
        return f"{bread}, with sigma as given" if self.is_absolute else f"{bread}, times RSS/(n-k)"

    @property
    def settings(self) -> dict[str, Any]:
        return {"sigma=": [self.log_sigmas, self.is_absolute]}

    @property
    def offers(self) -> Collection[str]:
        return {"leverage", "scale", "law"}

    @property
    def rss(self) -> Array:
        return 2 * to_host(self.solution.value)

    def likelihood(self, sampling: Sampling) -> tuple[Array, int]:
        """Of normal errors. An unknown variance is maximised over, and counts as a parameter."""
        n, k = to_host(sampling).nobs, self.solution.x.shape[-1]
        misfit = self.rss if self.is_absolute else n * (1 + namespace(self.rss, n).log(self.rss / n))
        return -(misfit + n * np.log(2 * np.pi)) / 2 - to_host(self.log_sigmas), k + (not self.is_absolute)

    def evidence(self, sampling: Sampling) -> ModelEvidence:
        evidence = super().evidence(sampling)
        if self.problem.is_linear and self.problem.per_row:  # J'J is the Hessian, which the root whitens
            evidence.expected = namespace(self.root).diag(1.0 * (self.root != 0).any(0))
        return evidence

    def evidence_at(self, x: Array, basis: Array, sampling: Sampling) -> ModelEvidence:
        evidence = super().evidence_at(x, basis, sampling)
        if not self.is_absolute and self.law is not None:
            evidence.residual_df = residual_df(sampling, len(self.solution.x), "The residual variance")
            evidence.dispersion = self.rss / evidence.residual_df
            evidence.law = Gaussian(self.law.position, evidence.dispersion)
        return evidence
