"""What an estimate keeps of its making: enough to change its covariance or to resample it."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.tree_util import Partial

from jaxest._arrays import Array, PyTree, is_traced, namespace, transformed
from jaxest._inference.covariances import (
    Covariance,
    Meat,
    check_offered,
    read_covariance,
    reference_df,
    row_meat,
)
from jaxest._inference.evidence import Evidence
from jaxest._inference.linearisation import Linearisation
from jaxest._inputs.coding import Coding
from jaxest._inputs.columns import Column
from jaxest._inputs.layout import Layout
from jaxest._inputs.parameters import Parameters
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.table import Table, option_column
from jaxest._inputs.wording import listing, quoted
from jaxest._modelling.setup import Setup
from jaxest._resampling.runs import Replicator
from jaxest._resampling.schemes import Scheme
from jaxest._tracing.streams import Stream


class Recipe(NamedTuple):
    """How to make the origin's values again from other data."""

    tables: tuple[Table, ...]
    """One for each part."""
    params: Callable[[], PyTree]
    """What other data would be drawn at."""
    remake: Callable[..., Any]
    """From the origin and the new tables to a `State`."""
    options: tuple[Any, ...]
    """Those that name a column or hold one."""
    model: "Origin | None" = None
    """The fit that `params` belong to, if that is not the origin itself."""
    setup: Setup | None = None

    def read(self, data: Any) -> list[Table]:
        if len(self.tables) == 1:
            return [Table(data)]
        if not isinstance(data, list) or len(data) != len(self.tables):
            raise ValueError(f"This fit has {len(self.tables)} parts. Pass a list with the data of each.")
        return [Table(own) for own in data]


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """What the user passed. It crosses a transformation by identity, without what may hold tracers."""

    table: Table | None
    cluster: tuple[Column, ...] = ()
    parameters: Parameters | None = None
    read: tuple[Any, ...] = ()
    """The names of the problem's columns."""
    response: Any = None
    group: Any = None
    missing: Any = "raise"
    coding: Coding = dataclasses.field(default_factory=Coding)
    recipe: Recipe | None = None
    streams: tuple[Stream, ...] = ()
    """Of the columns that were not copied."""
    is_inside: bool = dataclasses.field(default_factory=transformed)

    def columns(self, action: str) -> Table:
        if self.table is None:
            raise ValueError(
                f"A fit to traced data keeps no columns for {action}. Call it inside the transformation."
            )
        return self.table

    def tree_flatten(self) -> tuple[tuple[()], "Inputs"]:
        return (), self._outside if self.is_inside else self

    @functools.cached_property
    def _outside(self) -> "Inputs":
        table = None if self.table is None or any(c.traced for c in self.table.columns) else self.table
        parameters = None if self.parameters is None or self.parameters.traced else self.parameters
        cluster = () if any(column.traced for column in self.cluster) else self.cluster
        group = None if is_traced(self.group) else self.group
        kept = {"table": table, "parameters": parameters, "cluster": cluster, "group": group}
        return dataclasses.replace(self, recipe=None, is_inside=False, **kept)  # type: ignore[arg-type]

    @classmethod
    def tree_unflatten(cls, inputs: "Inputs", _: tuple[()]) -> "Inputs":
        return inputs


Linearised = tuple[Array, Array]
"""Scores, and the factor that turns them into influences."""


class Source(Protocol):
    @property
    def status(self) -> Array: ...

    @property
    def offers(self) -> Collection[str]:
        """The `needs` of the covariances that it can serve."""

    @property
    def on_bound(self) -> Array: ...

    def evidence(self, sampling: Sampling) -> Evidence:
        """In the coordinates of the factor, so that a unit's influence is its score @ factor.T."""

    def replicator(self, origin: "Origin", scheme: Scheme) -> Replicator:
        """Gives `Refits`."""

    def lineariser(self, origin: "Origin") -> Partial:
        """From a replicate's weights and its `Refits` to `Linearised`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Origin:
    source: Source
    sampling: Sampling
    inputs: Inputs
    covariance: Covariance = dataclasses.field(metadata={"static": True})

    def evidence(self) -> Evidence:
        return self.source.evidence(self.sampling)

    def replicator(self, scheme: Scheme) -> Replicator:
        return self.source.replicator(self, scheme)

    def lineariser(self) -> Partial:
        return self.source.lineariser(self)

    def recipe(self, action: str) -> Recipe:
        if self.inputs.recipe is None:
            raise ValueError(
                f"{action} needs to make this estimate again. If it came out of a transformation, call that "
                "inside it."
            )
        return self.inputs.recipe

    def under(self, cov: Any) -> "Origin":
        covariance, cluster = read_covariance(cov)
        table, n = self.inputs.table, self.sampling.supplied
        columns = tuple(option_column(table, given, "cluster=", n) for given in cluster)
        inputs = dataclasses.replace(
            self.inputs, cluster=columns, is_inside=self.inputs.is_inside or transformed()
        )
        return Origin(self.source, self.sampling.clustered_by(table, columns), inputs, covariance)

    def cover(self, linear: Linearisation, layout: Layout) -> Linearisation:
        """Gives the values, or a function of them, this origin's meat and degrees of freedom."""
        if self.covariance.needs != "scale":
            self.sampling.require_units("This covariance")
        check_offered(self.covariance, self.source.offers)
        evidence = self.evidence()
        df = reference_df(self.sampling, evidence)
        if self.sampling.clusters and not is_traced(df) and df < 1:
            raise ValueError("There is only one cluster, which gives no variance. Cluster by a finer column.")
        linear = linear.under(self.covariance.meat(evidence, self.sampling), df)
        if not self.sampling.clusters:
            return linear
        unclustered = dataclasses.replace(linear, meat=Meat(row_meat(evidence.scores, self.sampling)))
        return self.checked(linear, layout, floor=1e-12 * unclustered.variance)

    def checked(self, linear: Linearisation, layout: Layout, floor: Array = None) -> Linearisation:
        """Refuses clustered variances below `floor`. Under a transformation they become NaN."""
        if not self.sampling.clusters:
            return linear
        if floor is None:  # rounding, beside a typical direction's variance
            floor = 1e-13 * (linear.factor**2).sum(1) * abs(linear.meat.matrix.diagonal()).mean()
        invalid = linear.variance < floor
        if is_traced(invalid):
            matrix = namespace(linear).where(invalid.any(), np.nan, linear.meat.matrix)
            return dataclasses.replace(linear, meat=linear.meat._replace(matrix=matrix))
        if invalid.any():
            sign = "negative" if (linear.variance < -abs(floor)).any() else "zero"
            groups = listing(
                [f"{c.count(self.sampling.weights)} in {c.name}" for c in self.sampling.clusters]
            )
            raise ValueError(
                f"The clustered variance of {quoted(layout.names, invalid)} is {sign}: "
                f"there are too few clusters ({groups}) to estimate it. Cluster one way or by a finer "
                "column, and leave out parameters that are fitted to one cluster alone."
            )
        return linear
