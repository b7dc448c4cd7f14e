"""Refits under many sets of weights, in bounded memory and on all cores."""

import dataclasses
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxest._arrays import Array, PyTree, map_rows, namespace, to_host
from jaxest._resampling.fast_refits import FastRefits
from jaxest._resampling.schemes import Pairs, draw_weights
from jaxest._solving.newton import Limits
from jaxest._solving.problem import Problem
from jaxest._solving.solve import solve
from jaxest._solving.verdict import CONVERGED, Solution
from jaxest._tracing.blocks import on_cpu
from jaxest._tracing.scope import float64

Progress = Callable[[float], object]
"""Is told how many more replicates have finished."""

_MOST_THREADS = 16


class Refits(NamedTuple):
    flat: Array
    status: Array


def fast_refits(refit: FastRefits, scheme: Pairs, count: int, advance: Progress) -> tuple[Array, Array]:
    """Every replicate's values, and which of them are refits."""
    scheme = jax.device_put(scheme)

    def run(first: int) -> tuple[Array, Array]:
        weights = draw_weights(scheme, np.arange(first, first + refit.chunk))
        flat, done = refit(weights, min(refit.chunk, count - first))
        advance(int(done.sum()))
        return flat, done

    return _on_all_cores(run, range(0, count, refit.chunk))


def full_refits(
    problem: Problem, limits: Limits, scheme: Pairs, which: Array, starts: Array, advance: Progress
) -> Refits:
    """The replicates `which`, each from its start, by the solver that made the fit."""
    problem, n, k = dataclasses.replace(problem, may_skip_rows=True), len(problem.weights), starts.shape[1]
    size = int(np.clip(2**20 // n, 1, 16) if on_cpu() else np.clip(2**27 // (n * k), 1, 1024))
    # Compiling the whole solver takes seconds. It saves a fixed time a step, which long passes dwarf.
    eager = on_cpu() and (len(which) <= n // 500 or n * k > 200_000)

    def run(first: int) -> Refits:
        picks = np.minimum(np.arange(first, first + size), len(which) - 1)
        weights, count = draw_weights(scheme, which[picks]), min(size, len(which) - first)
        if eager:
            weights = np.asarray(weights)
            found = map_rows(
                lambda i: _refit(problem, limits, weights[i], starts[first + i]), np.arange(count)
            )
        else:
            found = to_host(_refit_batch(problem, limits, weights, starts[picks], count))
        advance(count)
        return Refits(*(part[:count] for part in found))

    return Refits(*_on_all_cores(run, range(0, len(which), size)))


def _refit(problem: Problem, limits: Limits, weights: Array, start: Array) -> Refits:
    return as_replicate(solve(problem.reweighted(weights.astype(float)), start, limits))


def as_replicate(found: Solution) -> Refits:
    """Infinite where a parameter runs off in a definite direction, and NaN where it is undetermined."""
    xp, failed = namespace(found), (found.status != CONVERGED) & found.undetermined
    ends = xp.where(found.signs != 0, found.signs * np.inf, np.nan)
    return Refits(xp.where(failed, ends, found.flat), found.status)


@jax.jit
def _refit_batch(problem: Problem, limits: Limits, weights: Array, starts: Array, count: Array) -> Refits:
    if not on_cpu():
        return jax.vmap(lambda *own: _refit(problem, limits, *own))(weights, starts)

    # In turn, each replicate takes only its own number of steps, and the padding takes none.
    def fill(i: Array, results: Refits) -> Refits:
        return jax.tree.map(
            lambda a, b: a.at[i].set(b), results, _refit(problem, limits, weights[i], starts[i])
        )

    blank = Refits(jnp.zeros((len(weights), len(problem.flat(starts[0])))), jnp.zeros(len(weights), int))
    return lax.fori_loop(0, count, fill, blank)


def mapped_refits(
    fn: Callable[..., Refits], shared: PyTree, each: PyTree, scheme: Pairs, count: int, advance: Progress
) -> Refits:
    """`fn(shared, weights, own)` for each replicate, where `own` is its row of `each`."""
    n = scheme.size if scheme.groups is None else len(scheme.groups)
    size = int(np.clip(2**21 // n, 1, 64) if on_cpu() else np.clip(2**24 // n, 1, 1024))
    shared, scheme = jax.device_put((shared, scheme))

    def run(first: int) -> Refits:
        picks, wanted = np.minimum(np.arange(first, first + size), count - 1), min(size, count - first)
        own = jax.tree.map(lambda rows: rows[picks], each)
        found = to_host(_mapped(fn, shared, draw_weights(scheme, picks), own))
        advance(wanted)
        return Refits(*(part[:wanted] for part in found))

    return Refits(*_on_all_cores(run, range(0, count, size)))


@functools.partial(jax.jit, static_argnums=0)
def _mapped(fn: Callable[..., Refits], shared: PyTree, weights: Array, each: PyTree) -> Refits:
    def one(own: tuple[Array, PyTree]) -> Refits:
        return fn(shared, own[0].astype(float), own[1])

    return lax.map(one, (weights, each)) if on_cpu() else jax.vmap(one)((weights, each))


def _on_all_cores(fn: Callable[[int], tuple[Array, Array]], firsts: range) -> tuple[Array, Array]:
    """Joins the results in order. On a GPU a second thread keeps it fed while the first collects results."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS) if on_cpu() else 2)
    try:
        values, marks = zip(*pool.map(float64(fn), firsts))
    finally:
        pool.shutdown(cancel_futures=True)
    return np.concatenate(values), np.concatenate(marks)
