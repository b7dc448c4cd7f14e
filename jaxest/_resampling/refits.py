"""Refits under many sets of weights, in bounded memory and on all cores."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxest._arrays import Array, to_host
from jaxest._resampling.fast_refits import FastRefits
from jaxest._resampling.schemes import Pairs, draw_weights
from jaxest._solving.newton import Limits
from jaxest._solving.problem import Problem
from jaxest._solving.solve import solve
from jaxest._solving.verdict import CONVERGED, Solution
from jaxest._tracing.blocks import on_cpu
from jaxest._tracing.scope import float64

Item = TypeVar("Item")


class Refits(NamedTuple):
    flat: Array
    status: Array


def fast_refits(
    refit: FastRefits, scheme: Pairs, count: int, n: int, advance: Callable[[int], object]
) -> tuple[Array, Array]:
    """Every replicate's values, and which of them can be trusted."""
    # A chunk's weights stay on the device, and its unfinished replicates are packed into fewer blocks.
    chunk = refit.block * int(np.clip((2**21 if on_cpu() else 2**28) // (n * refit.block), 1, 4))
    scheme = jax.device_put(scheme)

    def run(start: int) -> tuple[Array, Array]:
        flat, done = refit(draw_weights(scheme, np.arange(start, start + chunk)), min(chunk, count - start))
        advance(int(done.sum()))
        return flat, done

    flats, dones = zip(*_on_all_cores(run, range(0, count, chunk)))
    return np.concatenate(flats), np.concatenate(dones)


def full_refits(
    problem: Problem,
    start: Array,
    limits: Limits,
    scheme: Pairs,
    which: Array,
    advance: Callable[[int], object],
) -> Refits:
    """The replicates `which`, each by the solver that made the fit."""
    problem, n = dataclasses.replace(problem, may_skip_rows=True), len(problem.weights)
    size = int(
        np.clip(
            (2**20 if on_cpu() else 2**27) // (n * (1 if on_cpu() else len(start))),
            1,
            16 if on_cpu() else 1024,
        )
    )

    def run(first: int) -> Refits:
        batch = which[first : first + size]
        weights = draw_weights(scheme, np.resize(batch, size))
        found = to_host(_solve_batch(problem, start, limits, weights, len(batch)))
        advance(len(batch))
        return Refits(*(part[: len(batch)] for part in found))

    return Refits(*map(np.concatenate, zip(*_on_all_cores(run, range(0, len(which), size)))))


def _refit(problem: Problem, start: Array, limits: Limits, weights: Array) -> Refits:
    return _as_replicate(
        solve(dataclasses.replace(problem, weights=weights, total_weight=weights.sum()), start, limits)
    )


def _as_replicate(solution: Solution) -> Refits:
    """Infinite where a parameter runs off in a definite direction, and NaN where it is undetermined."""
    failed = (solution.status != CONVERGED) & solution.undetermined
    flat = jnp.where(failed, jnp.where(solution.signs != 0, solution.signs * np.inf, np.nan), solution.flat)
    return Refits(flat, solution.status)


@jax.jit
def _solve_batch(problem: Problem, start: Array, limits: Limits, weights: Array, count: Array) -> Refits:
    def one(weights: Array) -> Refits:
        return _refit(problem, start, limits, weights)

    if not on_cpu():
        return jax.vmap(one)(weights)
    # In turn, each replicate takes only its own number of steps, and the padding takes none.
    size = len(problem.lower) if problem.chart is None else problem.chart.program.closed.out_avals[0].size
    blank = Refits(jnp.zeros((len(weights), size)), jnp.zeros(len(weights), int))
    return lax.fori_loop(
        0, count, lambda i, all_: jax.tree.map(lambda a, b: a.at[i].set(b), all_, one(weights[i])), blank
    )


def _on_all_cores(fn: Callable[[int], Item], starts: Iterable[int]) -> Iterator[Item]:
    """In order. One more thread than a GPU needs keeps it fed while the host sorts out the last results."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 32) if on_cpu() else 2)
    try:
        yield from pool.map(float64(fn), starts)
    finally:
        pool.shutdown(cancel_futures=True)
