"""A function of the parameters in each row."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxest._arrays import Array, is_traced, namespace
from jaxest._inputs.columns import Column
from jaxest._inputs.groups import Mask, group_width
from jaxest._inputs.layout import Layout, Leaf
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.table import Table, option_column
from jaxest._inputs.wording import rows_phrase
from jaxest._modelling.model import Model
from jaxest._modelling.rows import Predictions, RowValues, check_padding, read_row_function
from jaxest._report import plots
from jaxest._report.report import Report
from jaxest._results import descriptions
from jaxest._results.estimate import Estimate
from jaxest._results.state import State
from jaxest._sources.origin import Inputs, Origin
from jaxest._tracing.scope import float64

_MOST_PRINTED = 30


@dataclasses.dataclass(frozen=True)
class _Rows:
    table: Table
    positions: Array
    read: list[Any]
    """The raw columns that the function depends on."""


@jax.tree_util.register_pytree_node_class
class Prediction(Estimate):
    """An `Estimate` with the rows on the first axis of each value. It comes from `.predict()`."""

    _rows: _Rows | None = None

    @float64
    def with_cov(self, kind: Any) -> "Prediction":
        """The same predictions under another covariance."""
        changed = super().with_cov(kind)
        changed._rows = self._rows
        return changed

    @float64
    def plot(self, x: Any = None, level: float = 0.95, *, by: Any = None, ax: Any = None) -> Any:  # type: ignore[override]
        """Draws the predictions and their pointwise intervals, and returns Matplotlib's axes.

        `x` is a column's name, or an array with one value for each prediction. By default it is the one
        column that varies among those read, or else the row's number. `by`, likewise, draws a curve for each
        of its levels.
        """
        return self._plot(self.conf_int(level), f"{100 * level:g}% interval", x=x, by=by, ax=ax)

    def _plot(self, limits: Array, caption: str, *, x: Any = None, by: Any = None, ax: Any = None) -> Any:
        self._require_single(".plot()")
        leaves, first = self._state.layout.leaves, 0
        label, values = self._abscissa(x, n := leaves[0].shape[0])
        title, levels = ("", np.zeros(n)) if by is None else self._abscissa(by, n)
        curves: dict[str, tuple[Array, Array, Array]] = {}
        for leaf in leaves:
            entries = first + np.arange(leaf.free).reshape(leaf.shape[0], -1)
            names = Leaf(leaf.path, leaf.shape[1:]).labels()
            for (name, own), shown in itertools.product(zip(names, entries.T), np.unique(levels)):
                rows, key = (
                    levels == shown,
                    f"{name}, " * (self._state.layout.size > n) + f"{title} = {shown}",
                )
                curves[name if by is None else key] = values[rows], self.flat[own][rows], limits[own][rows]
            first += leaf.free
        return plots.bands(ax, curves, label, f"prediction and {caption}")

    def _abscissa(self, x: Any, n: int) -> tuple[str, Array]:
        rows = self._rows
        if x is None:
            columns = [] if rows is None else [rows.table.raw[name] for name in rows.read]
            varying = [c for c in columns if len(c.shape) > 1 or len(c.levels()) > 1]
            if len(varying) != 1 or len(varying[0].shape) > 1:
                return "row", np.arange(n)
            x = varying[0].name
        if isinstance(x, str) and rows is not None:
            return x, _plotted(option_column(rows.table, x, "x=", None))[rows.positions]
        return str(getattr(x, "name", None) or ""), _plotted(option_column(None, x, "x=", n))

    @float64
    def _report(self) -> Report:
        return descriptions.estimate_report(self._state.on_host(), self._table(0.95, None), _MOST_PRINTED)


def _plotted(column: Column) -> Array:
    values = column.as_series().to_numpy()
    return values.astype(str) if values.dtype.kind in "Ob" else values


def rows_to_predict(inputs: Inputs, data: Any) -> Table:
    if data is None:
        return inputs.columns(".predict()")
    table = _with_constants_repeated(Table(data))
    return table.coded(inputs.coding, rebuild=True) if inputs.coding.is_active else table


def predict(
    state: State, origin: Origin, fn: Callable, table: Table, scale: str | None, *, is_new: bool
) -> Prediction:
    inputs, sampling = origin.inputs, origin.sampling.rowwise
    group = option_column(table, inputs.group, "group=", None) if is_new and sampling.groups else None
    width = group_width(group) if group else sampling.width
    model, value = read_row_function(fn, state.layout, table, width)
    if is_new:
        n = table.count_rows(model.used)
        sampling = Sampling.plain(n)
        sampling = sampling.grouped_by(group, width) if group and width else sampling
    complete = ~gaps(model, sampling, inputs, may_drop=True)
    sampling = dataclasses.replace(sampling, weights=complete)
    values = RowValues.of(model, sampling)
    check_padding(model, sampling, state.linear.flat)
    complete = complete if values.places is None else complete[values.places[0]]

    positions = sampling.kept if values.places is None else sampling.rows
    labels = None if positions is None or is_traced(positions) else tuple(positions.tolist())
    leaves = (
        Leaf(leaf.path, (len(complete), *leaf.shape), labels and (labels, *[None] * len(leaf.shape)))
        for leaf in value.leaves
    )
    sizes = tuple(leaf.free for leaf in value.leaves)
    mapped = state.mapped(
        Predictions(values, complete, sizes), Layout(value.structure, tuple(leaves)), scale, "Predictions"
    )
    mapped = _with_level_values_barred(mapped, may_step=model.outputs[0].program.may_have_kinks)
    prediction = Prediction._of(
        mapped.checked(namespace(complete).concatenate([(~complete).repeat(n) for n in sizes]))
    )
    matrices, used = (
        table.coding.matrices,
        [column.name for column in model.used if not isinstance(column, Mask)],
    )
    read = {name for own in used for name in (matrices[own].sources if own in matrices else [own])}
    prediction._rows = _Rows(
        table, np.arange(len(complete)) if positions is None else positions, [*read & table.raw.keys()]
    )
    return prediction


def _with_level_values_barred(state: State, *, may_step: bool) -> State:
    """A value on a step is not known exactly, nor is one that has been rounded onto the end of its scale."""
    linear = state.linear
    steepness, is_at_end = (
        abs(linear.factor).sum(1),
        (linear.flat == state.ranges.low) | (linear.flat == state.ranges.high),
    )
    barred = linear.barred | (may_step & (steepness == 0)) | (is_at_end & (steepness < 1e-12))
    return dataclasses.replace(state, linear=dataclasses.replace(linear, barred=barred))


def _with_constants_repeated(table: Table) -> Table:
    """In new data, one value serves for every row."""
    if not (constants := [column for column in table.columns if not column.shape]):
        return table
    n = next((column.shape[0] for column in table.columns if column.shape), 1)
    return table.with_columns(
        {c.name: Column(c.name, namespace(c.raw).broadcast_to(c.raw, (n,))) for c in constants}
    )


def gaps(model: Model, sampling: Sampling, inputs: Inputs, *, may_drop: bool) -> Array:
    """The units that lack a column that is read. It raises unless the fit's policy lets them pass."""
    absent = np.zeros(len(sampling.weights), bool)
    for column in model.used:
        policy = (
            inputs.missing if isinstance(inputs.missing, str) else inputs.missing.get(column.name, "raise")
        )
        if policy == "keep" or column.traced or is_traced(sampling) or not column.missing.any():
            continue
        lacking = sampling.gather(column.missing).reshape(len(absent), -1)
        if not (may_drop and policy == "drop") and (counted := lacking.T & (sampling.weights > 0)).any():
            rows = sampling.gather(np.arange(sampling.supplied)).reshape(len(absent), -1)[counted.T]
            raise ValueError(
                f"Values are missing (NaN or null) in {column.title}, {rows_phrase(np.unique(rows))}, which "
                'the function reads. Fill them in, leave those rows out, or fit with missing="keep" for '
                "that column."
            )
        absent |= lacking.any(1)
    return absent
