"""A plain statistic, read against its data: which form of them it takes, and whether JAX may compile it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, transformed
from jaxest._inputs.coding import Design
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.table import Table
from jaxest._inputs.trees import flatten
from jaxest._modelling.signatures import takes_argument
from jaxest._modelling.whole_data import Watched, whole_data
from jaxest._tracing.replicate import given_weights


def takes_weights(statistic: Callable) -> bool:
    """Whether it needs a second argument, or calls an optional one `w` or `weights`."""
    if not callable(statistic):
        raise TypeError(
            f"The statistic must be a function of (data) or (data, w), not {type(statistic).__name__}."
        )
    return takes_argument(statistic, 1, ("w", "weights"))


@dataclasses.dataclass
class Reader:
    """Calls the statistic on a sample: some of the kept rows, or weights for all of them."""

    statistic: Callable
    table: Table
    sampling: Sampling
    form: str
    """What the statistic is given: "numpy" or "jax" arrays, or the user's "native" frame or series."""
    as_weights: bool

    def __post_init__(self) -> None:
        self.read: set[Any] = set()
        """The columns that it has taken by name."""
        self._labels: Any = None
        if self.form != "native":
            data = whole_data(self.table, self.sampling, np if self.form == "numpy" else jnp)
            self._arrays = [leaf for _, leaf in flatten(dict(data) if isinstance(data, Design) else data)[1]]

    def on_all(self) -> PyTree:
        weights = self.sampling.weights
        if self.as_weights or self.sampling.weighting is None:
            return self(weights.copy() if self.as_weights else np.arange(len(weights)))
        if (weights % 1).any() or weights.sum() > 2**28:
            raise ValueError(
                "These freq_weights= cannot be turned into rows. Write the statistic as statistic(data, w)."
            )
        return self(np.arange(len(weights)).repeat(np.asarray(weights, int)))

    def __call__(self, sample: Array) -> PyTree:
        n = len(self.sampling.weights)
        rows = None if self.as_weights else sample
        if self.form == "native":
            data = self.table.native_rows(self.sampling.positions(np.arange(n) if rows is None else rows))
        else:
            data = self._on_rows(rows, n)
        try:
            result = (
                given_weights()(self.statistic)(data, sample) if self.as_weights else self.statistic(data)
            )
        finally:  # a gap in a column may be why it raised
            if self.form != "native":
                self.read |= data.read if isinstance(data, Watched) else set(self.table.raw)
        if not nw.dependencies.is_pandas_series(result):
            return result
        # The order of a series may follow its values, and a level may not have been drawn.
        self._labels = result.index if self._labels is None else self._labels
        return result.reindex(self._labels)

    def _on_rows(self, rows: Array | None, n: int) -> PyTree:
        def taken(array: Any) -> Any:
            if np.shape(array)[:1] != (n,):
                return array
            if not _is_numeric(array):
                return array if rows is None else _Text() if is_traced(rows) else array[rows]
            if self.form == "numpy" and not transformed():
                return array.copy() if rows is None else array[rows]
            return jnp.asarray(array) if rows is None else _gathered(array, rows)

        data = self.table.structure.build(map(taken, self._arrays))
        if not self.table.is_flat_mapping:
            return data
        return Watched(
            {name: values for name, values in data.items() if not isinstance(values, _Text)},
            self.table.coding.matrices,
        )


@jax.jit
def _gathered(array: Array, rows: Array) -> Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


class _Text:
    """Stands for a column that cannot be traced, so that a statistic which reads it is not compiled."""


def _is_numeric(array: Any) -> bool:
    return isinstance(array, np.ndarray | jax.Array) and array.dtype.kind in "biuf"
