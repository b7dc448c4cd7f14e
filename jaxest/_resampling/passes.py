"""One pass over the data for a block of replicates: each one's value, gradient and Hessian.

A replicate is at flat + factor @ z. Where the model has few linear taps, the block's gradients and Hessians
are matrix products with columns that all replicates share.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxest._arrays import Array, norm, to_host
from jaxest._inputs.charts import triangle_positions
from jaxest._solving.problem import Columns, Problem, along
from jaxest._tracing.blocks import block_length, on_cpu, sum_blocks
from jaxest._tracing.fast_math import with_fast_math
from jaxest._tracing.taps import Taps

Derivatives = tuple[Array, Array, Array]
"""Values, gradients and Hessians, with the replicates on the last axis."""


_MOST_CANCELLED = 30
"""How much larger than the Hessian its parts may be, for it to be summed in single precision."""


def prepare_pass(
    problem: Problem, flat: Array, factor: Array, unit: float | None
) -> "PlainPass | TappedPass":
    """Either is called with `z`, R by k or None for the estimate itself, and `weights`, R by n.

    If the Hessian in z is about `unit` times the identity, what only steers the steps may have five digits:
    the Hessians, and the gradients at the estimate.
    """
    problem = dataclasses.replace(problem, chart=None)
    taps = problem.taps
    return TappedPass.of(problem, taps, flat, factor, unit) if taps else PlainPass(problem, flat, factor)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PlainPass:
    problem: Problem
    flat: Array
    factor: Array

    def __call__(self, z: Array | None, weights: Array) -> Derivatives:
        problem = self.problem

        def block(rows: tuple[Columns, Array], weights: Array) -> Derivatives:
            (columns, present), weights = rows, weights.astype(float)

            def one(flat: Array, weights: Array) -> Derivatives:
                gradient = functools.partial(
                    problem.gradient, columns=columns, weights=weights, present=present
                )
                (slope, value, _), (bends, *_) = along(gradient, flat, self.factor, problem.breadth)
                return value, slope @ self.factor, bends @ self.factor

            flat = self.flat if z is None else self.flat + z @ self.factor.T
            return jax.vmap(one, (None if z is None else 0, 0), -1)(flat, weights)

        length = problem.rows_in_block(len(weights) * self.factor.shape[1])
        return sum_blocks(with_fast_math(block), (problem.columns, problem.weights != 0), weights, length)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TappedPass:
    """Tap a is centres[a] + loadings[a] @ mixings[a] @ z. A shared tap has no loadings."""

    problem: Problem
    centres: list[Array]
    loadings: list[Array | None]
    mixings: list[Array]
    at_estimate: list[Array]
    """Each row's term and its derivatives in the taps, in the order of `tap_derivatives`."""
    sizes: Array
    """The largest of each of those. With loadings up to 1, it keeps any units within single precision."""
    taps: Taps = dataclasses.field(metadata={"static": True})
    rough: type = dataclasses.field(metadata={"static": True})
    """The type of the sums that only steer the steps."""

    @classmethod
    def of(cls, problem: Problem, taps: Taps, flat: Array, factor: Array, unit: float | None) -> "TappedPass":
        centres, slopes, at_estimate = _linearise_taps(problem, flat, taps)
        loadings, mixings, reaches = map(list, zip(*(_along(slope, factor) for slope in to_host(slopes))))
        magnitudes = [abs(derivative) for derivative in to_host(at_estimate)]
        pairs = zip(itertools.combinations_with_replacement(reaches, 2), magnitudes[1 + len(reaches) :])
        parts = sum(to_host(problem.weights) @ (left * right * bends) for (left, right), bends in pairs)
        is_safe = unit is not None and on_cpu() and parts < _MOST_CANCELLED * unit * factor.shape[1]
        sizes, rough = np.array([own.max() or 1.0 for own in magnitudes]), np.float32 if is_safe else float
        return cls(problem, centres, loadings, mixings, at_estimate, sizes, taps, rough)

    def __call__(self, z: Array | None, weights: Array) -> Derivatives:
        # A block of rows holds a few numbers for each replicate, and the products of its loadings.
        products = sum(map(len, self.mixings)) ** 2 // 2
        length = max(block_length(max(2 * min(len(weights), 64), products // 8)), 64)
        if z is None:
            sums = sum_blocks(self._sums_at_estimate, (self.at_estimate, self.loadings), weights, length)
        else:
            centres = [None if shared else centre for shared, centre in zip(self.taps.shared, self.centres)]
            block = functools.partial(self._sums_at, [z @ mixing.T for mixing in self.mixings])
            sums = sum_blocks(block, (self.problem.columns, centres, self.loadings), weights, length)
        return self._assembled([total * size for total, size in zip(sums, self.sizes)])

    def _sums_at(self, moves: list[Array], rows: tuple, weights: Array) -> list[Array]:
        columns, centres, loadings = rows
        turned = _turned(loadings)
        values = [
            self.centres[a] + move[:, 0] if loading is None else centres[a] + move @ loading
            for a, (move, loading) in enumerate(zip(moves, turned))
        ]
        # What depends on the row alone, or on the replicate alone, is computed once for it.
        by_row = self.problem.tap_derivatives(self.taps, weights.shape[1])
        derivatives = with_fast_math(jax.vmap(by_row, (0, None)))(values, columns)
        weighted = [
            jnp.where(weights != 0, weights * d * s, 0.0) for d, s in zip(derivatives, 1 / self.sizes)
        ]
        # Each product has the layout in which a CPU takes it fastest.
        exact = [
            part.sum(1)[None] if own is None else (part @ own).T
            for part, own in zip(weighted, [None, *loadings])
        ]
        return exact + [
            part.sum(1)[None] if own is None else (own @ part.astype(self.rough).T).astype(float)
            for part, own in zip(weighted[len(exact) :], _products(turned, self.rough))
        ]

    def _sums_at_estimate(self, rows: tuple[list[Array], list[Array | None]], weights: Array) -> list[Array]:
        (terms, *derivatives), turned = [d * s for d, s in zip(rows[0], 1 / self.sizes)], _turned(rows[1])
        columns = [
            d.astype(self.rough)
            * (np.ones((1, 1), self.rough) if basis is None else basis.astype(self.rough))
            for d, basis in zip(derivatives, [*turned, *_products(turned, self.rough)])
        ]
        sums = (jnp.concatenate(columns) @ weights.astype(self.rough).T).astype(float)
        return [
            (weights * terms).sum(1)[None],
            *jnp.split(sums, np.cumsum([len(part) for part in columns])[:-1]),
        ]

    def _assembled(self, sums: list[Array]) -> Derivatives:
        """From the sums for each tap and pair of taps to the derivatives in z."""
        count, sizes = len(self.mixings), [len(mixing) for mixing in self.mixings]
        parts = {}
        for (a, b), bend in zip(itertools.combinations_with_replacement(range(count), 2), sums[1 + count :]):
            parts[a, b] = (
                bend[triangle_positions(sizes[a])] if a == b else bend.reshape(sizes[a], sizes[b], -1)
            )
            parts[b, a] = parts[a, b].swapaxes(0, 1)
        full = jnp.concatenate(
            [jnp.concatenate([parts[a, b] for b in range(count)], 1) for a in range(count)]
        )
        mixing = jnp.concatenate(self.mixings)
        half = jnp.tensordot(mixing.T, full, 1).swapaxes(0, 1)
        return sums[0][0], mixing.T @ jnp.concatenate(sums[1 : 1 + count]), jnp.tensordot(mixing.T, half, 1)


def _along(slopes: Array, factor: Array) -> tuple[Array | None, Array, Array]:
    """A tap's loadings and mixing, and the length of its slope in z in each row."""
    if slopes.ndim == 1:
        return None, slopes[None] @ factor, norm(slopes @ factor)
    # A tap spans only its own parameters. Whitening them keeps the products well conditioned.
    own = slopes.any(0)
    own[0] |= not own.any()
    directions, triangle = np.linalg.qr(factor[own].T)
    loadings = (slopes if own.all() else slopes[:, own]) @ triangle.T
    reaches = np.einsum("ij,ij->i", loadings, loadings) ** 0.5
    loadings /= (largest := reaches.max() or 1.0)
    return loadings, directions.T * largest, reaches


def _turned(loadings: list[Array | None]) -> list[Array | None]:
    """With the rows last. Without the barrier, XLA turns them again for each use."""
    return lax.optimization_barrier([None if loading is None else loading.T for loading in loadings])


def _products(turned: list[Array | None], dtype: type) -> list[Array | None]:
    """What each second derivative is summed against. None stands for 1."""
    products = []
    cast = [None if loading is None else loading.astype(dtype) for loading in turned]
    for left, right in itertools.combinations_with_replacement(cast, 2):
        if left is None or right is None:
            products.append(right if left is None else left)
        elif left is right:
            rows, columns = np.tril_indices(len(left))
            products.append(left[rows] * left[columns])
        else:
            products.append((left[:, None] * right).reshape(-1, left.shape[1]))
    return products


@functools.partial(jax.jit, static_argnames="taps")
def _linearise_taps(problem: Problem, flat: Array, taps: Taps) -> tuple[list[Array], ...]:
    """The taps at the estimate, their slopes in the parameters, and each row's derivatives in them."""
    n, present = len(problem.weights), problem.weights != 0
    centres, slopes = (
        fn(problem.model, flat, problem.columns, n) for fn in (taps.by_row, taps.slopes_by_row)
    )
    slopes = [slope if slope.ndim == 1 else jnp.where(present[:, None], slope, 0.0) for slope in slopes]
    derivatives = with_fast_math(problem.tap_derivatives(taps, n))(centres, problem.columns)
    return centres, slopes, [jnp.where(present, derivative, 0.0) for derivative in derivatives]
