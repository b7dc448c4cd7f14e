"""One pass over the data for a block of replicates: each one's value, gradient and Hessian.

A replicate is at flat + factor @ z. Where the model has few linear taps, the block's gradients and Hessians
are matrix products with columns that all replicates share.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, to_host
from jaxest._inputs.charts import triangle_positions
from jaxest._solving.problem import Columns, Problem
from jaxest._tracing.blocks import block_length, sum_blocks
from jaxest._tracing.fast_math import with_fast_math
from jaxest._tracing.taps import Taps, find_taps

Derivatives = tuple[Array, Array, Array]
"""Values, gradients and Hessians, with the replicates on the last axis."""

_MOST_TAPS = 8


def prepare_pass(problem: Problem, flat: Array, factor: Array) -> "PlainPass | TappedPass":
    problem = dataclasses.replace(problem, chart=None)
    program = problem.model.program
    if problem.per_row and not program.primitives & {"while", "custom_vjp_call"}:
        taps = find_taps(program)
        if 0 < len(taps.shared) <= _MOST_TAPS:
            return TappedPass.of(problem, taps, flat, factor)
    return PlainPass(problem, flat, factor)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PlainPass:
    problem: Problem
    flat: Array
    factor: Array

    @property
    def width(self) -> int:
        """About how many numbers a pass holds for one row of one replicate."""
        return self.factor.shape[1]

    def __call__(self, z: Array | None, weights: Array) -> Derivatives:
        """`z` is k by R, or None for the estimate itself. `weights` is n by R."""
        problem = self.problem

        def block(rows: tuple[Columns, Array], weights: Array) -> Derivatives:
            columns, present = rows

            def one(flat: Array, weights: Array) -> Derivatives:
                gradient = functools.partial(
                    problem.gradient, columns=columns, weights=weights, present=present
                )
                (slope, terms), (bends, _) = problem.along(gradient, flat, self.factor)
                return (weights * terms).sum(), slope @ self.factor, bends @ self.factor

            flat = self.flat if z is None else self.flat[:, None] + self.factor @ z
            return jax.vmap(one, (None if z is None else 1, 1), -1)(flat, weights)

        length = problem.rows_in_block(weights.shape[1] * self.width)
        return sum_blocks(with_fast_math(block), (problem.columns, problem.weights != 0), weights, length)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TappedPass:
    """Tap a is centres[a] + loadings[a] @ (mixings[a] @ z). A shared tap has no loadings."""

    problem: Problem
    centres: list[Array]
    loadings: list[Array | None]
    mixings: list[Array]
    taps: Taps = dataclasses.field(metadata={"static": True})

    width = 1

    @classmethod
    def of(cls, problem: Problem, taps: Taps, flat: Array, factor: Array) -> "TappedPass":
        centres, loadings, mixings = [], [], []
        present = np.asarray(problem.weights)[:, None] != 0
        for shared, centre, slopes in zip(taps.shared, *to_host(_linearise_taps(problem, flat, taps))):
            loading, mixing = None, slopes[None] @ factor if shared else None
            if not shared:
                # A tap spans only its own parameters. Whitening them keeps the products well conditioned.
                slopes = np.where(present, slopes, 0.0)
                own = slopes.any(0)
                own[0] |= not own.any()
                directions, triangle = np.linalg.qr(factor[own].T)
                loading, mixing = slopes[:, own] @ triangle.T, directions.T
            centres.append(centre)
            loadings.append(loading)
            mixings.append(mixing)
        return cls(problem, *jax.device_put((centres, loadings, mixings)), taps)

    def __call__(self, z: Array | None, weights: Array) -> Derivatives:
        """`z` is k by R, or None for the estimate itself. `weights` is n by R."""
        shared, count = self.taps.shared, len(self.taps.shared)
        pairs = list(itertools.combinations_with_replacement(range(count), 2))
        moves = [None if z is None else mixing @ z for mixing in self.mixings]

        def block(rows: tuple, weights: Array) -> tuple:
            columns, own_centres, loadings = rows
            values = []
            for a, (move, loading) in enumerate(zip(moves, loadings)):
                centre = self.centres[a] if shared[a] else own_centres[a]
                if move is not None:
                    centre = centre + move[0] if shared[a] else centre[:, None] + loading @ move
                values.append(centre)
            term, firsts, seconds = self._row_derivatives(values, columns, pairs, replicated=z is not None)

            def total(derivative: Array, basis: Array | None) -> Array:
                derivative = derivative[:, None] if z is None else derivative
                weighted = jnp.where(weights != 0, weights * derivative, 0.0)
                return weighted.sum(0, keepdims=True) if basis is None else basis.T @ weighted

            gradients = [total(first, loading) for first, loading in zip(firsts, loadings)]
            bends = [
                total(d, _products(loadings[a], loadings[b], a == b)) for d, (a, b) in zip(seconds, pairs)
            ]
            return total(term, None)[0], gradients, bends

        own_centres = [None if is_shared else centre for is_shared, centre in zip(shared, self.centres)]
        rows = (self.problem.columns, own_centres, self.loadings)
        value, gradients, bends = sum_blocks(
            block, rows, weights, max(block_length(4 * weights.shape[1]), 64)
        )

        sizes = [len(mixing) for mixing in self.mixings]
        parts = {}
        for bend, (a, b) in zip(bends, pairs):
            parts[a, b] = (
                bend[triangle_positions(sizes[a])] if a == b else bend.reshape(sizes[a], sizes[b], -1)
            )
            parts[b, a] = parts[a, b].swapaxes(0, 1)
        full = jnp.concatenate(
            [jnp.concatenate([parts[a, b] for b in range(count)], 1) for a in range(count)]
        )
        mixing = jnp.concatenate(self.mixings)
        return (
            value,
            mixing.T @ jnp.concatenate(gradients),
            jnp.einsum("ai,bj,abr->ijr", mixing, mixing, full),
        )

    def _row_derivatives(
        self, values: list[Array], columns: Columns, pairs: Sequence[tuple[int, int]], *, replicated: bool
    ) -> tuple[Array, list[Array], list[Array]]:
        """Each row's term, and its first and second derivatives in the taps."""
        problem = self.problem

        def derivatives(values: list[Array], row: Columns) -> tuple[Array, list[Array], list[Array]]:
            def term(values: list[Array]) -> Array:
                return self.taps.term(problem.model, values, row) * (-1.0 if problem.is_likelihood else 1.0)

            value, firsts = jax.value_and_grad(term)(values)
            rows = [_partial(jax.grad(term), values, a) for a in range(len(values))]
            return value, firsts, [rows[a][b] for a, b in pairs]

        # What depends on the row alone, or the replicate alone, is then computed once for it.
        mapped = jax.vmap(derivatives, (0, None)) if replicated else derivatives
        axes = [None if shared else 0 for shared in self.taps.shared]
        n = max((len(a) for a in [*columns, *(v for v, axis in zip(values, axes) if axis == 0)]), default=1)
        return with_fast_math(jax.vmap(mapped, (axes, 0), axis_size=n))(values, columns)


