"""The results of one model or of several on the same questions."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._inference.covariances import ClusterSandwich
from jaxest._inference.evidence import Evidence
from jaxest._inputs.columns import Column
from jaxest._inputs.sampling import Clusters, Sampling
from jaxest._inputs.vectors import aligned, codes_of


class Questions(NamedTuple):
    values: dict[str, Array]
    """By model."""
    is_several: bool
    beside: dict[str, Column]
    """The other columns that were given, such as the clusters."""

    @classmethod
    def of(cls, name: str, given: Any, read: Callable[[Column], Array], **others: Any) -> "Questions":
        """`given` is one model's column, or a dict or a frame with one for each model."""
        frame = nw.from_native(given, pass_through=True)
        if isinstance(frame, nw.DataFrame):
            given = {column.name: column.to_native() for column in frame.iter_columns()}
        is_several = isinstance(given, Mapping)
        models = {str(key): own for key, own in given.items()} if is_several else {name: given}
        others = {f"{key}=": own for key, own in others.items() if own is not None}
        if not models:
            raise ValueError(f"{name} holds no model. Pass a column, or a dict with one for each model.")
        columns = dict(zip([*models, *others], aligned(models | others)))
        values = {key: read(columns[key]) for key in models}
        return cls(values, is_several, {key[:-1]: columns[key] for key in others})

    def shaped(self, values: Any) -> PyTree:
        return dict(zip(self.values, values, strict=True)) if self.is_several else values[0]

    @property
    def matrix(self) -> Array:
        """With a column for each model."""
        return np.column_stack(list(self.values.values()))

    @property
    def clusters(self) -> Array | None:
        return None if "cluster" not in self.beside else codes_of(self.beside["cluster"])[0][0]


def clustered_covariance(influence: Array, codes: Array) -> tuple[Array, int, str]:
    """CR1 from each question's centred influence, with its degrees of freedom and its description."""
    (n, k), clusters = influence.shape, Clusters.of(codes, "cluster")
    if clusters.size < 2:
        raise ValueError("One cluster of questions says nothing of the error. More are needed.")
    sampling = Sampling(np.ones(n), (clusters,), kept=None, supplied=n, weighting=None)
    meat = ClusterSandwich("CR1").meat(Evidence(lambda: influence, k, k), sampling)
    return meat.matrix, clusters.size - 1, f"clustered ({clusters.size:,} clusters), CR1"
