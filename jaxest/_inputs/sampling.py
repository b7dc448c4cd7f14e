"""How the rows came about: which were kept, their weights, groups, strata and clusters."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, is_traced, namespace
from jaxest._inputs.columns import Column
from jaxest._inputs.groups import Groups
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
        if values.shape[1] == 1 or values.size < 20_000:
            return np.stack([np.bincount(self.codes, column, self.size) for column in values.T], axis=1)
        from scipy.sparse import csc_array

        n = len(values)
        return csc_array((np.ones(n), self.codes, np.arange(n + 1)), (self.size, n)) @ values

    def add_rows(self, totals: Array, rows: Array, values: Array) -> Array:
        """Adds the values of some rows to their groups' totals, in place if nothing is traced."""
        if is_traced(totals, values, self.codes):
            return jnp.asarray(totals).at[self.codes[rows]].add(values)
        present, codes = np.unique(self.codes[rows], return_inverse=True)
        totals[present] += Clusters(codes, len(present), self.name).sums(values)
        return totals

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
    groups: Groups | None = None
    """If the units are groups, `weights` and `kept` are those of each group's first row."""
    strata: Clusters | None = None
    inner: "Sampling | None" = None
    """If the units are the outermost groups of random effects: what the model itself reads, unweighted."""
    owners: Array | None = None
    """The unit of each of those."""
    no_units: str | None = dataclasses.field(default=None, metadata={"static": True})
    """If the terms are not those of independent units: the end of a sentence on why, and the remedy."""

    @classmethod
    def plain(cls, n: int) -> "Sampling":
        """Of n rows that each count once."""
        return cls(np.ones(n), (), None, n, None)

    @property
    def is_crossed(self) -> bool:
        return self.inner is not None and self.no_units is not None

    @property
    def rowwise(self) -> "Sampling":
        """Of what a function of (params, row) is given."""
        return self.inner or self

    @property
    def copies(self) -> Array:
        """How many observations each row stands for."""
        return (self.weights > 0).astype(float) if self.weighting == "prob" else self.weights

    @property
    def nobs(self) -> Array:
        return self.copies.sum(-1)

    @property
    def repeats_rows(self) -> bool:
        """Whether a row is known to stand for other than one observation or none."""
        return (
            self.weighting == "freq"
            and not is_traced(self.weights)
            and bool((self.weights * (self.weights - 1)).any())
        )

    @property
    def width(self) -> int | None:
        """To which the groups are padded."""
        return None if self.groups is None else self.groups.width

    @property
    def rows(self) -> Array | None:
        """Where all the rows in use stand in the user's data, unless they are all of them."""
        return self.kept if self.groups is None else np.sort(self.groups.rows)

    def positions(self, rows: Array) -> Array:
        """Where kept rows stand in the user's data."""
        return rows if self.kept is None else namespace(rows, self.kept).asarray(self.kept)[rows]

    def has_units_of(self, other: "Sampling") -> bool:
        """Whether the two have the same units at the same weights, as far as is known."""
        if len(self.weights) != len(other.weights) or is_traced(self, other):
            return len(self.weights) == len(other.weights)
        same_rows = self.supplied != other.supplied or np.array_equal(self.kept, other.kept)  # type: ignore[arg-type]
        same_strata = np.array_equal(*(s.strata and s.strata.codes for s in (self, other)))  # type: ignore[arg-type]
        return same_rows and same_strata and np.allclose(self.weights, other.weights, rtol=1e-12, atol=0)

    def select(self, values: Array) -> Array:
        return values if self.kept is None else namespace(values, self.kept).asarray(values)[self.kept]

    def gather(self, values: Array) -> Array:
        """A column as the model reads it: by kept row, or by group and place in the group."""
        if self.groups is None:
            return self.select(values)
        return namespace(values, self.groups).asarray(values)[self.groups.members]

    def without_idle_gaps(self, values: Array) -> Array:
        """For a function that applies the weights itself: a NaN at weight 0 takes a counted row's value."""
        xp, idle = namespace(values, self.weights), self.weights == 0
        return xp.where((xp.isnan(values).T & idle).T, xp.asarray(values)[idle.argmin()], values)

    def require_units(self, action: str) -> None:
        if self.no_units:
            raise ValueError(f"{action} needs independent units, which {self.no_units}")

    def require_variation(self) -> None:
        if self.strata is None or self.clusters or is_traced(self.weights):
            return
        for part in np.flatnonzero(self.strata.sums(self.copies[:, None]) == 1):
            raise ValueError(
                f"Part {part} (counting from 0) has one unit, so a sandwich or a bootstrap cannot see its "
                'variation. Use the observed covariance, and rows="fixed" in an average; or move its term '
                "to extra=."
            )

    def centred(self, scores: Array) -> Array:
        """Less their mean in each stratum, since the strata's sizes are fixed."""
        if self.strata is None or self.clusters:
            return scores
        totals = self.strata.sums(scores * self.weights[:, None])
        return self.less(scores, (totals / self.strata.sums(self.copies[:, None]))[self.strata.codes])

    def less(self, scores: Array, means: Array) -> Array:
        """Takes `means` from each observation's contribution, which a sampling weight multiplies."""
        xp, present = namespace(means), self.weights[:, None] > 0
        scale = xp.where(present, self.weights[:, None], 1.0) if self.weighting == "prob" else 1.0
        return xp.where(present, scores - means / scale, 0.0)

    def grouped_by(self, column: Column, width: int) -> "Sampling":
        """Makes each group of kept rows one unit."""
        codes = self.clustered_by(None, [column], "group=").clusters[0].codes
        groups = Groups.of(codes, width)
        xp = namespace(self.weights, groups)
        if not is_traced(self.weights, groups):
            groups.require_constant(self.weights, "The weights", self.positions)
        weights = (xp.asarray(self.weights)[groups.members] * groups.mask).sum(1) / xp.maximum(
            groups.sizes, 1
        )
        weighting = self.weighting or ("freq" if is_traced(groups) else None)
        groups = dataclasses.replace(groups, rows=self.positions(groups.rows))
        return Sampling(
            normalised(weights, weighting), (), groups.members[:, 0], self.supplied, weighting, groups
        )

    def clustered_by(
        self, table: Table | None, columns: Sequence[Any], option: str = "cluster="
    ) -> "Sampling":
        clusters = []
        for column in (option_column(table, given, option, self.supplied) for given in columns):
            self.require_units("Clustering")
            if self.groups is not None and not is_traced(self.groups) and not column.traced:
                self.groups.require_constant(
                    Clusters.of(column.labels, "").codes, f"The labels in {column.title}"
                )
            grouping = Clusters.of(self.select(column.labels), str(column.name))
            if not column.traced:
                absent = grouping.codes < 0
                if (counted := absent if is_traced(self.weights) else absent & (self.weights > 0)).any():
                    raise ValueError(
                        f"{option[:-1].capitalize()} labels are missing in {column.title}, "
                        f"{rows_phrase(self.positions(np.flatnonzero(counted)))}. "
                        'Fill them in, or fit with these labels and missing="drop".'
                    )
                grouping = dataclasses.replace(grouping, codes=np.maximum(grouping.codes, 0))
            clusters.append(grouping)
        return dataclasses.replace(self, clusters=tuple(clusters))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Placement:
    """Where one estimate's units stand among those that several share. By default they are the same."""

    rows: Array | None = None
    scale: Array | None = None
    """Each unit's own weight over its shared one."""

    def spread(self, shared: Array, of_own: Callable[[Array], Array]) -> Array:
        """Weighted values for some of the shared units, from a function of the estimate's own."""
        if self.rows is None or self.scale is None:
            return of_own(shared)
        counted = np.flatnonzero(self.scale)
        own = counted[np.minimum(np.searchsorted(self.rows[counted], shared), len(counted) - 1)]
        return (of_own(own).T * (self.scale[own] * (self.rows[own] == shared))).T


