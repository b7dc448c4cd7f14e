"""The loss on rows that a fit did not see."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, to_host
from jaxest._inference.covariances import ClusterSandwich, Covariance, Sandwich
from jaxest._inference.hac import HAC
from jaxest._inputs.layout import Layout, Leaf
from jaxest._inputs.sampling import Clusters, Sampling
from jaxest._inputs.trees import Structure
from jaxest._inputs.wording import check_count, counted, quoted, rows_phrase
from jaxest._modelling.rows import RowValues, check_padding, read_row_function
from jaxest._resampling.refits import Refits, failures
from jaxest._resampling.runs import run
from jaxest._resampling.schemes import Folds
from jaxest._resampling.units import Units
from jaxest._results.prediction import gaps
from jaxest._results.resample import resampled
from jaxest._results.state import State
from jaxest._results.statistics import linearised
from jaxest._solving.problem import Columns, Problem
from jaxest._sources.moments import Moments
from jaxest._sources.optimum import Optimum
from jaxest._sources.origin import Inputs, Origin
from jaxest._sources.posterior import Posterior
from jaxest._sources.statistic import derivatives
from jaxest._tracing.capture import Captured, capture
from jaxest._tracing.fresh import trace


def cross_validate(
    state: State,
    origin: Origin,
    source: Optimum,
    folds: Any,
    loss: Callable | None,
    cluster: Any,
    key: Array,
    progress: bool,
) -> State:
    if isinstance(source, Moments) and loss is None:
        raise ValueError("Moments give no loss for a row. Pass loss=, a function of (params, row).")
    if origin.sampling.inner is not None and loss is not None:
        raise ValueError(
            "A held-out group's effects are unknown, so its loss is its marginal one. Drop loss=."
        )
    sampling, scheme = read_folds(origin, folds, cluster, key)
    replicator = origin.replicator(scheme)
    refits = run(
        replicator, range(scheme.count), "Cross-validation" * progress, [*key, *state.linear.flat[:32]]
    )

    rows, fold = _held_out(scheme, sampling.weights)
    if failed := failures(refits.status):
        raise ValueError(
            f"The refits of some folds failed ({counted(failed)}) in "
            f"{quoted(state.layout.names, ~np.isfinite(refits.flat).all(0))}, as happens when a level or an "
            "outcome occurs in one fold alone. The folds hold "
            f"{rows_phrase(sampling.positions(np.unique(rows[refits.status[fold] > 0])))}. Merge rare "
            "levels, or use more folds."
        )
    if loss is None:
        problem = source.uncharted.rowwise[0] if isinstance(source, Posterior) else source.uncharted.problem
        layout, losses = _own_losses(problem, refits, scheme, rows, fold)
    else:
        layout, losses = _given_losses(loss, state, origin, refits.flat[fold], rows)
    if (spoilt := np.unique(rows[~np.isfinite(losses).all(1)])).size:
        raise ValueError(
            f"The held-out loss is not finite in {rows_phrase(sampling.positions(spoilt))}. Check that a "
            "fit to the other rows can give them a probability, or pass another loss=."
        )

    inputs = dataclasses.replace(origin.inputs, recipe=None)
    if scheme.units.share_bins:  # a row's copies differ in their folds, so each is a row of its own
        n = len(rows)
        sampling, inputs, rows = Sampling.plain(n), Inputs(None), np.arange(n)
    by_row = Clusters(rows, len(sampling.weights), "").sums(losses)
    weights = jax.ShapeDtypeStruct((len(by_row),), float)
    mean = capture(trace(lambda w: jnp.append(w @ by_row / w.sum(), jnp.zeros(2)), weights))
    manner = "leaving out one" if scheme.count == scheme.units.count else f"in {scheme.count} folds"
    title = f"Held-out loss, {manner} of the {scheme.units.noun}"
    held, statistic = linearised(mean, derivatives(mean, sampling.weights), layout, sampling, title)
    return held.under(Origin(statistic, sampling, inputs, _covariance_of_mean(origin, sampling)))


def _covariance_of_mean(origin: Origin, sampling: Sampling) -> Covariance:
    if _is_series(origin, sampling):
        return origin.covariance
    return ClusterSandwich("CR1") if sampling.clusters else Sandwich("HC1")


def read_folds(origin: Origin, folds: Any, cluster: Any, key: Array) -> tuple[Sampling, Folds]:
    sampling = resampled(origin.sampling, origin.inputs.table, cluster)
    return sampling, _folds(Units.of(sampling), folds, key, _is_series(origin, sampling))


def _is_series(origin: Origin, sampling: Sampling) -> bool:
    return isinstance(origin.covariance, HAC) and not sampling.clusters


def _folds(units: Units, folds: Any, key: Array, is_series: bool) -> Folds:
    if isinstance(folds, str) and folds == "loo":
        return Folds.of(units, key, units.count)
    if isinstance(folds, str) or np.ndim(folds):
        raise ValueError(
            'folds= takes a number or "loo". For folds of your own, pass "loo" with their labels as cluster=.'
        )
    check_count("folds", folds, least=2)
    if folds > units.own.sum():
        raise ValueError(
            f'{folds} folds are more than the {units.count} {units.noun}. Use fewer, or folds="loo".'
        )
    return Folds.of(units, key, folds, in_order=is_series)


def _held_out(scheme: Folds, weights: Array) -> tuple[Array, Array]:
    """Pairs of a row and a fold that holds it."""
    units = scheme.units
    slots = np.arange(units.count) if units.slots is None else units.slots
    if units.groups is None:
        return slots, scheme.folds
    fold_of, rows = np.zeros(units.bins, int), np.flatnonzero(weights)
    fold_of[slots] = scheme.folds
    return rows, fold_of[units.groups[rows]]


def _own_losses(
    problem: Problem, refits: Refits, scheme: Folds, rows: Array, fold: Array
) -> tuple[Layout, Array]:
    if problem.per_row:
        terms = to_host(_by_row(problem.model, problem.columns, refits.flat[fold], rows))
        losses = -terms if problem.is_likelihood else terms
    else:
        losses = np.empty(len(rows))
        members = np.split(np.argsort(fold, stable=True), np.bincount(fold).cumsum()[:-1])
        for i, own in enumerate(members):
            losses[own] = to_host(_of_fold(problem, refits.flat[i], scheme.weights_of(i)))[rows[own]]
    is_squares = problem.residual is not None  # its terms are half squares
    name = "squared_error" if is_squares else "log_loss" if problem.is_likelihood else "loss"
    return Layout(Structure(), (Leaf(name, ()),)), losses[:, None] * (1 + is_squares)


def _given_losses(
    loss: Callable, state: State, origin: Origin, flats: Array, rows: Array
) -> tuple[Layout, Array]:
    sampling = origin.sampling
    model, layout = read_row_function(
        loss, state.layout, origin.inputs.columns(".cross_validate()"), sampling.width
    )
    gaps(model, sampling, origin.inputs, may_drop=False)
    check_padding(model, sampling, state.linear.flat)
    values = RowValues.of(model, sampling)
    if values.places is not None:
        raise ValueError(
            "The unit is the group, so loss= must return one loss for it. Sum its rows' losses under "
            'row["mask"].'
        )
    return layout, to_host(_by_row(values.fn, values.columns, flats, rows))


@jax.jit
def _by_row(fn: Captured, columns: Columns, flats: Array, rows: Array) -> Array:
    return jax.vmap(lambda flat, i: fn(flat, *(column[i] for column in columns)))(flats, rows)


@jax.jit
def _of_fold(problem: Problem, flat: Array, training: Array) -> Array:
    """Terms whose sum over a fold is what it adds to the total (Verweij and van Houwelingen, 1993)."""
    present, held = problem.weights != 0, problem.weights - training
    total, terms = problem.total_and_terms(flat, problem.columns, problem.weights, present)
    if not problem.takes_weights:
        return terms
    added = total - problem.total_and_terms(flat, problem.columns, training, present)[0]
    return terms + (added - held @ terms) / held.sum()