def _partial(fn: Callable, values: list[Array], a: int) -> list[Array]:
    """The derivative in one argument, with no arithmetic spent on zero tangents for the others."""
    return jax.jvp(lambda v: fn([*values[:a], v, *values[a + 1 :]]), (values[a],), (jnp.ones(()),))[1]


def _products(left: Array | None, right: Array | None, symmetric: bool) -> Array | None:
    """Each row's products of two taps' loadings: the lower triangle if the taps are the same."""
    if left is None or right is None:
        return right if left is None else left
    if symmetric:
        rows, columns = np.tril_indices(left.shape[1])
        return (left.T[rows] * left.T[columns]).T
    return (left.T[:, None] * right.T[None]).reshape(-1, len(left)).T


@functools.partial(jax.jit, static_argnames="taps")
def _linearise_taps(problem: Problem, flat: Array, taps: Taps) -> tuple[list[Array], list[Array]]:
    def one(row: Columns) -> tuple[list[Array], list[Array]]:
        def values(flat: Array) -> list[Array]:
            return taps.values(problem.model, flat, row)

        return values(flat), [jax.grad(lambda x, a=a: values(x)[a])(flat) for a in range(len(taps.shared))]

    axes = [None if shared else 0 for shared in taps.shared]
    return jax.vmap(one, out_axes=(axes, axes), axis_size=len(problem.weights))(problem.columns)
