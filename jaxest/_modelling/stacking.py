"""Several parts as one problem, whose rows are theirs in turn."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from jaxest._arrays import Array, namespace
from jaxest._inputs.coding import Coding
from jaxest._inputs.columns import Column, Derived
from jaxest._inputs.formulas import Matrix
from jaxest._inputs.groups import Groups
from jaxest._inputs.layout import split
from jaxest._inputs.sampling import Clusters, Sampling, normalised
from jaxest._inputs.table import Table
from jaxest._modelling.parts import Piece
from jaxest._solving.problem import Problem
from jaxest._tracing.capture import capture
from jaxest._tracing.fresh import trace


def stacked_sampling(pieces: Sequence[Piece], has_prob_weights: bool) -> Sampling:
    """Each part is a stratum. Sampling weights arrive unscaled, since their ratios across parts count."""
    samplings = [piece.sampling for piece in pieces]
    xp, sizes = namespace(samplings), [len(sampling.weights) for sampling in samplings]
    firsts = np.cumsum([0, *(sampling.supplied for sampling in samplings)])
    kept = xp.concatenate(
        [first + s.positions(np.arange(n)) for first, s, n in zip(firsts, samplings, sizes)]
    )
    weighting = "prob" if has_prob_weights else next((s.weighting for s in samplings if s.weighting), None)
    weights = normalised(xp.concatenate([sampling.weights for sampling in samplings]), weighting)
    strata = Clusters(np.repeat(np.arange(len(sizes)), sizes), len(sizes), "part")
    groups = None
    if width := max(sampling.width or 0 for sampling in samplings):
        own = [
            s.groups or Groups(s.positions(np.arange(n)), np.ones(n, int), 1)
            for s, n in zip(samplings, sizes)
        ]
        rows = xp.concatenate([first + part.rows for first, part in zip(firsts, own)])
        groups = Groups(rows, xp.concatenate([part.sizes for part in own]), width)
    kept = None if len(kept) == firsts[-1] and groups is None else kept
    return Sampling(weights, (), kept, int(firsts[-1]), weighting, groups, strata)


def stacked_problem(pieces: Sequence[Piece], sampling: Sampling) -> Problem:
    problems = [dataclasses.replace(p.problem, is_likelihood=False, may_skip_rows=True) for p in pieces]
    columns, nesting = jax.tree.flatten([problem.columns for problem in problems])

    def total(flat: Array, *arguments: Array) -> Array:
        weights = split(arguments[-1], [len(problem.weights) for problem in problems])
        parts = zip(problems, jax.tree.unflatten(nesting, arguments[:-1]), weights)
        return sum(problem.total_and_terms(flat, own, w, w != 0)[0] for problem, own, w in parts)

    shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (problems[0].lower, *columns, sampling.weights)]
    model, first = capture(trace(total, *shapes)), pieces[0].problem.reweighted(sampling.weights)
    return dataclasses.replace(
        first, model=model, columns=tuple(columns), per_row=False, takes_weights=True, stream=None
    )


def stacked_table(pieces: Sequence[Piece]) -> Table:
    """The columns that all parts have, and `part`, which counts them from 0."""
    tables, sizes = [piece.table for piece in pieces], [piece.sampling.supplied for piece in pieces]
    table, shared = Table({"part": np.repeat(np.arange(len(sizes)), sizes)}), {}
    for name, first in tables[0].raw.items():
        columns = [own.raw[name] for own in tables if name in own.raw and not own.raw[name].traced]
        if [column.shape for column in columns] == [(size, *first.shape[1:]) for size in sizes]:
            shared[name] = Derived(name, (sum(sizes), *first.shape[1:]), functools.partial(joined, columns))
    coding = Coding(shared_matrices(tables), tables[0].coding.levels)
    return table.with_columns(shared).coded(coding, rebuild=False)


def shared_matrices(tables: Sequence[Table]) -> dict[str, Matrix]:
    """Those that every part codes alike."""

    def agrees(name: str, first: Matrix, table: Table) -> bool:
        return (own := table.coding.matrices.get(name)) is not None and (own is first or first.codes_as(own))

    matrices = tables[0].coding.matrices.items()
    return {
        name: first for name, first in matrices if all(agrees(name, first, table) for table in tables[1:])
    }


def joined(columns: Sequence[Column]) -> Array:
    import pandas as pd

    if len(columns[0].shape) > 1:
        return np.concatenate([column.floats for column in columns])
    return pd.concat([column.as_series() for column in columns], ignore_index=True)
