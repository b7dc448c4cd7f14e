"""One function on one data set: its rows, its terms and the distribution of its response."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, transformed
from jaxest._inference.laws import Density, Distribution, Gaussian, Law, Multivariate
from jaxest._inference.supports import read_support
from jaxest._inputs.columns import Column
from jaxest._inputs.groups import Mask, group_width, with_mask
from jaxest._inputs.layout import Layout
from jaxest._inputs.sampling import Sampling, read_sampling
from jaxest._inputs.table import Table, option_column
from jaxest._inputs.wording import check_flag, rows_phrase, suggestion
from jaxest._modelling import terms
from jaxest._modelling.effects import ByFactor, Effect, factor_labels
from jaxest._modelling.model import Model, read_model
from jaxest._modelling.signatures import takes_argument
from jaxest._solving.problem import Problem
from jaxest._tracing.streams import Stream

_LEAST_WEIGHT = 1e-30
"""Is added to `w`, so that a risk set whose rows all have weight zero gives 0 and not 0 log 0."""


@dataclasses.dataclass(frozen=True)
class Part:
    """A function with the options that say how it meets its data."""

    fn: Callable
    kind: terms.Kind
    response: Any = None
    support: Any = None
    sigma: Any = None
    per_row: bool = True
    group: Any = None
    freq_weights: Any = None
    prob_weights: Any = None
    missing: Any = "raise"
    random: tuple[tuple[Any, tuple[int, ...]], ...] = ()
    """The factors and shapes of the random effects, which are then the function's third argument."""
    no_units: str | None = None
    """As in `Sampling`."""

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"The model must be a function of (params, row), not {type(self.fn).__name__}.")
        check_flag("per_row", self.per_row)
        if self.takes_weights and self.kind not in (terms.likelihood, terms.loss):
            raise TypeError("Only jx.mle and jx.m_estimate take a function of (params, data, w). Drop w.")
        if self.whole and self.group is not None:
            raise ValueError("group= hands the model one group at a time, so it cannot take whole columns.")
        if self.support is not None and (self.whole or self.group is not None):
            raise ValueError(
                "support= describes one row's response, so the model must take one row. Drop it."
            )
        if self.whole and not self.takes_weights and (self.drops or self.freq_weights is not None):
            option = 'missing="drop"' if self.drops else "freq_weights="
            raise ValueError(
                f"{option} cannot apply with per_row=False: removing or repeating a row would change the "
                "terms of the others. Prepare the rows yourself, or write loglik(params, data, w)."
            )

    @functools.cached_property
    def takes_weights(self) -> bool:
        return not self.random and takes_argument(self.fn, 2)

    @property
    def drops(self) -> bool:
        return (
            "drop" in self.missing.values() if isinstance(self.missing, Mapping) else self.missing == "drop"
        )

    @property
    def whole(self) -> bool:
        return not self.per_row or self.takes_weights

    @property
    def by_row(self) -> tuple[Any, ...]:
        """The options that name a column or hold one."""
        return self.freq_weights, self.prob_weights, self.group, self.sigma

    def response_in(self, table: Table) -> Column:
        if self.response is None and not table.is_one_array:
            raise ValueError('Name the column that the model describes, as in response="y".')
        return table.columns[0 if self.response is None else table.position(self.response, "response=")]


def require_arguments(fn: Any, names: str) -> None:
    try:
        inspect.signature(fn).bind(*names.split(","))
    except TypeError as error:
        raise TypeError(f"The model must be a function of ({names}).") from error


def read_parts(model: Any, data: Any, kind: terms.Kind, **options: Any) -> tuple[list[Part], list[Any]]:
    """From a function and its data, or from a list of them with options of their own."""
    if not isinstance(model, list | tuple):
        part = Part(model, kind, **options)
        if data is None:
            raise TypeError(
                "Pass the data after init, or a list of (function, data) pairs in place of the function."
            )
        return [part], [data]
    is_valid = all(isinstance(entry, tuple | list) and len(entry) in (2, 3) for entry in model)
    if not model or not is_valid or data is not None:
        raise TypeError(
            "A fit in parts takes a list of (function, data) or (function, data, options), and then init."
        )
    own = [dict(entry[2]) if len(entry) == 3 else {} for entry in model]
    for name in {name for given in own for name in given} - options.keys():
        raise TypeError(f"{name!r} is not an option of one part. {suggestion(name, options)}")
    return [Part(entry[0], kind, **options | given) for entry, given in zip(model, own)], [
        entry[1] for entry in model
    ]


@dataclasses.dataclass(frozen=True)
class Piece:
    """A part that has been read. Its problem is in the flat parameters, with no bounds."""

    part: Part
    table: Table
    model: Model
    sampling: Sampling
    problem: Problem
    law: Law | None


