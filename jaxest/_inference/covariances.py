"""The kinds of covariance. Each gives a meat for the factor of the inverse observed information.

`scores` are each row's, in the coordinates of that factor, where the observed information is the identity.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from jaxest._arrays import Array, is_traced, namespace
from jaxest._inputs.sampling import Clusters, Sampling
from jaxest._inputs.wording import check_choice, listing


class Covariance(Protocol):
    def meat(self, scores: Callable[[], Array], sampling: Sampling, k: int) -> Array: ...

    def describe(self, sampling: Sampling) -> str: ...


@dataclasses.dataclass(frozen=True)
class Observed:
    def meat(self, scores: Callable[[], Array], sampling: Sampling, k: int) -> Array:
        return np.eye(k)

    def describe(self, sampling: Sampling) -> str:
        return "inverse of the observed information"


@dataclasses.dataclass(frozen=True)
class OuterProduct:
    def meat(self, scores: Callable[[], Array], sampling: Sampling, k: int) -> Array:
        rows = scores()
        xp = namespace(rows, sampling)
        held = (rows == 0).all(0)
        values, vectors = xp.linalg.eigh(xp.nan_to_num((rows.T * sampling.weights) @ rows) + xp.diag(held))
        singular = values[0] <= 1e-12 * values[-1]
        if not is_traced(singular) and singular and np.isfinite(rows).all():
            raise ValueError(
                'cov="opg" cannot apply: the rows\' scores do not span the parameters, as happens when one '
                'parameter fits a single row. Use cov="observed".'
            )
        return xp.where(singular, np.nan, (vectors / values) @ vectors.T)

    def describe(self, sampling: Sampling) -> str:
        return "inverse of the outer product of the scores"


@dataclasses.dataclass(frozen=True)
class Sandwich:
    kind: str

    def meat(self, scores: Callable[[], Array], sampling: Sampling, k: int) -> Array:
        factor = sampling.nobs / _residual_df(sampling, k, self.kind) if self.kind == "HC1" else 1.0
        return factor * row_meat(scores(), sampling)

    def describe(self, sampling: Sampling) -> str:
        return f"sandwich, {self.kind}" + (" (times n/(n-k))" if self.kind == "HC1" else "")


_CLUSTER_FACTORS = {"CR0": "no factor", "CR1": "times G/(G-1)", "CR1S": "times G/(G-1) (n-1)/(n-k)"}


class Cluster:
    """The cluster-robust sandwich, inv(H) (sum_g S_g S_g') inv(H), with S_g a cluster's summed score.

    Each of `columns` is a column's name or an array of labels. Several give the multi-way covariance of
    Cameron, Gelbach and Miller (2011). `kind` is "CR0" (no factor), "CR1" (times G/(G-1), term by term) or
    "CR1S" (also times (n-1)/(n-k), as in Stata's regress). Intervals use t with G-1 degrees of freedom,
    for the smallest G.

    >>> import jaxest as jx
    >>> data = {"y": [1, 2, 3, 6], "school": ["a", "a", "b", "b"]}
    >>> fit = jx.m_estimate(lambda m, row: (row["y"] - m) ** 2, 0.0, data, cov=jx.Cluster("school"))
    >>> print(f"{fit.se:.3f}", fit.df)
    1.500 1.0
    """

    def __init__(self, *columns: Any, kind: str = "CR1") -> None:
        if not columns:
            raise ValueError('jx.Cluster needs at least one column, as in jx.Cluster("id").')
        if any(isinstance(column, str) and column in _CLUSTER_FACTORS for column in columns[1:]):
            raise TypeError('Pass the kind by keyword, as in jx.Cluster("id", kind="CR0").')
        check_choice("kind", kind, _CLUSTER_FACTORS)
        self.columns, self.kind = columns, kind

    def __repr__(self) -> str:
        shown = [repr(column) if isinstance(column, str) else "<labels>" for column in self.columns]
        return f"Cluster({', '.join(shown)}, kind={self.kind!r})"


@dataclasses.dataclass(frozen=True)
class ClusterSandwich:
    """`Cluster` once its labels have moved into the sampling."""

    kind: str

    def meat(self, scores: Callable[[], Array], sampling: Sampling, k: int) -> Array:
        weighted, meat = scores() * sampling.weights[:, None], np.zeros((k, k))
        for ways in range(1, len(sampling.clusters) + 1):
            for groupings in itertools.combinations(sampling.clusters, ways):
                grouping = functools.reduce(Clusters.crossed, groupings)
                sums, count = grouping.sums(weighted), grouping.count(sampling.weights)
                factor = 1.0 if self.kind == "CR0" else count / (count - 1)
                meat = meat - (-1) ** ways * factor * sums.T @ sums
        return meat * (sampling.nobs - 1) / _residual_df(sampling, k, "CR1S") if self.kind == "CR1S" else meat

    def describe(self, sampling: Sampling) -> str:
        groups = [f"{c.name} ({c.count(sampling.weights):,} clusters)" for c in sampling.clusters]
        return f"sandwich clustered by {listing(groups)}, {self.kind} ({_CLUSTER_FACTORS[self.kind]})"


_BY_NAME: dict[str, Covariance] = {
    "observed": Observed(),
    "opg": OuterProduct(),
    "HC0": Sandwich("HC0"),
    "HC1": Sandwich("HC1"),
}


def read_covariance(cov: Any, *, is_likelihood: bool) -> tuple[Covariance, tuple[Any, ...]]:
    """The covariance that `cov=` asks for, and the columns that it clusters by."""
    if isinstance(cov, Cluster):
        return ClusterSandwich(cov.kind), cov.columns
    if isinstance(cov, str) and cov.lower().startswith(("cluster", "cr")):
        raise ValueError(f'cov={cov!r} does not say what to cluster by. Write cov=jx.Cluster("id").')
    check_choice("cov", cov, _BY_NAME)
    if not is_likelihood and not isinstance(_BY_NAME[cov], Sandwich):
        raise ValueError(
            f"cov={cov!r} needs a log-likelihood: the scale of a loss is arbitrary. "
            'Use "HC0", "HC1" or jx.Cluster, or fit with jx.mle.'
        )
    return _BY_NAME[cov], ()


def row_meat(scores: Array, sampling: Sampling) -> Array:
    """A frequency weight repeats a score, and a sampling weight multiplies it."""
    return (scores.T * sampling.weights ** (2 if sampling.weighting == "prob" else 1)) @ scores


def reference_df(sampling: Sampling) -> Array:
    counts = [grouping.count(sampling.weights) for grouping in sampling.clusters]
    return namespace(counts).asarray([np.inf, *counts], float).min() - 1


def _residual_df(sampling: Sampling, k: int, kind: str) -> Array:
    left = sampling.nobs - k
    if not is_traced(left) and left <= 0:
        raise ValueError(
            f"{kind} divides by n - k, but there are {sampling.nobs:g} observations for {k} parameters. "
            "Use a kind without that factor."
        )
    return left
