"""The data as a statistic receives them: whole columns, on the rows that are kept."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxest._arrays import PyTree, is_traced
from jaxest._inputs.coding import Design
from jaxest._inputs.columns import Column
from jaxest._inputs.formulas import Matrix
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.table import Table
from jaxest._modelling.model import aligned_copy


@jax.tree_util.register_pytree_node_class
class Watched(Design):
    """Notes the columns that are taken by name. A fit takes them otherwise, and checks its own."""

    def __init__(self, columns: Mapping[Any, Any], matrices: Mapping[str, Matrix]) -> None:
        super().__init__(columns, matrices)
        self.read: set[Any] = set()

    def __getitem__(self, name: Any) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: Any, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def items(self) -> Any:
        self.read.update(self)
        return super().items()

    def values(self) -> Any:
        self.read.update(self)
        return super().values()


def whole_data(table: Table, sampling: Sampling, library: Any) -> PyTree:
    """Numbers are `library`'s arrays of 64 bits, or flags. Other columns stay as labels."""

    def whole(column: Column) -> Any:
        if column.shape[:1] != (sampling.supplied,):
            return column.source
        if not column.is_numeric:
            series = column.as_series()
            labels = series.array if series.dtype == "category" else column.labels
            return labels if sampling.kept is None else labels[sampling.kept]
        kind = column.raw.dtype.kind
        values = sampling.select(column.raw if kind in "biu" else column.floats)
        values = sampling.without_idle_gaps(values) if sampling.weighting and kind not in "biu" else values
        dtype = {"b": np.bool_, "i": np.int64, "u": np.int64}.get(kind, np.float64)
        if is_traced(values):
            return values.astype(dtype)
        with jax.core.eval_context():  # the data stay concrete under a transformation
            return (
                aligned_copy(values, dtype) if library is np else jax.device_put(aligned_copy(values, dtype))
            )

    data = table.structure.build(iter(map(whole, table.columns)))
    return Watched(data, table.coding.matrices) if table.is_flat_mapping else data