def read_sampling(
    table: Table,
    used: Sequence[Column],
    *,
    freq_weights: Any,
    prob_weights: Any,
    cluster: Sequence[Any],
    missing: str | Mapping[Any, str],
) -> Sampling:
    """Applies the policy for missing values to the used columns, the weights and the labels in `cluster`."""
    if freq_weights is not None and prob_weights is not None:
        raise ValueError(
            "Pass freq_weights= (counts of identical rows) or prob_weights= (sampling), not both."
        )
    n = table.count_rows(used)
    policy = missing_policy(table, missing)
    weighting = "freq" if freq_weights is not None else "prob" if prob_weights is not None else None
    weights: Array = np.ones(n)
    gaps = []
    if weighting:
        given = freq_weights if weighting == "freq" else prob_weights
        column = option_column(table, given, f"{weighting}_weights=", n)
        weights = _checked_weights(column)
        if policy(column) == "drop" or not column.traced:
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
        if action != "raise" or is_traced(absent, dropped):
            continue
        if not is_traced(weights):
            _refuse_missing(table, column, absent & ~dropped & (weights != 0))
        elif absent.any():  # the weights are not known yet, so a gap that counts fails the fit
            weights = jnp.where(absent & (weights != 0), np.nan, weights)

    kept = None
    if is_traced(dropped):  # shapes are fixed under a transformation
        weights, weighting = jnp.where(dropped, 0.0, weights), weighting or "freq"
    elif dropped.any():
        kept = np.flatnonzero(~dropped)
        weights = weights[kept]
    if not is_traced(weights) and not (weights > 0).any():
        cause = "every row has a missing value" if dropped.all() else "every weight is zero"
        raise ValueError(f"No rows are left to fit: {cause}.")
    return Sampling(normalised(weights, weighting), (), kept, n, weighting)


