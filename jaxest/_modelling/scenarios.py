"""The data with a column set, contrasted or nudged, and the matrices that are built from it following."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxest._arrays import Array, is_traced, namespace
from jaxest._inputs.columns import Column
from jaxest._inputs.formulas import Matrix
from jaxest._inputs.groups import Mask
from jaxest._inputs.products import Products
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.table import Table
from jaxest._inputs.wording import listing, rows_phrase
from jaxest._modelling.model import Model
from jaxest._modelling.rows import RowValues


class MarginalEffect(NamedTuple):
    """Values for each contrast in turn. There are no labels if there is one."""

    labels: tuple[str, ...] | None
    values: list[RowValues]


@dataclasses.dataclass(frozen=True)
class Scenario:
    model: Model
    table: Table
    sampling: Sampling

    @property
    def columns(self) -> list[Column]:
        return [*self.table.columns, *(column for column in self.model.used if isinstance(column, Mask))]

    def values(self) -> RowValues:
        return RowValues.of(self.model.on(self.columns), self.sampling)

    def grid(self, at: Mapping[Any, Any] | None) -> tuple[tuple[str, ...] | None, list["Scenario"]]:
        """A scenario for each combination of values. There are labels if some column has a list of them."""
        if not isinstance(at, Mapping | None):
            raise TypeError('at= takes a dict from columns to values, such as {"age": [30, 60]}.')
        choices, listed = {}, list[Any]()
        for name, given in (at or {}).items():
            is_list = np.ndim(given) >= len(self._column(name, "at=").shape)
            choices[name] = list(given) if is_list else [given]
            if is_list:
                listed.append(name)
            if not choices[name]:
                raise ValueError(f"at= has no values for {name!r}. Give it some.")
        cells = [dict(zip(choices, values)) for values in itertools.product(*choices.values())]
        labels = tuple(",".join(f"{name}={_shown(cell[name])}" for name in listed) for cell in cells)
        return labels if listed else None, [self._with(cell) for cell in cells]

    def effect(self, name: Any, levels: list[Any] | None) -> MarginalEffect:
        """The slope in a column, or else each level's contrast with the first."""
        if levels is None:
            slopes = dataclasses.replace(self.values(), tangents=self._tangents(name))
            return MarginalEffect(None, [dataclasses.replace(slopes, unless=self._if_two_valued(name))])
        first, *others = (self._with({name: level}).values() for level in levels)
        labels = contrast_labels(levels)
        contrasts = [dataclasses.replace(other, baseline=first.columns) for other in others]
        return MarginalEffect(labels if len(labels) > 1 else None, contrasts)

    def levels(self, name: Any) -> list[Any] | None:
        """Those of a categorical or two-valued column, with the reference first."""
        column = self._column(name, "The column of a marginal effect")
        if len(column.shape) != 1:
            raise ValueError(
                f"A marginal effect is for one number a row, but {column.title} is a matrix. Use jx.design."
            )
        is_index = any(
            c.name == name and dtype is not np.float64 for c, dtype in zip(self.model.used, self.model.dtypes)
        )
        is_coded = name in self.table.coding.levels or any(
            m.is_categorical(name) for m in self._matrices(name).values()
        )
        if column.traced and not is_index:
            return None
        rows = self.sampling.positions(np.arange(len(self.sampling.weights)))
        rows = rows if is_traced(self.sampling) else rows[self.sampling.weights > 0]
        if not (is_index or is_coded) and len(column.levels(rows[:100])) > 2:
            return None
        levels = column.levels(rows)
        if (is_index or is_coded) and len(levels) < 2:
            raise ValueError(f"There is no contrast for {column.title}, which has one level.")
        if not (is_index or is_coded or len(levels) == 2):
            return None
        first = next((matrix.reference(name, levels) for matrix in self._matrices(name).values()), levels[0])
        return sorted(levels, key=lambda level: level != first)

    def _if_two_valued(self, name: Any) -> tuple[Array, RowValues] | None:
        """A traced column's values are not known yet, so its contrast stands by."""
        if not self.table.raw[name].traced:
            return None
        x, counted = self.sampling.select(self.table.raw[name].floats), self.sampling.weights > 0
        low, high = x.min(where=counted, initial=np.inf), x.max(where=counted, initial=-np.inf)
        first, second = (self._with({name: end}).values() for end in (low, high))
        is_two_valued = ((x == low) | (x == high) | ~counted).all() & (low < high)
        return is_two_valued, dataclasses.replace(second, baseline=first.columns)

    def _matrices(self, name: Any) -> dict[int, Matrix]:
        """Those that are built from a column, by their place among the used columns."""
        matrices = (self.table.coding.matrices.get(column.name) for column in self.model.used)
        return {
            i: matrix for i, matrix in enumerate(matrices) if matrix is not None and name in matrix.sources
        }

    def _column(self, name: Any, option: str) -> Column:
        self.table.position(name, option)
        if name not in (read := [column.name for column in self.model.used]) and not self._matrices(name):
            raise ValueError(
                f"{option} names {name!r}, which the function does not depend on: it reads "
                f"{listing(list(map(repr, read))) or 'no column'}. Build matrices with jx.design, or compute "
                "terms inside the function, so that they follow the raw column."
            )
        return self.table.raw[name]

    def _with(self, values: Mapping[Any, Any]) -> "Scenario":
        if not values:
            return self
        columns = {
            name: Column(name, namespace(value).broadcast_to(value, self.table.raw[name].shape))
            for name, value in values.items()
        }
        table = self.table.with_columns(columns)
        stale = [
            n for n, m in table.coding.matrices.items() if n not in values and values.keys() & set(m.sources)
        ]
        return dataclasses.replace(self, table=table.with_columns(table.coding.rebuilt(table.raw, stale)))

    def _tangents(self, name: Any) -> dict[int, Array]:
        own = {
            i: np.ones(self.sampling.supplied)
            for i, column in enumerate(self.model.used)
            if column.name == name
        }
        built = {i: _slopes(matrix, self.table.raw, name) for i, matrix in self._matrices(name).items()}
        return {i: self.sampling.gather(tangent) for i, tangent in (own | built).items()}


