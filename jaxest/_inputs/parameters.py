"""Reads `init`: the layout of the parameters, their ranges, and the solver's coordinates for them."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, namespace
from jaxest._inputs.charts import Box, Chart, Ordered, PartlyFixedMatrix, PositiveDefinite, Simplex
from jaxest._inputs.declarations import Declared, declared, with_entries
from jaxest._inputs.layout import Layout, Leaf, split
from jaxest._inputs.limits import check_parameter_count
from jaxest._inputs.trees import flatten
from jaxest._inputs.wording import quoted, suggestion

_RULES = {
    "simplex": "entries above 0 that sum to 1 along the last axis",
    "ordered": "strictly increasing entries along the last axis, within any bounds",
    "positive_definite": "a symmetric, positive definite matrix",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Parameters:
    layout: Layout
    flat: Array
    low: Array
    """With `high`, each free entry's own range, which sets the scale of its interval."""
    high: Array
    charts: tuple[tuple[Chart, int], ...]
    """Each chart with the number of free entries that it covers, in flat order."""
    declarations: tuple[Declared, ...]

    @property
    def is_box(self) -> bool:
        """Whether the coordinates are the free entries themselves."""
        return all(isinstance(chart, Box) for chart, _ in self.charts)

    @property
    def traced(self) -> bool:
        return is_traced(self.flat, self.layout)

    @property
    def independent(self) -> Array:
        """Marks one free entry for each coordinate: all but the last of a simplex."""
        return np.concatenate([np.arange(size) < len(chart.box()[0]) for chart, size in self.charts])

    @property
    def pivots(self) -> Array:
        """Marks the coordinates at whose zero a matrix is singular."""
        return np.concatenate(
            [
                chart.pivots if isinstance(chart, PositiveDefinite) else np.zeros(len(chart.box()[0]), bool)
                for chart, _ in self.charts
            ]
        )

    @property
    def in_matrices(self) -> Array:
        """Marks all the coordinates of the charts that have pivots."""
        return np.concatenate(
            [np.full(len(chart.box()[0]), isinstance(chart, PositiveDefinite)) for chart, _ in self.charts]
        )

    def is_singular(self, x: Array, errors: Array) -> Array:
        """Marks the pivots that are zero beside the coordinates' rough standard errors."""
        return self.pivots & (abs(x) < 1e-4 * errors)

    def box(self) -> tuple[Array, Array]:
        lows, highs = zip(*(chart.box() for chart, _ in self.charts))
        return np.concatenate(lows), np.concatenate(highs)

    def coordinates(self, flat: Array) -> Array:
        pieces = split(flat, [size for _, size in self.charts])
        parts = [chart.coordinates(piece) for (chart, _), piece in zip(self.charts, pieces)]
        return namespace(parts).concatenate(parts, axis=-1)

    def contains(self, flat: Array) -> Array:
        """Whether values are strictly inside their constraints, over leading axes."""
        x, (lower, upper) = self.coordinates(flat), self.box()
        return ((x > lower) & (x < upper)).all(-1)

    def flat_of(self, values: PyTree, title: str) -> Array:
        """The free entries of other values for the same parameters, declared or not."""
        items = {path: declared(item) for path, item in flatten(values)[1]}
        given = {path: item.value for path, item in items.items()}
        parts = []
        for leaf in self.layout.leaves:
            if leaf.path in items and items[leaf.path].per is not None:
                given[leaf.path] = given[leaf.path] + np.zeros(leaf.shape)
            if leaf.path not in given or np.shape(given[leaf.path]) != leaf.shape:
                raise ValueError(
                    f"{title} must be shaped like init, but lacks `{leaf.path}` of shape {leaf.shape}."
                )
            listed = leaf.listed_entries(namespace(given).asarray(given[leaf.path], float))
            parts.append(leaf.free_among(listed))
        return namespace(parts).concatenate(parts)

    def holding(self, flat: Array, fix: Mapping[str, Any]) -> PyTree:
        """An init with the same declarations, that starts at `flat` and holds the labels in `fix`."""
        names = self.layout.names
        for name in fix.keys() - set(names):
            raise ValueError(f"fix= names {name!r}, which is not a free parameter. {suggestion(name, names)}")
        held = np.array([name in fix for name in names])
        values = namespace(flat, fix).stack([fix.get(name, value) for name, value in zip(names, flat)])
        leaves = []
        for given, (_, value), (_, mask) in zip(
            self.declarations, flatten(self.layout.tree(values))[1], flatten(self.layout.spread(held))[1]
        ):
            fixed = (mask != 0) | given.fixed
            if given.form == "simplex":  # the free entries share what the fixed ones leave
                taken, rest = ((value * part).sum(-1, keepdims=True) for part in (fixed, ~fixed))
                value = namespace(value).where(fixed, value, value * (1 - taken) / rest)
            elif given.form == "ordered" and np.any(mask) and not is_traced(value):
                value = np.vectorize(_in_order, signature="(n),(n)->(n)")(value, fixed)
            leaves.append(dataclasses.replace(given, value=value, fixed=fixed, per=None))
        return self.layout.structure.build(iter(leaves))

    def entries(self, x: Array) -> Array:
        return jnp.concatenate([chart.entries(piece) for chart, piece in self._by_chart(x)])

    def on_edge(self, at_bound: Array, flat: Array) -> Array:
        pieces = split(flat, [size for _, size in self.charts])
        return jnp.concatenate(
            [c.on_edge(at, piece) for (c, at), piece in zip(self._by_chart(at_bound), pieces)]
        )

    def _by_chart(self, x: Array) -> list[tuple[Chart, Array]]:
        charts = [chart for chart, _ in self.charts]
        return list(zip(charts, split(x, [len(chart.box()[0]) for chart in charts])))


