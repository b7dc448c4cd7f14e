"""How the rows came about: which were kept, their weights and their clusters."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, is_traced, namespace
from jaxest._inputs.columns import Column
from jaxest._inputs.table import Table, option_column
from jaxest._inputs.wording import check_choice, rows_phrase

_POLICIES = ("raise", "drop", "keep")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Clusters:
    """One way of grouping the rows. The codes are below `size`; some groups may be empty."""

    codes: Array
    size: int = dataclasses.field(metadata={"static": True})
    name: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, labels: Array, name: str) -> "Clusters":
        """Codes in order of first appearance, so that they do not depend on the labels' type."""
        if is_traced(labels):
            return cls(jnp.unique(labels, size=len(labels), return_inverse=True)[1], len(labels), name)
        import pandas as pd

        codes, levels = pd.factorize(np.asarray(labels))
        return cls(codes, len(levels), name)

    def crossed(self, other: "Clusters") -> "Clusters":
        return Clusters.of(self.codes * other.size + other.codes, f"{self.name} and {other.name}")

    def sums(self, values: Array) -> Array:
        """Sums the rows of an n by k array within groups."""
        if is_traced(values, self.codes):
            return jax.ops.segment_sum(values, self.codes, self.size)
        return np.stack([np.bincount(self.codes, column, self.size) for column in values.T], axis=1)

    def count(self, weights: Array) -> Array:
        return (self.sums(weights[:, None]) > 0).sum()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampling:
    weights: Array
    """One a kept row. Sampling weights are scaled to a mean of one."""
    clusters: tuple[Clusters, ...]
    kept: Array | None
    """Positions of the kept rows among those supplied, if any were dropped."""
    supplied: int = dataclasses.field(metadata={"static": True})
    weighting: str | None = dataclasses.field(metadata={"static": True})
    """ "freq", "prob" or None."""

    @property
    def copies(self) -> Array:
        """How many observations each row stands for."""
        return (self.weights > 0).astype(float) if self.weighting == "prob" else self.weights

    @property
    def nobs(self) -> Array:
        return self.copies.sum(-1)

    def positions(self, rows: Array) -> Array:
        """Where kept rows stand in the user's data."""
        return rows if self.kept is None else self.kept[rows]

    def select(self, values: Array) -> Array:
        return values if self.kept is None else values[self.kept]

    def clustered_by(self, table: Table | None, columns: Sequence[Any]) -> "Sampling":
        clusters = []
        for column in (option_column(table, given, "cluster=", self.supplied) for given in columns):
            grouping = Clusters.of(self.select(column.labels), str(column.name))
            if not column.traced:
                absent = grouping.codes < 0
                if (counted := absent if is_traced(self.weights) else absent & (self.weights > 0)).any():
                    raise ValueError(
                        f"Cluster labels are missing in {column.title}, "
                        f"{rows_phrase(self.positions(np.flatnonzero(counted)))}. "
                        'Fill them in, or fit with these clusters and missing="drop".'
                    )
                grouping = dataclasses.replace(grouping, codes=np.maximum(grouping.codes, 0))
            clusters.append(grouping)
        return dataclasses.replace(self, clusters=tuple(clusters))


def read_sampling(
    table: Table,
    used: Sequence[Column],
    *,
    freq_weights: Any,
    prob_weights: Any,
    cluster: Sequence[Any],
    missing: str | Mapping[Any, str],
) -> Sampling:
    """Applies the policy for missing values to the used columns, the weights and the cluster labels."""
    if freq_weights is not None and prob_weights is not None:
        raise ValueError(
            "Pass freq_weights= (counts of identical rows) or prob_weights= (sampling), not both."
        )
    n = table.count_rows(used)
    policy = _policy(table, missing)
    weighting = "freq" if freq_weights is not None else "prob" if prob_weights is not None else None
    weights: Array = np.ones(n)
    gaps = []
    if weighting:
        given = freq_weights if weighting == "freq" else prob_weights
        column = option_column(table, given, f"{weighting}_weights=", n)
        weights = _checked_weights(column)
        gaps.append((column, column.missing, "drop" if policy(column) == "drop" else "raise"))
    gaps += [(column, column.missing, policy(column)) for column in used]
    for column in (option_column(table, given, "cluster=", n) for given in cluster):
        if policy(column) == "drop" and not column.traced:
            gaps.append((column, Clusters.of(column.labels, "").codes < 0, "drop"))

    dropped: Array = np.zeros(n, bool)
    for _, absent, action in gaps:
        if action == "drop":
            dropped = dropped | absent
    for column, absent, action in gaps:
        if action == "raise" and not is_traced(absent, dropped):
            _refuse_missing(column, absent & ~dropped & (True if is_traced(weights) else weights != 0))

    kept = None
    if is_traced(dropped):  # shapes are fixed under a transformation
        weights, weighting = jnp.where(dropped, 0.0, weights), weighting or "freq"
    elif dropped.any():
        kept = np.flatnonzero(~dropped)
        weights = weights[kept]
    if not is_traced(weights) and not (weights > 0).any():
        cause = "every row has a missing value" if dropped.all() else "every weight is zero"
        raise ValueError(f"No rows are left to fit: {cause}.")
    if weighting == "prob":
        weights = weights * ((weights > 0).sum() / weights.sum())
    return Sampling(weights, (), kept, n, weighting).clustered_by(table, cluster)


def _policy(table: Table, missing: str | Mapping[Any, str]) -> Callable[[Column], Any]:
    if not isinstance(missing, Mapping):
        check_choice("missing", missing, _POLICIES)
        return lambda column: missing
    for name, action in missing.items():
        table.position(name, "missing=")
        check_choice(f"missing[{name!r}]", action, _POLICIES)
    return lambda column: missing.get(column.name, "raise")


def _checked_weights(column: Column) -> Array:
    weights = column.floats
    invalid = (weights < 0) | (weights == np.inf)
    if column.traced:
        return namespace(weights).where(invalid, np.nan, weights)
    if invalid.any():
        raise ValueError(
            f"Weights must be finite and not negative, but {column.title} is {weights[invalid][0]} in "
            f"{rows_phrase(np.flatnonzero(invalid))}. Correct them, or set them to 0 to leave those rows out."
        )
    return weights.copy()


def _refuse_missing(column: Column, absent: Array) -> None:
    if absent.any():
        raise ValueError(
            f"Values are missing (NaN or null) in {column.title}, {rows_phrase(np.flatnonzero(absent))}. "
            'Pass missing="drop" to leave those rows out, or missing="keep" if the model handles NaN itself.'
        )
