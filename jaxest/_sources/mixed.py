"""The optimum of a marginal likelihood over random effects."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp

from jaxest._arrays import Array
from jaxest._inference.evidence import ModelEvidence
from jaxest._inference.laws import Law
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.wording import listing
from jaxest._solving.diagnosis import Labels
from jaxest._solving.marginal import Marginal
from jaxest._solving.problem import Columns, Problem
from jaxest._solving.verdict import DIVERGED, NONFINITE
from jaxest._sources.optimum import Fact, Optimum


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixed(Optimum):
    conditional_law: Law | None
    """Of a row's response, given its effects."""

    @property
    def marginal(self) -> Marginal:
        return cast(Marginal, self.problem.model)

    @property
    def title(self) -> str:
        return "Mixed model fit"

    def facts(self, sampling: Sampling) -> list[Fact]:
        marginal, nodes = self.marginal, self.marginal.nodes
        groups = [f"{own.name} ({own.count(marginal.copies):,} groups)" for own in marginal.groupings]
        manner = "crossed and " if marginal.hierarchy.dense_size else "nested and " * (len(groups) > 1)
        method = f"adaptive quadrature with {nodes} nodes" if nodes > 1 else "Laplace's approximation"
        effects = "Random effects", f"{listing(groups)}, {manner}integrated by {method}"
        return [effects, *super().facts(sampling)]

    def require_comparable(self, other: Optimum) -> None:
        super().require_comparable(other)
        if isinstance(other, Mixed) and self.marginal.nodes != other.marginal.nodes:
            raise ValueError(
                "The fits differ in nodes=, so their ratio mixes two approximations. Use one number."
            )

    @property
    def objective_name(self) -> str:
        return "likelihood"

    @property
    def rowwise(self) -> tuple[Problem, Law | None]:
        """With the effects at zero."""
        own = dataclasses.replace(self.problem, model=self.marginal.row, per_row=True, breadth=0)
        return own.reweighted(self.marginal.copies), self.conditional_law

    def drawing(self, sampling: Sampling, key: Array) -> ModelEvidence:
        evidence = super().drawing(sampling, key)
        columns = _with_drawn_effects(self.marginal, self.problem.columns, key)
        evidence.problem = dataclasses.replace(evidence.problem, columns=columns)
        return evidence

    def cause(self, labels: Labels) -> str:
        if self.status == DIVERGED:
            return (
                " If that is a log standard deviation, the effects have no variance: use jx.positive, which "
                "can reach 0."
            )
        return (
            " The modes of some groups' effects were not found. Start with smaller standard deviations for "
            "them and the other parameters nearer, and check that the model is smooth in z."
        ) * bool(self.status == NONFINITE)


@jax.jit
def _with_drawn_effects(marginal: Marginal, columns: Columns, key: Array) -> Columns:
    drawn, stream = list(columns), jax.random.wrap_key_data(key, impl="threefry2x32")
    for i, (own, grouping) in enumerate(zip(marginal.factors, marginal.groupings)):
        # The rows' own draws count up from 0.
        effects = jax.random.normal(jax.random.fold_in(stream, 2**32 - 2 - i), (grouping.size, *own.shape))
        shape = columns[own.position].shape
        by_row = effects[grouping.codes].reshape(shape[0], *[1] * (len(shape) - effects.ndim), *own.shape)
        drawn[own.position] = jnp.broadcast_to(by_row, shape)
    return tuple(drawn)