def read_part(
    part: Part, table: Table, layout: Layout, cluster: Sequence[Any], fitted: Piece | None = None
) -> Piece:
    """With `fitted`, the function is taken as it was then."""
    if part.response is not None:
        part.response_in(table)
    seen, group, weighted = table, None, part.takes_weights
    rows: tuple[int, ...] | None = None if part.whole else ()
    if part.group is not None:
        group = option_column(table, part.group, "group=", None)
        if isinstance(part.group, list | tuple) and all(
            isinstance(name, str) and name in table.raw for name in part.group
        ):
            raise ValueError(
                f"group= takes one column. Make one that labels the combinations of {part.group}."
            )
        seen, rows = with_mask(table, group.shape[0]), (group_width(group),)
    sigma = [] if part.sigma is None else [_sigma(part, table)]
    factors = [factor_labels(table, name) for name, _ in part.random]
    sides = [
        *sigma,
        *(Effect(name, (*own.shape, *shape)) for (name, shape), own in zip(part.random, factors)),
    ]
    model = (
        _traced(part, seen, layout, rows, sides)
        if fitted is None
        else fitted.model.on([*seen.columns, *sides])
    )
    labels = [*cluster, *factors] if group is None else [*cluster, *factors, group]
    weights = {"freq_weights": part.freq_weights, "prob_weights": part.prob_weights}
    sampling = read_sampling(seen, model.used, cluster=labels, missing=part.missing, **weights)
    sampling = dataclasses.replace(sampling, no_units=part.no_units)
    if group is not None and rows:
        if part.drops and any(column.traced for column in model.used):
            raise ValueError(
                'With group=, missing="drop" needs concrete columns. Mask the gaps in the model.'
            )
        sampling = sampling.grouped_by(group, rows[0])
    elif weighted and sampling.kept is not None:
        rows = (len(sampling.kept),)

    is_plain = not part.whole and group is None and not part.random and part.kind is not terms.moments
    streams = model.is_large and is_plain
    columns = model.arrays(sampling, borrow=streams)
    wanted = [argument.shape for argument in model.outputs[0].arguments[1 : 1 + len(columns)]]
    if wanted != [column.shape[not part.whole :] for column in columns]:
        if fitted is not None:
            _require_unchanged(fitted, layout)
        model = _traced(part, seen, layout, rows, sides)
    _check_terms(part, model, sampling)
    problem = _problem(
        part,
        model,
        tuple(map(sampling.without_idle_gaps, columns)) if weighted else columns,
        sampling,
        layout,
        Stream(columns) if streams else None,
    )
    return Piece(part, table, model, sampling, problem, _law(part, table, model))


def _traced(
    part: Part, table: Table, layout: Layout, rows: tuple[int, ...] | None, sides: list[Column]
) -> Model:
    weights, effects = [], {side.factor: side for side in sides if isinstance(side, Effect)}
    if part.takes_weights:
        lengths = [column.shape[0] for column in table.columns if column.shape]
        weights = [Column("w", np.ones(max(lengths, key=lengths.count, default=0)))]

    def outputs(params: PyTree, row: PyTree, take: Callable[[Column], Array]) -> tuple[list[Array], Any]:
        third = [take(w) + _LEAST_WEIGHT for w in weights]
        if effects:  # the rows of a group share theirs
            third = [
                ByFactor(tuple(effects), lambda name: take(effects[name])[0] if rows else take(effects[name]))
            ]
        result = part.fn(params, row, *third)
        given = terms.Given(
            lambda: take(part.response_in(table)), None if part.sigma is None else take(sides[0]), part.whole
        )
        return part.kind(result, given)

    model = read_model(outputs, layout, table, rows, [*sides, *weights])
    for effect in effects.values():
        if effect not in model.used:
            raise ValueError(f"The model ignores {effect.title}. Use it, or leave it out of random=.")
    if not weights:
        return model
    if model.used[-1:] != weights:
        raise ValueError(
            "The model ignores its third argument, w. Return the total with each row weighted by w."
        )
    return dataclasses.replace(model, used=model.used[:-1], dtypes=model.dtypes[:-1])


def _require_unchanged(fitted: Piece, layout: Layout) -> None:
    then, now = fitted.model.outputs[0], read_part(fitted.part, fitted.table, layout, ()).model.outputs[0]
    same = is_traced(then, now) or all(
        np.array_equal(a, b, equal_nan=True) for a, b in zip(then.closure, now.closure)
    )
    if then.program.origin != now.program.origin or not same:
        raise ValueError(
            "Data of another shape need the model to be traced again, but it has changed since the fit. Call "
            "the estimator itself."
        )


