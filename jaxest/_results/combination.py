"""Several estimates from the same rows as one."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxest._arrays import is_traced, namespace
from jaxest._inference.covariances import Covariance, InPlaceOfModel, Sandwich, trusts_the_model
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.wald import Ranges
from jaxest._inputs.layout import Layout
from jaxest._inputs.sampling import Clusters, Placement, Sampling
from jaxest._inputs.table import Table, check_order
from jaxest._inputs.trees import Structure
from jaxest._inputs.wording import listing
from jaxest._results.estimate import Estimate
from jaxest._results.state import State
from jaxest._sources.joint import Joint
from jaxest._sources.origin import Origin, Recipe
from jaxest._tracing.scope import float64


@float64
def combine(estimates: Mapping[str, Estimate], *, cov: Any = None) -> Estimate:
    """One `Estimate`, with the cross-covariances that come from the units' influences on each member.

    The members must come from the same data, though they may have dropped or weighted rows differently. Its
    `params` is a dict of theirs. `cov` is by default their sandwich, or HC0 if they have none.

    >>> import jaxest as jx
    >>> data = {"before": [1, 2, 3, 6], "after": [2, 4, 4, 8]}
    >>> fits = {name: jx.m_estimate(lambda m, row: (row[name] - m) ** 2, 0.0, data) for name in data}
    >>> print(f"{jx.combine(fits).delta(lambda p: p['after'] - p['before']).se:.3f}")
    0.250
    """
    if (
        not isinstance(estimates, Mapping)
        or not estimates
        or not all(isinstance(e, Estimate) for e in estimates.values())
    ):
        raise TypeError('jx.combine takes a dict of fits or estimates, such as {"a": first, "b": second}.')
    members = [estimate._require_origin(f"Combining {name!r}") for name, estimate in estimates.items()]
    states = [estimate._state.on_host() for estimate in estimates.values()]
    # Functions of one fit share its coordinates.
    keys = [id(estimate._state.origin.source) for estimate in estimates.values()]  # type: ignore[union-attr]
    origins = dict(zip(keys, members))
    owners = tuple(map(list(origins).index, keys))
    sampling, places = _shared_units(list(origins.values()), list(estimates))
    source = Joint(tuple(origins.values()), places, tuple(state.maps for state in states), owners)
    origin = Origin(source, sampling, members[0].inputs, Sandwich("HC0"))
    origin = _under_their_covariance(origin, members, len(origins)) if cov is None else origin.under(cov)

    xp = namespace([(state.linear, state.layout, state.ranges) for state in states])
    ranges = Ranges(
        *(xp.concatenate([getattr(state.ranges, end) for state in states]) for end in ("low", "high"))
    )
    null = xp.concatenate([xp.broadcast_to(state.null, state.layout.size) for state in states])
    state = State(
        _layout(list(estimates), states), _stacked(states, owners), ranges, null=null, title="Joint estimate"
    )
    streams = tuple(stream for own in origins.values() for stream in own.inputs.streams)
    inputs = dataclasses.replace(
        origin.inputs, recipe=_recipe(estimates, list(origins.values()), cov), streams=streams
    )
    return Estimate._of(state.under(dataclasses.replace(origin, inputs=inputs)))


def _recipe(estimates: Mapping[str, Estimate], origins: Sequence[Origin], cov: Any) -> Recipe | None:
    """One model draws the data if all come from it. Otherwise a scheme gets the members' values by name."""
    recipes = [origin.inputs.recipe for origin in origins if origin.inputs.recipe is not None]
    if len(recipes) < len(origins):
        return None

    def remake(_: Origin, tables: Sequence[Table]) -> State:
        if not all(
            len(r.tables) == len(tables) and all(map(_is_within, r.tables, recipes[0].tables))
            for r in recipes
        ):
            raise ValueError(
                "The estimates come from different columns, which one scheme cannot draw. Fit all to one "
                "frame."
            )
        members = {
            name: Estimate._of(own._state.remade(tables, "jx.combine")) for name, own in estimates.items()
        }
        return combine(members, cov=cov)._state

    models = [recipe.model or origin for recipe, origin in zip(recipes, origins)]
    if all(model.source is models[0].source for model in models):
        return recipes[0]._replace(remake=remake, model=models[0])
    options = tuple(given for recipe in recipes for given in recipe.options)
    return Recipe(
        recipes[0].tables, lambda: {name: own.params for name, own in estimates.items()}, remake, options
    )


def _is_within(table: Table, first: Table) -> bool:
    raw = [column for name, column in table.raw.items() if name not in table.coding.matrices]
    return all(
        (other := first.raw.get(c.name)) is not None
        and (
            c.traced
            or other.traced
            or not c.is_numeric
            or np.array_equal(c.floats, other.floats, equal_nan=True)
        )
        for c in raw
    )


