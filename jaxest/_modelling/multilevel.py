"""From rows and their grouping factors to the marginal problem, whose units are the outermost groups."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import numpy as np

from jaxest._arrays import Array, is_traced, namespace, transformed
from jaxest._inputs.groups import Groups
from jaxest._inputs.sampling import Clusters, Sampling, normalised
from jaxest._inputs.wording import listing, rows_phrase
from jaxest._modelling.effects import Effect, factor_labels, factor_title
from jaxest._modelling.setup import Setup, bounded
from jaxest._solving.hierarchy import Hierarchy
from jaxest._solving.marginal import Marginal, Random
from jaxest._solving.problem import Problem
from jaxest._tracing.odes import without_adjoints
from jaxest._tracing.replicate import enclosing, weights_resample

_MOST_SCALARS = 12
_MOST_DENSE = 2000
_MOST_BORDER = 2**24
_MOST_GRID = 2**24
_CROSSED = (
    'crossed effects do not leave. Use the observed covariance, profiles, scheme="parametric", or '
    'rows="fixed" in an average.'
)
_CHUNK_COST = 4
"""Of summing a chunk into its group, in rows."""


def marginalised(nodes: int, setup: Setup) -> tuple[Problem, Sampling]:
    (piece,) = setup.pieces
    positions = {column.factor: i for i, column in enumerate(piece.model.used) if isinstance(column, Effect)}
    declared = [Random(name, shape, positions[name]) for name, shape in piece.part.random]
    groupings = dict(zip(declared, _groupings(setup)))
    chain = _chain(groupings)
    factors = (*chain, *(own for own in groupings if own not in chain))
    hierarchy, innermost = _hierarchy(factors, len(chain), groupings), groupings[chain[-1]]
    _check_size(factors, len(chain), hierarchy, nodes)

    sampling = _units(piece.sampling, None if hierarchy.dense_size else groupings[chain[0]])
    # Under a transformation the errors may be differentiated too.
    order = 3 if transformed() and not enclosing() else 2
    marginal = Marginal(
        without_adjoints(piece.problem.model),
        hierarchy,
        tuple(groupings[own] for own in factors),
        sampling.rowwise.weights,
        *_chunked(innermost),
        factors,
        nodes,
        order,
    )
    breadth = marginal.members.size + hierarchy.dense_size * (hierarchy.innermost + hierarchy.dense_size)
    problem = dataclasses.replace(
        setup.plain,
        model=marginal,  # type: ignore[arg-type]
        weights=sampling.weights,
        total_weight=sampling.weights.sum(),
        per_row=False,
        breadth=breadth + nodes ** len(hierarchy.parents) * hierarchy.innermost,
    )
    return bounded(problem, setup.parameters), sampling


def _groupings(setup: Setup) -> list[Clusters]:
    """A row with no label, which cannot count, joins the groups of the first that has all of them."""
    sampling = setup.sampling
    columns = [factor_labels(setup.table, name) for name, _ in setup.pieces[0].part.random]
    found = sampling.clustered_by(None, columns, "group=").clusters
    if is_traced(found):
        if len(found) > 1:
            raise TypeError(
                "Several factors need concrete labels, which show how they nest. Close over them."
            )
        return list(found)
    is_known = (
        ~np.any([sampling.select(column.gaps.missing) for column in columns], 0)
        if sampling.weighting
        else np.True_
    )
    return [
        dataclasses.replace(own, codes=np.where(is_known, own.codes, own.codes[is_known.argmax()]))
        for own in found
    ]


def _parents(inner: Clusters, outer: Clusters) -> Clusters | None:
    """The outer group of each inner one, if each has just one."""
    codes = np.zeros(inner.size, int)
    codes[inner.codes] = outer.codes
    return Clusters(codes, outer.size, outer.name) if (codes[inner.codes] == outer.codes).all() else None


def _chain(groupings: dict[Random, Clusters]) -> list[Random]:
    """The factor with the most effects, with those that nest with it, from the outermost."""
    chain: list[Random] = []
    for factor in sorted(groupings, key=lambda own: -own.size * groupings[own].size):
        longer = sorted([*chain, factor], key=lambda own: groupings[own].size)
        if all(_parents(groupings[inner], groupings[outer]) for outer, inner in itertools.pairwise(longer)):
            chain = longer
    return chain


def _hierarchy(factors: Sequence[Random], nested: int, groupings: dict[Random, Clusters]) -> Hierarchy:
    parents: list[Clusters | None] = []
    for i, own in enumerate(factors[:nested]):
        parents.append(_parents(groupings[own], groupings[factors[i - 1]]) if i else None)
        parents += [None] * (own.size - 1)
    places, size = [], 0
    for own in factors[nested:]:
        places += [size + groupings[own].codes * own.size + j for j in range(own.size)]
        size += own.size * groupings[own].size
    return Hierarchy(
        tuple(parents), np.stack(places) if places else None, groupings[factors[nested - 1]].size, size
    )


def _check_size(factors: Sequence[Random], nested: int, hierarchy: Hierarchy, nodes: int) -> None:
    links, dense = len(hierarchy.parents), hierarchy.dense_size
    chain, crossing = (
        listing([factor_title(own.name) for own in part]) for part in (factors[:nested], factors[nested:])
    )
    if (count := sum(own.size for own in factors)) > _MOST_SCALARS:
        raise ValueError(
            f"A row has {count} random effects, and the limit is {_MOST_SCALARS}. For an effect of each "
            "level of a column within a group, name the two columns in a tuple."
        )
    if dense and nodes > 1:
        raise ValueError(
            f"The groups of {crossing} cross those of {chain}, which allows only nodes=1. Drop nodes=."
        )
    if dense > _MOST_DENSE or dense * links * hierarchy.innermost > _MOST_BORDER:
        raise ValueError(
            f"The {dense:,} effects of {crossing} cross the {links * hierarchy.innermost:,} of {chain}. The "
            f"limits are {_MOST_DENSE:,} for the first number, and 2^24 for their product. Drop a factor, "
            "or, if its labels start again in each outer group, name the two columns in a tuple."
        )
    if nodes > 1 and nodes**links * hierarchy.innermost > _MOST_GRID:
        raise ValueError(
            f"nodes={nodes} for {links} effects in {hierarchy.innermost:,} groups is over the limit of 2^24 "
            f"points. Use at most {max(int((_MOST_GRID / hierarchy.innermost) ** (1 / links)), 1)}."
        )


def _chunked(grouping: Clusters) -> tuple[Array, Array, Clusters | None]:
    """The rows in each slot, which slots are real, and the chunks' groups. Little of it is padding."""
    n = len(grouping.codes)
    if is_traced(grouping):
        return np.arange(n)[None], np.ones((1, n), bool), grouping
    groups = Groups.of(grouping.codes, 0, grouping.size)
    sizes = groups.sizes
    widths = {int(sizes.max()), *(min(int(1.25**i), int(sizes.max())) for i in range(28))}
    width = min(sorted(widths), key=lambda width: (-(-sizes // width)).sum() * (width + _CHUNK_COST))
    counts = -(-sizes // width)
    owners = np.arange(len(sizes)).repeat(counts)
    places = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * width + np.arange(width)[:, None]
    members = groups.rows[groups.starts[owners] + np.minimum(places, sizes[owners] - 1)]
    return members, places < sizes[owners], None if (counts == 1).all() else Clusters(owners, len(sizes), "")


def _units(rows: Sampling, outermost: Clusters | None) -> Sampling:
    """Frequency weights repeat a row within its groups. Other weights multiply a unit's marginal term."""
    n, weights = len(rows.weights), rows.weights
    grouping = outermost or Clusters(np.zeros(n, int), 1, "")
    is_counted = 1.0 * (weights != 0)
    sizes = grouping.sums(is_counted[:, None])[:, 0]
    unit_weights, inner = 1.0 * (sizes != 0), rows
    weighting = rows.weighting or ("freq" if is_traced(grouping) else None)
    if rows.weighting == "prob" or (rows.weighting and weights_resample()):
        if outermost is None:
            raise ValueError(
                "These weights are for independent units, which crossed effects do not leave. Drop them."
            )
        shared = _shared_compiled if is_traced(weights) else _shared
        unit_weights, differs = shared(grouping, weights, sizes)
        if not is_traced(differs) and differs.any():
            raise ValueError(
                f"The weights differ within a group of {grouping.name}, in "
                f"{rows_phrase(rows.positions(np.flatnonzero(differs)))}. That group is the unit, so give "
                "its rows one weight; in jx.bootstrap, pass it as cluster=."
            )
        unit_weights = normalised(unit_weights, weighting)
        inner = dataclasses.replace(rows, weights=is_counted, weighting="freq")

    own, codes = rows.positions(np.arange(n)), grouping.codes
    if rows.groups is not None:
        if is_traced(rows.groups):
            raise TypeError("With random effects, group= needs concrete labels. Close over them.")
        own, codes = rows.groups.rows, codes.repeat(rows.groups.sizes)
    groups = Groups.of(codes, 0, grouping.size)
    groups = dataclasses.replace(groups, rows=namespace(groups, own).asarray(own)[groups.rows])
    kept = groups.rows[groups.starts.clip(max=len(own) - 1)]
    return Sampling(
        unit_weights,
        (),
        kept,
        rows.supplied,
        weighting,
        groups,
        None,
        inner,
        grouping.codes,
        _CROSSED if outermost is None else None,
    )


def _shared(grouping: Clusters, weights: Array, sizes: Array) -> tuple[Array, Array]:
    """The groups' weights, which are NaN if any row's differs from its group's, and which rows those are."""
    xp = namespace(grouping, weights)
    means = grouping.sums(weights[:, None])[:, 0] / xp.maximum(sizes, 1)
    differs = (weights != 0) & (abs(means[grouping.codes] - weights) > 1e-12 * weights)
    return means * xp.where(differs.any(), np.nan, 1.0), differs


_shared_compiled = jax.jit(_shared)  # sealed, so that its comparison does not count as a statistic's own