def _in_order(values: Array, fixed: Array) -> Array:
    """If the fixed entries have broken the order, spaces the free ones evenly between and around them."""
    if (np.diff(values) > 0).all():
        return values
    order, held = np.arange(len(values)), np.flatnonzero(fixed)
    beyond = order - order.clip(held[0], held[-1])
    return np.interp(order, held, values[held]) + beyond * np.ptp(values) / len(values)


def _no_data(column: str) -> list[Any]:
    raise ValueError(f"jx.per({column!r}) needs data to give it entries. Use jx.named here.")


def read_parameters(
    init: PyTree, *, as_start: bool, entries_of: Callable[[str], list[Any]] = _no_data
) -> Parameters:
    """A start must be strictly inside its constraints. Other values may be on an edge."""
    structure, items = flatten(init)
    given = [declared(item) for _, item in items]
    given = [item if item.per is None else with_entries(item, entries_of(item.per)) for item in given]
    parts = [_Part(path, item, as_start) for (path, _), item in zip(items, given)]
    if not any(part.leaf.free for part in parts):
        raise ValueError("There are no free parameters. Give init a value that is not inside jx.fixed.")
    xp = namespace([part.listed for part in parts])
    layout = Layout(
        structure,
        tuple(part.leaf for part in parts),
        xp.concatenate([part.listed[~part.free] for part in parts]),
    )
    return Parameters(
        layout,
        xp.concatenate([part.listed[part.free] for part in parts]),
        np.concatenate([part.low[part.free] for part in parts]),
        np.concatenate([part.high[part.free] for part in parts]),
        tuple(chart for part in parts for chart in part.charts),
        tuple(given),
    )