def _shared_units(origins: Sequence[Origin], names: Sequence[str]) -> tuple[Sampling, tuple[Placement, ...]]:
    samplings, tables = [origin.sampling for origin in origins], [origin.inputs.table for origin in origins]
    first, n = samplings[0], samplings[0].supplied
    if any(sampling.supplied != n for sampling in samplings):
        raise ValueError(
            f"{listing(names)} come from data of {listing([f'{s.supplied:,}' for s in samplings])} rows. "
            "Give each the same data, and choose its rows with freq_weights= of 0 and 1."
        )
    known = [table for table in tables if table is not None]
    for table in known[1:]:
        _check_same_order(known[0], table)
    is_counted = any(sampling.repeats_rows for sampling in samplings)
    alike = len({s.weighting for s in samplings}) == 1 or not any(s.weighting == "prob" for s in samplings)
    if is_traced(samplings):
        alike = all(s.weighting is None and s.kept is None for s in samplings) or all(
            s.weights is first.weights for s in samplings
        )
    if alike and all(first.has_units_of(sampling) for sampling in samplings):
        return first, (Placement(),) * len(origins)
    if is_traced(samplings) or any(s.groups is not None or s.strata is not None for s in samplings):
        raise ValueError(
            "Estimates with groups, parts or traced weights must have the same units to be combined."
        )

    rows = [sampling.positions(np.arange(len(sampling.weights))) for sampling in samplings]
    counts = np.zeros(n)
    for own, sampling in zip(rows, samplings):
        counts[own] = np.maximum(counts[own], sampling.copies)
    if is_counted and any((s.copies * (s.copies - counts[own])).any() for own, s in zip(rows, samplings)):
        raise ValueError(
            "The estimates count the same row a different number of times. Give them the same freq_weights=."
        )
    kept = np.flatnonzero(counts)
    places = tuple(
        Placement(np.searchsorted(kept, own).clip(0, len(kept) - 1), np.nan_to_num(s.weights / counts[own]))
        for own, s in zip(rows, samplings)
    )
    shared = Sampling(counts[kept], (), kept if len(kept) < n else None, n, "freq" if is_counted else None)
    return shared, places


def _check_same_order(first: Table, other: Table) -> None:
    check_order(first.index, other.index, "one estimate's data")
    for name in first.raw.keys() & other.raw.keys():
        a, b = first.raw[name], other.raw[name]
        if a.shape != b.shape or a.traced or b.traced or not (a.is_numeric and b.is_numeric):
            continue
        same = functools.partial(np.array_equal, equal_nan=True)
        if not same(a.floats, b.floats) and same(np.sort(a.floats, 0), np.sort(b.floats, 0)):
            raise ValueError(
                f"The estimates' data hold {a.title} in another order. Sort them alike, and fit again."
            )


def _under_their_covariance(origin: Origin, members: Sequence[Origin], sources: int) -> Origin:
    plain: Covariance = Sandwich("HC0")
    chosen = [
        m
        for m in members
        if not trusts_the_model(m.covariance) and m.covariance not in (plain, InPlaceOfModel())
    ]
    if not chosen:
        plain = plain if all(m.covariance == plain for m in members) else InPlaceOfModel()
        is_one = sources == 1 and all(m.covariance == members[0].covariance for m in members)
        sampling = dataclasses.replace(origin.sampling, clusters=())
        return dataclasses.replace(
            origin, sampling=sampling, covariance=members[0].covariance if is_one else plain
        )
    first = chosen[0]
    if any(m.covariance != first.covariance or not _same_clusters(m, first) for m in chosen):
        raise ValueError(
            "The estimates have different covariances. Choose one for all with jx.combine(..., cov=)."
        )
    if origin.sampling.has_units_of(first.sampling):
        sampling = dataclasses.replace(origin.sampling, clusters=first.sampling.clusters)
    elif len(first.inputs.cluster) < len(first.sampling.clusters):
        raise ValueError(
            "The clusters were traced and the rows differ. Pass jx.combine(..., cov=) the labels."
        )
    else:
        sampling = origin.sampling.clustered_by(None, first.inputs.cluster)
    return Origin(origin.source, sampling, first.inputs, first.covariance)


def _same_clusters(one: Origin, other: Origin) -> bool:
    """As far as is known inside a transformation."""
    mine, theirs = ([grouping.codes for grouping in origin.sampling.clusters] for origin in (one, other))
    if len(mine) != len(theirs) or is_traced(mine, theirs):
        return len(mine) == len(theirs)
    if not one.sampling.has_units_of(other.sampling):
        mine, theirs = (
            [Clusters.of(c.labels, "").codes for c in origin.inputs.cluster] for origin in (one, other)
        )
    return len(mine) == len(theirs) and all(map(np.array_equal, mine, theirs))


def _layout(names: Sequence[str], states: Sequence[State]) -> Layout:
    def path(name: str, own: str) -> str:
        return name + own.removeprefix("value") if own.split("[")[0] in ("", "value") else f"{name}.{own}"

    layouts = [state.layout for state in states]
    leaves = (
        dataclasses.replace(leaf, path=path(str(name), leaf.path))
        for name, own in zip(names, layouts)
        for leaf in own.leaves
    )
    fixed = namespace(layouts).concatenate([layout.fixed_values for layout in layouts])
    return Layout(
        Structure(tuple(names), tuple(layout.structure for layout in layouts)), tuple(leaves), fixed
    )


def _stacked(states: Sequence[State], owners: Sequence[int]) -> Linearisation:
    linears = [state.linear for state in states]
    xp = namespace(linears)

    def by_owner(blocks: Sequence[Any]) -> Any:
        widths = [
            max(b.shape[1] for b, owner in zip(blocks, owners) if owner == i) for i in range(max(owners) + 1)
        ]
        before = [sum(widths[:owner]) for owner in owners]
        return xp.concatenate(
            [xp.pad(b, [(0, 0), (n, sum(widths) - n - b.shape[1])]) for b, n in zip(blocks, before)]
        )

    flat, barred = (
        xp.concatenate([getattr(linear, name) for linear in linears]) for name in ("flat", "barred")
    )
    factor, void = (by_owner([getattr(linear, name) for linear in linears]) for name in ("factor", "void"))
    return dataclasses.replace(linears[0], flat=flat, factor=factor, void=void, barred=barred)