def _sigma(part: Part, table: Table) -> Column:
    n = part.response_in(table).shape[0]
    is_number = not isinstance(part.sigma, str) and np.ndim(part.sigma) == 0
    column = option_column(table, part.sigma + np.zeros(n) if is_number else part.sigma, "sigma=", n)
    if not column.traced and (bad := np.flatnonzero((column.floats <= 0) | np.isinf(column.floats))).size:
        raise ValueError(
            f"sigma= must be positive and finite, but is {column.floats[bad[0]]} in {rows_phrase(bad)}."
        )
    return Column(column.name if isinstance(part.sigma, str) else "sigma=", column.floats)


def _check_terms(part: Part, model: Model, sampling: Sampling) -> None:
    shape, n = model.outputs[0].shape[: -1 if part.kind is terms.moments else None], len(sampling.weights)
    groups = sampling.groups
    is_ragged = groups is not None and not is_traced(groups) and not groups.mask.all()
    if shape == ((n,) if part.whole and not part.takes_weights else ()):
        if is_ragged and not any(isinstance(column, Mask) for column in model.used):
            raise ValueError(
                'The groups differ in size and are padded, but the model never reads row["mask"]. Leave the '
                'padding out, as in jnp.where(row["mask"], terms, 0).sum().'
            )
        return
    if part.takes_weights:
        wanted, remedy = "the weighted total", "Sum the terms, each times its w."
    elif part.whole:
        wanted = f"one term for each of the {n} rows, as per_row=False asks"
        remedy = "Return the terms without summing them, and pad with 0 for a row that has no term."
    elif groups is not None:
        wanted, remedy = "one number for a group", 'Sum its terms: jnp.where(row["mask"], terms, 0).sum().'
    else:
        wanted = "one number for one row"
        remedy = "Sum over the parts of a row; pass per_row=False if the model works on whole columns."
    if upright := [column for column in model.used if column.shape[1:] == (1,)]:
        remedy += f" Note that {upright[0].title} has shape {upright[0].shape}: flatten it with .ravel()."
    raise ValueError(f"The model returns shape {shape}, but must return {wanted}. {remedy}")


def _problem(
    part: Part,
    model: Model,
    columns: tuple[Array, ...],
    sampling: Sampling,
    layout: Layout,
    stream: Stream | None,
) -> Problem:
    weights, ends = sampling.weights, np.full(layout.size, np.inf)
    may_skip_rows = is_traced(weights) or not np.all(weights)
    if not transformed() and stream is None:  # once, not for every pass
        columns, weights = jax.device_put((columns, weights))
    return Problem(
        model=model.outputs[0],
        chart=None,
        columns=columns,
        weights=weights,
        total_weight=sampling.weights.sum(),
        lower=-ends,
        upper=ends,
        per_row=not part.whole,
        is_likelihood=part.kind in (terms.likelihood, terms.mixture),
        may_skip_rows=may_skip_rows,
        takes_weights=part.takes_weights,
        residual=model.outputs[1] if part.kind is terms.squares else None,
        joint=model.outputs[1] if part.kind is terms.mixture else None,
        stream=stream,
    )


def _law(part: Part, table: Table, model: Model) -> Law | None:
    returned, is_squares = model.notes, part.kind is terms.squares
    if not is_squares and (
        part.whole or part.group is not None or (returned is None and part.support is None)
    ):
        return None
    response = part.response_in(table)
    names = [column.name for column in model.used]
    if response.name not in names:
        raise ValueError(f"The model never reads {response.title}, which response= names. Check the name.")
    position = names.index(response.name)
    if is_squares:
        return Gaussian(position, np.float64(1))
    distribution = returned and Distribution(model.outputs[1], returned.structure, returned.leaves)
    if part.support is None:
        support = returned.support
        return (
            Multivariate(position, distribution)
            if support is None
            else Density(position, support, distribution)
        )
    if len(response.shape) != 1:
        raise ValueError(
            f"support= is for one number a row, but {response.title} has shape {response.shape}."
        )
    return Density(position, read_support(part.support), distribution)


def check_support(piece: Piece) -> None:
    assert isinstance(piece.law, Density)
    response, sampling = piece.model.used[piece.law.position], piece.sampling
    if response.traced or is_traced(sampling):
        return
    values = sampling.select(response.floats)
    if (
        rows := np.flatnonzero(
            ~(piece.law.support.contains(values) | np.isnan(values)) & (sampling.weights > 0)
        )
    ).size:
        raise ValueError(
            f"Found {values[rows[0]]:g} in {response.title}, {rows_phrase(sampling.positions(rows))}, which "
            f"is outside support={piece.part.support!r}. Correct the one or the other."
        )
