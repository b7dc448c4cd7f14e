"""The optimum of a penalised likelihood."""

import dataclasses
from collections.abc import Collection
from typing import Any, cast

import jax

from jaxest._arrays import Array, namespace, to_host
from jaxest._inference.covariances import Cluster
from jaxest._inference.hac import HAC
from jaxest._inputs.parameters import Parameters
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.wording import listing
from jaxest._solving.lasso import Penalty, selects
from jaxest._sources.optimum import Fact, Optimum


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Penalized(Optimum):
    log_likelihood: Array
    """Without the penalty."""
    edf: Array
    multiple: Array
    """Of the strengths that were first given."""

    added_term = "penalty"

    @property
    def penalty(self) -> Penalty:
        return cast(Penalty, self.problem.extra)

    @property
    def selects(self) -> bool:
        return selects(self.problem)

    @property
    def title(self) -> str:
        return "Penalised fit"

    def facts(self, sampling: Sampling) -> list[Fact]:
        given = {"l1": self.penalty.l1, "l2": self.penalty.l2}.items()
        sizes = [f"{name} up to {own.max():.4g}" for name, own in given if own is not None and own.any()]
        penalty = "Penalty", f"{listing(sizes) or 'none'}; {self.edf:.4g} effective degrees of freedom"
        return [penalty, *super().facts(sampling)]

    @property
    def cautions(self) -> list[str]:
        if self.selects:
            return ["No errors are claimed after selection by l1. For its stability, use .bootstrap()."]
        return ["The estimates are shrunk, and the intervals are centred on them."]

    @property
    def barred(self) -> Array:
        return super().barred | self.selects

    @property
    def is_regular(self) -> bool:
        return super().is_regular and not self.selects

    @property
    def offers(self) -> Collection[str]:
        return {"scale"} if self.selects else super().offers

    def inner_start(self, parameters: Parameters | None) -> Array:
        """With the zeros exact, unless they are on a bound."""
        start, problem = super().inner_start(parameters), self.problem
        is_zero = self.solution.at_kink & (self.solution.x == 0) & (problem.lower < 0) & (problem.upper > 0)
        return namespace(start, is_zero).where(is_zero, 0.0, start)

    def require_ratios(self) -> None:
        if self.selects:
            raise ValueError(
                "Profiles and tests are not valid after an l1 penalty has selected the parameters. Use "
                ".bootstrap(), or refit the selected ones on other data."
            )

    def likelihood(self, sampling: Sampling) -> tuple[Array, Array]:
        return to_host((self.log_likelihood, self.edf))


def check_covariance(penalty: Penalty, cov: Any) -> None:
    """After l1, `cov` can only say which rows go together."""
    if penalty.l1 is not None and not isinstance(cov, Cluster | HAC | None):
        raise ValueError(
            "No errors are valid after l1 has selected the parameters. Drop cov=, and use .bootstrap()."
        )


def effective_df(penalty: Penalty, total_weight: Array, factor: Array, free: Array) -> Array:
    """tr(inv(H + P) H) over the `free` coordinates. `factor` is that inverse's root in the flat ones."""
    shrinkage = total_weight * penalty.l2 @ (factor**2).sum(1)
    return namespace(shrinkage, free).asarray(free).sum() - shrinkage