def contrast_labels(levels: list[Any]) -> tuple[str, ...]:
    return tuple(f"{_shown(level)} - {_shown(levels[0])}" for level in levels[1:])


def _shown(value: Any) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _slopes(matrix: Matrix, columns: Mapping[Any, Column], name: str) -> Array:
    """Formulaic computes in NumPy, so its terms are differenced, with Richardson's extrapolation."""
    if isinstance(matrix.spec, Products):
        return matrix.spec.slopes({own: columns[own].floats for own in matrix.sources}, name)
    values, x = matrix.rebuild(columns), columns[name].floats
    spread = np.nanstd(x) if np.nanmax(x) > np.nanmin(x) else np.nanmax(abs(x)) or 1.0
    step = 1e-4 * (np.minimum(x, spread) if np.nanmin(x) > 1e-5 * spread else spread)

    def difference(step: Array, inside: bool) -> tuple[Array, Array]:
        ends = [np.clip(end, np.nanmin(x), np.nanmax(x)) if inside else end for end in (x - step, x + step)]
        low, high = (matrix.rebuild({**columns, name: Column(name, end)}) for end in ends)
        return (high - low) / (ends[1] - ends[0])[:, None], abs(high - low) > 1e-6 * (abs(high) + abs(low))

    try:
        (wide, _), (narrow, moves) = difference(step, False), difference(step / 2, False)
    except ValueError:  # a spline or a root may end where the data do
        (wide, _), (narrow, moves) = difference(step / 100, True), difference(step / 200, True)
    typical = np.nanmax(abs(values), axis=0) / spread
    if (jumps := np.argwhere(moves & (abs(narrow - wide) > 0.2 * abs(narrow) + 1e-2 * typical))).size:
        raise ValueError(
            f"The term {matrix.terms[jumps[0, 1]]} has no slope in {name!r} in "
            f"{rows_phrase(np.unique(jumps[:, 0]))}. Compare averages at chosen values, with .average(fn, "
            "at=...)."
        )
    return (4 * narrow - wide) / 3
