"""Refits under a scheme's weights, in bounded memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jaxest._arrays import Array, PyTree, map_rows
from jaxest._resampling.runs import Replicator, check_interrupt
from jaxest._resampling.schemes import Scheme
from jaxest._solving.hurried import solve_hurried
from jaxest._solving.lasso import selects, with_selection
from jaxest._solving.newton import Limits
from jaxest._solving.problem import Problem
from jaxest._solving.solve import solve
from jaxest._solving.verdict import CONVERGED, STATUSES, Solution
from jaxest._solving.working_set import MOST_DENSE
from jaxest._tracing.blocks import on_cpu
from jaxest._tracing.devices import Kernel, each_wanted, in_chunks, power_of_two, replicated, room
from jaxest._tracing.replicate import listening

CAUSES = (*STATUSES, "raised")
RAISED = len(STATUSES)


class Refits(NamedTuple):
    flat: Array
    status: Array
    inner: PyTree = None
    """The refits that these were computed from."""

    @classmethod
    def of(cls, found: Solution) -> "Refits":
        return cls(found.replicate, found.status)


def failures(statuses: Array) -> dict[str, int]:
    counts = np.bincount(np.ravel(statuses), minlength=len(CAUSES))
    return {CAUSES[code]: int(n) for code, n in enumerate(counts) if n and code != CONVERGED}


def mapped(fn: Partial, scheme: Scheme, width: int = 8) -> Replicator:
    """`fn(weights, *own)` for each replicate, which holds about `width` numbers a row.

    Whatever is passed after the replicates' numbers has a row for each, and gives `own`.
    """
    return by_token(Partial(_on_weights, fn), scheme, width)


def _on_weights(fn: Callable, scheme: Scheme, token: Array, *own: PyTree) -> PyTree:
    return fn(scheme.weights(token).astype(float), *own)


def by_token(fn: Partial, scheme: Scheme, width: int = 8) -> Replicator:
    """`mapped`, for `fn(scheme, token, *own)`."""
    size = power_of_two(min(room() // (scheme.units.rows * width), 256 if on_cpu() else 2**11))
    return Replicator(
        functools.partial(in_chunks, functools.partial(_by_token, replicated((fn, scheme))), size), size
    )


@Kernel
def _by_token(shared: tuple[Callable, Scheme], wanted: Array, numbers: Array, *each: PyTree) -> PyTree:
    fn, scheme = shared
    return each_wanted(functools.partial(fn, scheme), wanted, jax.vmap(scheme.token)(numbers), *each)


def one_by_one(fn: Callable[..., Refits], scheme: Scheme, numbers: Array, *each: Array) -> Refits:
    """`mapped`, without compiling `fn`."""

    def one(i: Array) -> Refits:
        check_interrupt()
        return fn(scheme.weights_of(numbers[i]), *(rows[i] for rows in each))

    return map_rows(one, np.arange(len(numbers)))


def full_refits(problem: Problem, limits: Limits, scheme: Scheme) -> Callable[[Array, Array], Refits]:
    """From the replicates' numbers and starts, by the solver that made the fit."""
    n, k = max(len(problem.weights), problem.breadth), len(problem.lower)
    refit = Partial(_refit, dataclasses.replace(problem, may_skip_rows=True), limits)
    compiled = functools.cache(lambda: mapped(refit, scheme, 8 * k))

    def make(numbers: Array, starts: Array) -> Refits:
        # Compiling the whole solver takes seconds. It saves a fixed time a step, which long passes dwarf.
        is_long = len(numbers) <= n // 2000 or n * k > 200_000 or (selects(problem) and k > MOST_DENSE)
        if problem.stream or (on_cpu() and is_long):
            return one_by_one(refit, scheme, numbers, starts)
        return compiled().make(numbers, starts)

    return make


def traced_refits(problem: Problem, limits: Limits, start: Array, scheme: Scheme, numbers: Array) -> Refits:
    """Under a transformation."""
    if (replicate := listening()) is None or not replicate.is_hurried:
        return mapped(Partial(_refit, problem, limits, start=start), scheme).make(numbers)
    found = mapped(Partial(_hurried_refit, problem, limits, start), scheme).make(numbers)
    replicate.needs_solver |= (found.status != CONVERGED).any()
    return found


def _refit(problem: Problem, limits: Limits, weights: Array, start: Array) -> Refits:
    return Refits.of(with_selection(solve, problem.reweighted(weights), start, limits))


def _hurried_refit(problem: Problem, limits: Limits, start: Array, weights: Array) -> Refits:
    return Refits.of(with_selection(solve_hurried, problem.reweighted(weights), start, limits))