class _Part:
    """One leaf of `init`, checked, as a vector of listed entries."""

    def __init__(self, path: str, given: Declared, as_start: bool) -> None:
        self.title = f"`{Leaf(path, ()).labels()[0]}`"
        self.form = given.form
        value = self._numbers(given.value)
        self.shape = value.shape
        low, high, fixed = (self._broadcast(getattr(given, name), name) for name in ("low", "high", "fixed"))
        if self.form:
            self._check_form(value, low, high)
        if self.form == "simplex":
            low, high = np.zeros(self.shape), np.ones(self.shape)
        if self.form == "positive_definite":
            fixed = fixed | fixed.mT
            low = np.broadcast_to(np.where(np.eye(self.shape[-1]), 0.0, -np.inf), self.shape)
        leaf = Leaf(path, self.shape, self._axis_labels(given.labels), self.form == "positive_definite")
        self.listed, self.low, self.high, self.free = map(leaf.listed_entries, (value, low, high, ~fixed))
        if as_start:  # before the checks of a matrix, which take its cube
            check_parameter_count(int(self.free.sum()), f"{self.title} has")
        self.leaf = leaf if self.free.all() else dataclasses.replace(leaf, fixed=tuple((~self.free).tolist()))
        self.charts = [(chart, size) for chart, size in self._charts() if size]
        if not is_traced(value):
            self._check_values(as_start)

    def _numbers(self, value: Any) -> Array:
        xp = namespace(value)
        try:
            array = xp.asarray(value)
        except (TypeError, ValueError):
            array = None
        if array is None or array.dtype.kind not in "biuf":
            raise TypeError(
                f"The value of {self.title} must be a number or an array of numbers, not {value!r}. "
                "A declaration such as jx.positive wraps one whole number or array."
            )
        return array.astype(np.float64)

    def _broadcast(self, values: Array, name: str) -> Array:
        try:
            return np.broadcast_to(values, self.shape)
        except ValueError:
            option = "where" if name == "fixed" else name
            raise ValueError(
                f"{self.title} has shape {self.shape}, but its {option}= has shape {np.shape(values)}. "
                "Give one value, or one for each entry."
            ) from None

    def _axis_labels(self, labels: list | None) -> tuple[tuple[str, ...] | None, ...] | None:
        if labels is None:
            return None
        if len(self.shape) > 1 and len(labels) == len(self.shape) and any(np.ndim(axis) for axis in labels):
            axes = labels
        else:
            axes = [labels if len(labels) == size else None for size in self.shape]
        named = [(list(axis), size) for axis, size in zip(axes, self.shape) if axis is not None]
        if not named or any(len(axis) != size or len(set(axis)) != size for axis, size in named):
            raise ValueError(
                f"{self.title} has shape {self.shape}, which its {len(labels)} labels do not fit. "
                "Give jx.named one distinct label for each entry along an axis."
            )
        return tuple(None if axis is None else tuple(map(str, axis)) for axis in axes)

    def _check_form(self, value: Array, low: Array, high: Array) -> None:
        is_matrix = self.form == "positive_definite"
        if len(self.shape) < 1 + is_matrix or (is_matrix and self.shape[-1] != self.shape[-2]):
            wanted = "a square matrix" if is_matrix else "a vector"
            raise ValueError(f"jx.{self.form} needs {wanted}, but {self.title} has shape {self.shape}.")
        if self.form == "ordered":
            fits = (low == low[..., :1]).all() and (high == high[..., :1]).all()
        else:
            fits = not is_matrix and (low <= 0).all() and (high >= 1).all()
            fits = fits or not (np.isfinite(low) | np.isfinite(high)).any()
        if not fits:
            raise ValueError(
                f"The bounds on {self.title} cannot be combined with jx.{self.form}. Remove them."
            )
        if is_traced(value) or self.form == "ordered":
            return
        if not (np.allclose(value, value.mT) if is_matrix else np.allclose(value.sum(-1), 1, atol=1e-6)):
            raise self._broken_rule(value)

    def _charts(self) -> list[tuple[Chart, int]]:
        if self.form is None:
            return [(Box(self.low[self.free], self.high[self.free]), self.leaf.free)]
        size = self.shape[-1]
        width = size * (size + 1) // 2 if self.leaf.symmetric else size
        charts: list[tuple[Chart, int]] = []
        for start in range(0, len(self.listed), width):
            values, free = self.listed[start : start + width], self.free[start : start + width]
            if self.form == "ordered":
                charts += _ordered_runs(values, free, self.low[start], self.high[start])
            elif self.form == "simplex":
                charts.append((Simplex(free.sum(), 1 - values[~free].sum()), free.sum()))
            else:
                chart = PositiveDefinite(size) if free.all() else PartlyFixedMatrix(size, values, free)
                charts.append((chart, free.sum()))
        return charts

    def _check_values(self, as_start: bool) -> None:
        inside = (
            (self.listed >= self.low) & (self.listed <= self.high) & (np.isfinite(self.listed) | ~self.free)
        )
        if as_start:
            inside &= ~self.free | ((self.listed > self.low) & (self.listed < self.high))
        if not inside.all():
            i = np.flatnonzero(~inside)[0]
            label = dataclasses.replace(self.leaf, fixed=None).labels()[i]
            raise ValueError(
                f"{quoted([label])} starts at {self.listed[i]:g}, which is not inside its bounds "
                f"({self.low[i]:g}, {self.high[i]:g}). Start it strictly between them."
            )
        if not (self.form and as_start and self.charts):
            return
        for (chart, _), piece in zip(self.charts, split(self.listed[self.free], [n for _, n in self.charts])):
            x, (low, high) = chart.coordinates(piece), chart.box()
            if not ((x > low) & (x < high)).all():
                raise self._broken_rule(self.leaf.fill(self.listed[self.free], self.listed[~self.free]))

    def _broken_rule(self, value: Array) -> ValueError:
        return ValueError(
            f"{self.title} is declared jx.{self.form}, so it must start with {_RULES[str(self.form)]}. "
            f"It starts at {np.round(value, 6).tolist()}."
        )


def _ordered_runs(values: Array, free: Array, low: float, high: float) -> list[tuple[Chart, int]]:
    """One chart for each run of free entries, between the fixed entries or bounds around it."""
    ends = [low if np.isfinite(low) else None, *values, high if np.isfinite(high) else None]
    runs = [list(run) for is_free, run in itertools.groupby(range(len(free)), free.__getitem__) if is_free]
    return [(Ordered(len(run), ends[run[0]], ends[run[-1] + 2]), len(run)) for run in runs]
