"""A NumPyro model's observed sites as the terms of rows."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._inputs.table import Table
from jaxest._modelling.numpyro_sites import Sites, log_terms, observed, run
from jaxest._tracing.capture import used_inputs
from jaxest._tracing.fresh import UNTRACEABLE

_MOST_CHECKED = 64


@dataclasses.dataclass(frozen=True)
class Rows:
    call: Callable[[Any], Any]
    table: Table
    n: int
    lag: int
    """How many of the first rows have no term."""
    axes: dict[str, int]
    """The sites that have the rows, each with that axis."""

    @classmethod
    def of(
        cls, call: Callable, table: Table, n: int, sites: Sites, whole: PyTree, params: PyTree
    ) -> Self | None:
        """None unless all that the sites observe of the data is one term a row."""
        shapes = {name: log_terms(site).shape for name, site in observed(sites).items()}
        length = max((size for shape in shapes.values() for size in shape if size <= n), default=0)
        axes = {name: shape.index(length) for name, shape in shapes.items() if length in shape}
        others = [name for name in shapes if name not in axes]
        if not length or any(np.size(sites[name]["value"]) > 1 for name in others):
            return None
        rows = cls(call, table, n, n - length, axes)
        if length < n and not all(rows._is_lagged(sites[name]["value"], whole) for name in axes):
            return None
        return rows if rows._keeps_data_from(others, whole, params) else None

    def _is_lagged(self, value: Array, whole: PyTree) -> bool:
        columns = (
            [whole[name] for name in self.table.raw] if self.table.is_flat_mapping else jax.tree.leaves(whole)
        )
        return any(np.ndim(own) and np.array_equal(own[-len(value) :], value) for own in columns)

    def _keeps_data_from(self, others: list[str], whole: PyTree, params: PyTree) -> bool:
        """Also False if the model needs concrete data, as np.unique does."""

        def terms(mark: Array) -> list[Array]:
            sites = self._sites(params, whole, lambda column: jnp.where(mark, column, column))
            return [log_terms(sites[name]) for name in others]

        try:
            return not used_inputs(jax.make_jaxpr(terms)(True))[0]
        except (*UNTRACEABLE, jax.errors.NonConcreteBooleanIndexError):
            return False

    def terms(self, params: PyTree, data: Any) -> Array:
        sites = self._sites(params, data, lambda column: column)
        by_row: Array = sum(
            jnp.moveaxis(own := log_terms(sites[name]), axis, 0).reshape(own.shape[axis], -1).sum(1)
            for name, axis in self.axes.items()
        )
        return jnp.pad(by_row, (self.lag, 0))

    def term(self, params: PyTree, row: Any) -> Array:
        sites = self._sites(params, row, lambda value: value[None])
        return sum(log_terms(sites[name]).sum() for name in self.axes)

    def distribution(self, params: PyTree, row: Any) -> "_OneRow":
        return _OneRow(self._sites(params, row, lambda value: value[None])[next(iter(self.axes))]["fn"])

    def _sites(self, params: PyTree, given: Any, change: Callable[[Array], Array]) -> Sites:
        return run(lambda: self.call(self._changed(given, change)), params)

    def _changed(self, given: Any, change: Callable[[Array], Array]) -> Any:
        return _Columns(self, given, change) if self.table.is_flat_mapping else jax.tree.map(change, given)

    def works_by_row(self, whole: PyTree, params: PyTree) -> bool:
        """Whether one row alone gives the term that it has among all. A fixed plate or a lag does not."""
        rows = np.unique(np.linspace(0, self.n - 1, _MOST_CHECKED).astype(int))

        def both(params: PyTree) -> tuple[Array, Array]:
            alone = jax.vmap(lambda i: self.term(params, self._changed(whole, lambda column: column[i])))
            return alone(rows), self.terms(params, whole)[rows]

        try:
            alone, among_all = jax.jit(both)(params)
        except Exception:
            return False
        return np.allclose(alone, among_all, rtol=1e-9, atol=1e-12)

    def response(self, sites: Sites, whole: PyTree) -> Any:
        """The column whose distribution is all of a row's term, if there is one."""
        site = sites[next(iter(self.axes))]
        is_all = len(self.axes) == 1 and site["scale"] is None and log_terms(site).ndim == 1
        if not is_all or not self.table.is_flat_mapping:
            return None
        return next((name for name, values in dict.items(whole) if values is site["value"]), None)


class _Columns(Mapping):
    """The data as the model takes them. What lacks the rows is a setting, and stays as it was given."""

    def __init__(self, rows: Rows, given: Any, change: Callable[[Array], Array]) -> None:
        self._rows, self._given, self._change = rows, given, change

    def __getitem__(self, name: Any) -> Any:
        column = self._rows.table.raw.get(name)
        if column is not None and column.shape[:1] != (self._rows.n,):
            return column.source
        return self._change(self._given[name])

    def __iter__(self) -> Any:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _OneRow:
    """A distribution whose batch is one row, without that axis."""

    batch: Any

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.batch.event_shape

    @property
    def support(self) -> Any:
        return self.batch.support

    def log_prob(self, value: Array) -> Array:
        return self.batch.log_prob(value[None]).reshape(())

    def sample(self, key: Array) -> Array:
        return self.batch.sample(key).reshape(self.event_shape)
