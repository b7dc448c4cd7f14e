"""Means over the fit's rows: of a function, or of its slopes and contrasts in a column."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxest._arrays import Array, eigen_root, is_traced, namespace, norm, to_host, transformed
from jaxest._inference.covariances import InPlaceOfModel, trusts_the_model
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.smoothness import contradicted
from jaxest._inputs.columns import Column
from jaxest._inputs.layout import Layout, Leaf, split
from jaxest._inputs.sampling import Clusters, Sampling
from jaxest._inputs.table import Table, option_column
from jaxest._inputs.trees import Structure
from jaxest._inputs.wording import check_choice, quoted, rows_phrase
from jaxest._modelling.functions import along_columns
from jaxest._modelling.rows import Means, RowValues, check_padding, read_row_function
from jaxest._modelling.scenarios import MarginalEffect, Scenario, contrast_labels
from jaxest._results.prediction import gaps
from jaxest._results.state import State
from jaxest._solving.verdict import CONVERGED
from jaxest._sources.averaged import Averaged
from jaxest._sources.origin import Origin, Recipe

Labels = tuple[str, ...] | None

_MOST_NUMBERS = 2**28


def average(
    state: State, origin: Origin, fn: Callable, columns: Any, by: Any, at: Any, rows: str, scale: str | None
) -> State:
    """With `columns`, of the marginal effects of one column or of a list of them."""
    check_choice("rows", rows, ["sampled", "fixed"])
    sampling, table = origin.sampling.rowwise, origin.inputs.columns("an average")
    if columns is not None and sampling.groups is not None:
        raise ValueError(
            "A marginal effect would move the column in all of a group's rows at once. Take the derivative "
            "that you mean inside the function, and pass it to .average()."
        )
    model, value = read_row_function(fn, state.layout, table, sampling.width)
    observed = Scenario(model, table, sampling)
    at_labels, grid = observed.grid(at)
    gaps(model.on(grid[0].columns), sampling, origin.inputs, may_drop=False)
    check_padding(model.on(grid[0].columns), sampling, state.linear.flat)

    if columns is None:
        effects = {None: [MarginalEffect(None, [scenario.values()]) for scenario in grid]}
    else:
        names = columns if isinstance(columns, list | tuple) else [columns]
        levels = {name: observed.levels(name) for name in names}
        effects = {name: [scenario.effect(name, own) for scenario in grid] for name, own in levels.items()}
    scenarios = tuple(values for own in effects.values() for effect in own for values in effect.values)
    if not scenarios:
        raise ValueError("The list of columns is empty. Name at least one.")
    by_labels, cells = _cells(table, by, sampling, scenarios[0])
    layout, order = _arranged(effects, value, at_labels, by_labels, cells.size)
    if isinstance(columns, list | tuple):
        layout = dataclasses.replace(
            layout, structure=Structure(tuple(effects), (value.structure,) * len(effects))
        )

    units = origin.sampling
    means = Means(scenarios, cells, units.weights, order, units.owners, units.inner and sampling.weights)
    title = "Average"
    if columns is not None:  # a lone contrast has no label to show its direction
        pairs = [
            f"{name}: {contrast_labels(own)[0]}" for name, own in levels.items() if own and len(own) == 2
        ]
        title += " marginal effects" + f" ({'; '.join(pairs)})" * bool(pairs)
    fixed = state.mapped(means, layout, scale, f"{title}, with the rows taken as fixed").checked()
    if not is_traced(fixed.linear) and state.code == CONVERGED:
        if columns is not None and (idle := (fixed.linear.flat == 0) & ~fixed.linear.factor.any(1)).all():
            raise ValueError(
                f"The function has no slope in {quoted(layout.names, idle)}. If it steps "
                "there, compare averages at chosen values, with .average(fn, at=...)."
            )
        if model.outputs[0].program.may_have_kinks:
            barred = fixed.linear.barred | _is_rough(means, to_host(state.linear), fixed.linear)
            fixed = dataclasses.replace(fixed, linear=dataclasses.replace(fixed.linear, barred=barred))
    if rows == "fixed":
        return fixed

    def remake(_: Origin, tables: Sequence[Table]) -> State:
        new = state.remade(tables, "An average")
        return average(new, new.origin, fn, columns, by, at, rows, scale)  # type: ignore[arg-type]

    recipe = origin.inputs.recipe and origin.inputs.recipe._replace(remake=remake, model=origin)
    return _sampled(fixed, origin, recipe, state.linear.flat, f"{title}, over sampled rows")


def _is_rough(means: Means, fit: Linearisation, linear: Linearisation) -> Array:
    """Which means jump as the parameters move by a standard error, as a share above a threshold does."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(fit.meat.matrix), 6))
    draws = eigen_root(fit.meat.matrix) @ signs

    def along(direction: Array, t: float) -> tuple[Array, Array]:
        found, slopes = along_columns(means, fit.flat + t * direction, direction[:, None])
        return found, slopes[:, 0]

    paths = [functools.partial(along, direction) for direction in (fit.factor @ draws).T]
    return contradicted(paths, (linear.factor @ draws).T, linear.se)


