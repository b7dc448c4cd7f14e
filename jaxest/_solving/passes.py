"""The compiled passes over a problem's data, whole or in pieces."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree, to_host, transformed
from jaxest._solving.problem import Axes, Columns, Evaluation, Problem
from jaxest._tracing import devices
from jaxest._tracing.blocks import WIDE_VECTORS, on_cpu
from jaxest._tracing.capture import Captured, programs_in
from jaxest._tracing.fast_math import GAMMAS, with_fast_math
from jaxest._tracing.streams import Pieces


def evaluate(problem: Problem, x: Array, basis: Array | Axes) -> Evaluation:
    """One pass over the data. Differentiating along a whitened basis keeps collinear designs accurate."""
    k = len(x)
    has_gammas = isinstance(problem.model, Captured) and bool(problem.model.program.primitives & GAMMAS)
    is_fast = (has_gammas or problem.is_long) and on_cpu() and not transformed()
    packed = summed(_fast_packed_pass if is_fast else _packed_pass, problem, x, basis)
    # The fast forms take no negative arguments.
    if (
        is_fast
        and has_gammas
        and np.isnan(packed).any()
        and ((x > problem.lower) & (x < problem.upper)).all()
    ):
        packed = summed(_packed_pass, problem, x, basis)
    size = math.isqrt((len(packed) - 2 - k) // 2)
    return Evaluation(packed[0], packed[1], packed[2 : 2 + k], *packed[2 + k :].reshape(2, size, size))


def _packed(problem: Problem, x: Array, basis: Array) -> Array:
    # One array costs one transfer to the host.
    return jnp.concatenate([part.ravel() for part in problem.evaluated(x, basis)])


_packed_pass = jax.jit(_packed)
_fast_packed_pass = jax.jit(
    lambda *arguments: with_fast_math(_packed)(*arguments), compiler_options=WIDE_VECTORS
)


def scores(problem: Problem, x: Array, basis: Array) -> Array:
    """The n by k derivatives of each row's log-likelihood, or of minus its loss, along `basis`."""
    return stacked(_scores, problem, x, basis)


@jax.jit
def _scores(problem: Problem, x: Array, basis: Array) -> Array:
    return problem.scores(x, basis)


def row_terms(problem: Problem, x: Array) -> Array:
    return stacked(_row_terms, problem, x)


@jax.jit
def _row_terms(problem: Problem, x: Array) -> Array:
    return problem.terms(x, problem.weights != 0)


def total_of_terms(problem: Problem, x: Array) -> Array:
    return summed(_total_of_terms, problem, x)


@jax.jit
def _total_of_terms(problem: Problem, x: Array) -> Array:
    return problem.total_and_terms(x, problem.columns, problem.weights, problem.weights != 0)[0]


def gradient_pass(problem: Problem, x: Array, *, exact: bool = False) -> tuple[Array, Array]:
    """The objective and its gradient. Unless `exact`, with the fast forms of the special functions."""
    if transformed():
        return _gradient(problem, x, exact)
    return summed(lambda problem, x: _compiled_gradient(problem, x, exact), problem, x)


def _gradient(problem: Problem, x: Array, exact: bool) -> tuple[Array, Array]:
    values, gradients = (problem.slopes if exact else with_fast_math(problem.slopes))(x[None])
    return values[0], gradients[0]


_compiled_gradient = jax.jit(_gradient, static_argnums=2, compiler_options=WIDE_VECTORS)


def summed(fn: Callable, problem: Problem, *arguments: Array) -> PyTree:
    """A compiled pass whose results add up over the rows."""
    if transformed() or (pieces := problem.pieces) is None:
        return to_host(fn(problem, *arguments))
    parts = (part for part, _ in _over_pieces(fn, problem, pieces, arguments, once=True))
    return functools.reduce(functools.partial(jax.tree.map, np.add), parts)


def stacked(fn: Callable, problem: Problem, *arguments: Array) -> Array:
    """A compiled pass with a result for each row."""
    if transformed() or (pieces := problem.pieces) is None:
        return to_host(fn(problem, *arguments))
    return np.concatenate(
        [part[repeats:] for part, repeats in _over_pieces(fn, problem, pieces, arguments, once=False)]
    )


def _over_pieces(
    fn: Callable, problem: Problem, pieces: Pieces, arguments: tuple, *, once: bool
) -> Iterator[tuple[PyTree, int]]:
    """With `once`, only the first piece has the terms that belong to no row."""
    later = dataclasses.replace(problem, extra=None, spring=None) if once else problem

    def of_piece(columns: Columns, weights: Array, number: int) -> PyTree:
        own = dataclasses.replace(later if number else problem, columns=columns, weights=weights, stream=None)
        return fn(own, *arguments)

    may_deadlock = on_cpu() and any(own.primitives & devices.LAPACK for own in programs_in(problem))
    return pieces.map(of_piece, np.asarray(problem.weights), in_turn=may_deadlock)
