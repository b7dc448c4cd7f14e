"""Functions of the parameters and a row, as maps from the flat parameters to values over the rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, to_host
from jaxest._inputs.columns import Column
from jaxest._inputs.groups import PaddedWithFirst, with_mask
from jaxest._inputs.layout import Layout, split
from jaxest._inputs.sampling import Clusters, Sampling
from jaxest._inputs.table import Table
from jaxest._modelling.functions import read_output
from jaxest._modelling.model import Model, read_model
from jaxest._modelling.terms import mean_if_distribution
from jaxest._solving.problem import Columns
from jaxest._tracing.capture import Captured


def read_row_function(fn: Callable, layout: Layout, table: Table, width: int | None) -> tuple[Model, Layout]:
    """`fn` of a row, or of a group of that width, and the layout of one value.

    If all that it returns has the group's rows on its first axis, a value is one row's.
    """
    if not callable(fn):
        raise TypeError(f"Expected a function of (params, row), not {fn!r}.")

    def outputs(params: PyTree, row: PyTree, _: Callable[[Column], Array]) -> tuple[list[Array], Any]:
        result = fn(params, row)
        found, arrays = read_output(mean_if_distribution(result), smooth=False)
        lead = (width,) if width and all(array.shape[:1] == (width,) for array in arrays) else ()
        leaves = tuple(dataclasses.replace(leaf, shape=leaf.shape[len(lead) :]) for leaf in found.leaves)
        joined = jnp.concatenate([array.reshape(*lead, -1) for array in arrays], -1)
        return [joined], dataclasses.replace(found, leaves=leaves)

    table = with_mask(table, table.count_rows([])) if width else table
    model = read_model(outputs, layout, table, (width,) if width else ())
    return model, model.notes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowValues:
    """A function's value in each item, its slope along `tangents`, or its excess over that at `baseline`.

    An item is a unit, or one of the `places` in a group.
    """

    fn: Captured
    columns: Columns
    places: tuple[Array, Array] | None
    units: int = dataclasses.field(metadata={"static": True})
    tangents: dict[int, Array] | None = None
    baseline: Columns | None = None
    unless: tuple[Array, "RowValues"] | None = None
    """A condition under which other values replace these."""

    @classmethod
    def of(cls, model: Model, sampling: Sampling) -> "RowValues":
        (fn,), groups = model.outputs, sampling.groups
        if groups is not None and is_traced(groups):
            raise TypeError("Predictions and averages need concrete group= labels. Close over them.")
        places = groups.by_row() if groups is not None and len(fn.shape) == 2 else None
        return cls(fn, model.arrays(sampling), places, len(sampling.weights))

    def __call__(self, flat: Array) -> Array:
        def at(columns: Columns) -> Array:
            return jax.vmap(lambda row: self.fn(flat, *row), axis_size=self.units)(columns)

        def moved(changed: dict[int, Array]) -> Array:
            return at(tuple(changed.get(i, column) for i, column in enumerate(self.columns)))

        if self.tangents is not None:
            values = jax.jvp(moved, ({i: self.columns[i] for i in self.tangents},), (self.tangents,))[1]
        else:
            values = at(self.columns) if self.baseline is None else at(self.columns) - at(self.baseline)
        values = values if self.places is None else values[self.places]
        return values if self.unless is None else jnp.where(self.unless[0], self.unless[1](flat), values)


def check_padding(model: Model, sampling: Sampling, flat: Array) -> None:
    """Raises if a function of groups gives other values when they are padded with another row."""
    groups = sampling.groups
    if (
        groups is None
        or is_traced(sampling, flat, model.outputs)
        or groups.mask.all()
        or any(c.traced for c in model.used)
    ):
        return
    repadded = PaddedWithFirst(groups.rows, groups.sizes, groups.width)
    one, other = (
        to_host(_values(RowValues.of(model, dataclasses.replace(sampling, groups=own)), flat))
        for own in (groups, repadded)
    )
    if not np.allclose(one, other, rtol=1e-9, atol=1e-12 * np.nanmax(abs(one)), equal_nan=True):
        raise ValueError(
            'The groups are padded to one size, and the function counts the padding. Apply row["mask"].'
        )


_values = jax.jit(RowValues.__call__)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Predictions:
    values: RowValues
    complete: Array
    """Whether each item has its columns."""
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """Of the leaves of one value."""

    def __call__(self, flat: Array) -> Array:
        values = self.values(flat) * jnp.where(self.complete, 1.0, jnp.nan)[:, None]
        return jnp.concatenate([leaf.ravel() for leaf in split(values, self.sizes)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Means:
    """Weighted means within the cells of `by`. `order` permutes them from (cell, scenario, entry)."""

    scenarios: tuple[RowValues, ...]
    by: Clusters
    weights: Array
    order: Array
    owners: Array | None = None
    """If the function's rows or groups lie within the units: the unit of each, and how often it counts."""
    copies: Array = None

    def __call__(self, flat: Array) -> Array:
        return self._means(self._values(flat)).ravel()[self.order]

    def deviations(self, flat: Array) -> Array:
        """The derivatives of the means in each unit's weight."""
        values = self._values(flat)
        return self._by_unit(values - self._means(values)[self.by.codes])

    def shares(self) -> Array:
        """Each unit's part in each mean, for a weight of one."""
        return self._by_unit(jnp.ones((len(self.by.codes), len(self.order) // self.by.size)))

    @property
    def _item_weights(self) -> Array:
        places, weights = self.scenarios[0].places, jnp.asarray(self.weights)
        weights = weights if self.owners is None else weights[self.owners] * self.copies
        return (weights if places is None else weights[places[0]])[:, None]

    def _values(self, flat: Array) -> Array:
        values = jnp.concatenate([scenario(flat) for scenario in self.scenarios], axis=1)
        return jnp.where(self._item_weights > 0, values, 0.0)

    def _means(self, values: Array) -> Array:
        if self.by.size == 1:
            return (values * self._item_weights).sum(0, keepdims=True) / self._item_weights.sum()
        return self.by.sums(values * self._item_weights) / self.by.sums(self._item_weights)

    def _by_unit(self, values: Array) -> Array:
        cells = (self.by.codes[:, None] == jnp.arange(self.by.size)) / self.by.sums(self._item_weights).T
        spread = (jnp.where(self._item_weights > 0, cells, 0.0)[:, :, None] * values[:, None]).reshape(
            len(values), -1
        )
        first = self.scenarios[0]
        spread = spread[:, self.order]
        spread = spread if first.places is None else jax.ops.segment_sum(spread, first.places[0], first.units)
        if self.owners is None:
            return spread
        return jax.ops.segment_sum((spread.T * self.copies).T, self.owners, len(self.weights))