def _sampled(fixed: State, origin: Origin, recipe: Recipe | None, flat: Array, title: str) -> State:
    """Adds the rows' own variation. It may be correlated with the scores, so it needs a sandwich."""
    (means,), linear = fixed.maps, fixed.linear
    assert isinstance(means, Means)
    if len(means.by.codes) * len(means.order) > _MOST_NUMBERS:
        raise ValueError(
            f"{len(means.order):,} averages over {len(means.by.codes):,} rows are over the limit of 2^28 "
            'influences. Ask for fewer at once, or pass rows="fixed".'
        )
    source = Averaged.of(origin, means, flat)
    if not is_traced(source.scale, linear) and (source.scale <= 1e-7 * norm(linear.factor, axis=1)).all():
        return dataclasses.replace(fixed, title=title)
    xp, covariance = namespace(source.scale, linear), origin.covariance
    factor = xp.concatenate([linear.factor, xp.diag(source.scale)], axis=1)
    joint = Origin(
        source,
        origin.sampling,
        dataclasses.replace(origin.inputs, recipe=recipe, is_inside=origin.inputs.is_inside or transformed()),
        InPlaceOfModel() if trusts_the_model(covariance) else covariance,
    )
    widened = dataclasses.replace(linear, factor=factor)
    return dataclasses.replace(fixed, linear=widened, maps=(), title=title).under(joint)


def _cells(table: Table, by: Any, sampling: Sampling, values: RowValues) -> tuple[Labels, Clusters]:
    """The combinations of levels that occur, in sorted order."""
    units = np.arange(values.units) if values.places is None else values.places[0]
    if by is None or (isinstance(by, list | tuple) and not by):
        return None, Clusters(np.zeros(len(units), int), 1, "")
    is_several = isinstance(by, list | tuple) and all(
        isinstance(name, str) and name in table.raw for name in by
    )
    rows: Array = sampling.positions(units) if values.places is None else sampling.rows
    counted: Array = np.ones(len(rows), bool) if is_traced(sampling.weights) else sampling.weights[units] > 0
    codes, levels, prefixes = [], [], []
    for given in by if is_several else [by]:
        column = option_column(table, given, "by=", sampling.supplied)
        prefixes.append(f"{given}=" if isinstance(given, str) else "")
        levels.append(column.levels(rows[counted]))
        codes.append(Column("", column.as_series().iloc[rows[counted]]).codes(levels[-1]))
        if np.isnan(codes[-1]).any():
            absent = rows_phrase(rows[counted][np.isnan(codes[-1])])
            raise ValueError(
                f"by= is missing in {column.title}, {absent}. Give those rows a level of their own."
            )
        if sampling.groups is not None and values.places is None:
            sampling.groups.require_constant(
                Clusters.of(column.labels, "").codes, f"The levels of {column.title}"
            )
    shape = [len(own) for own in levels]
    found, inverse = np.unique(np.ravel_multi_index(np.array(codes, int), shape), return_inverse=True)
    indices = zip(*np.unravel_index(found, shape))
    cell_of: Array = np.zeros(len(rows), int)
    cell_of[counted] = inverse
    labels = tuple(
        ",".join(f"{prefix}{own[i]}" for prefix, own, i in zip(prefixes, levels, cell)) for cell in indices
    )
    return labels, Clusters(cell_of, len(found), "")


def _arranged(
    effects: dict[Any, list[MarginalEffect]], value: Layout, at: Labels, by: Labels, cells: int
) -> tuple[Layout, Array]:
    """A leaf for each column and value, whose axes are the contrasts, `at`, `by` and the value's own."""
    counts = [sum(len(effect.values) for effect in own) for own in effects.values()]
    places = np.arange(cells * sum(counts) * value.size).reshape(cells, sum(counts), value.size)
    leaves, order = [], []
    for (name, own), cut in zip(effects.items(), np.split(places, np.cumsum(counts)[:-1], axis=1)):
        block = cut.reshape(cells, len(own), -1, value.size).transpose(2, 1, 0, 3)
        axes = [labels for labels in (own[0].labels, at, by) if labels is not None]
        for leaf, part in zip(value.leaves, split(block, [leaf.free for leaf in value.leaves])):
            path = leaf.path if name is None else str(name) if leaf.path == "value" else f"{name}.{leaf.path}"
            leaves.append(Leaf(path, (*map(len, axes), *leaf.shape), (*axes, *[None] * len(leaf.shape))))
            order.append(part.ravel())
    return Layout(value.structure, tuple(leaves)), np.concatenate(order)