def without_dropped_levels(table: Table, sampling: Sampling, names: Collection[str]) -> Table:
    """A level of these columns that occurs only in dropped rows must get no parameter."""
    if not names or is_traced(sampling.kept) or (rows := sampling.rows) is None:
        return table
    columns = [table.raw[name] for name in names if name in table.raw]
    kept = np.isin(np.arange(sampling.supplied), rows)
    blanked = {c.name: c.blank_unless(kept) for c in columns if c.levels(rows) != c.levels()}
    return table.with_columns(blanked) if blanked else table


def normalised(weights: Array, weighting: str | None) -> Array:
    return weights * ((weights > 0).sum() / weights.sum()) if weighting == "prob" else weights


def missing_policy(table: Table, missing: str | Mapping[Any, str]) -> Callable[[Column], Any]:
    if not isinstance(missing, Mapping):
        check_choice("missing", missing, _POLICIES)
        return lambda column: missing
    for name, action in missing.items():
        table.position(name, "missing=")
        check_choice(f"missing[{name!r}]", action, _POLICIES)
    return lambda column: missing.get(column.name, "raise")


def _checked_weights(column: Column) -> Array:
    weights = column.floats
    if column.traced:  # an infinite one fails the fit by itself
        return _spoilt_if_negative(weights)
    invalid = (weights < 0) | (weights == np.inf)
    if invalid.any():
        raise ValueError(
            f"Weights must be finite and not negative, but {column.title} is {weights[invalid][0]} in "
            f"{rows_phrase(np.flatnonzero(invalid))}. Correct them, or set them to 0 to leave those rows out."
        )
    return weights.copy()


@jax.jit
def _spoilt_if_negative(weights: Array) -> Array:
    """A call of its own, so that the comparison does not count as one of the user's statistic."""
    return jnp.where(weights < 0, np.nan, weights)


def _refuse_missing(table: Table, column: Column, absent: Array) -> None:
    if absent.any():
        matrix = table.coding.matrices.get(column.name)
        for source in (table.raw[name] for name in matrix.sources if name in table.raw) if matrix else ():
            _refuse_missing(table, source, absent & source.gaps.missing)
        raise ValueError(
            f"Values are missing (NaN or null) in {column.title}, {rows_phrase(np.flatnonzero(absent))}. "
            'Pass missing="drop" to leave those rows out, or missing="keep" if the model handles NaN itself.'
        )
