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

from jaxest._arrays import Array, to_host
from jaxest._inputs.charts import triangle_positions
from jaxest._solving.problem import Columns, Problem, along
from jaxest._tracing.blocks import block_length, sum_blocks
from jaxest._tracing.fast_math import with_fast_math
from jaxest._tracing.taps import Taps, usable_taps

Derivatives = tuple[Array, Array, Array]
"""Values, gradients and Hessians, with the replicates on the last axis."""


def prepare_pass(problem: Problem, flat: Array, factor: Array) -> "PlainPass | TappedPass":
    """Either is called with `z`, R by k or None for the estimate itself, and `weights`, R by n."""
    problem = dataclasses.replace(problem, chart=None)
    taps = usable_taps(problem.model.program) if problem.per_row else None
    return TappedPass.of(problem, taps, flat, factor) if taps else PlainPass(problem, flat, factor)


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
    taps: Taps = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, problem: Problem, taps: Taps, flat: Array, factor: Array) -> "TappedPass":
        centres, slopes, at_estimate = _linearise_taps(problem, flat, taps)
        loadings: list[Array | None] = []
        mixings = []
        for shared, slope in zip(taps.shared, to_host(slopes)):
            if shared:
                loadings.append(None)
                mixings.append(slope[None] @ factor)
                continue
            # A tap spans only its own parameters. Whitening them keeps the products well conditioned.
            own = slope.any(0)
            own[0] |= not own.any()
            directions, triangle = np.linalg.qr(factor[own].T)
            loadings.append((slope if own.all() else slope[:, own]) @ triangle.T)
            mixings.append(directions.T)
        return cls(problem, centres, loadings, mixings, at_estimate, taps)

    def __call__(self, z: Array | None, weights: Array) -> Derivatives:
        # A block of rows holds a few numbers for each replicate, and the products of its loadings.
        products = sum(map(len, self.mixings)) ** 2 // 2
        length = max(block_length(max(2 * min(len(weights), 64), products // 8)), 64)
        if z is None:
            sums = sum_blocks(_sums_at_estimate, (self.at_estimate, self.loadings), weights, length)
        else:
            centres = [None if shared else centre for shared, centre in zip(self.taps.shared, self.centres)]
            block = functools.partial(self._sums_at, [z @ mixing.T for mixing in self.mixings])
            sums = sum_blocks(block, (self.problem.columns, centres, self.loadings), weights, length)
        return self._assembled([total.T for total in sums])

    def _sums_at(self, moves: list[Array], rows: tuple, weights: Array) -> list[Array]:
        columns, centres, loadings = rows
        values = [
            self.centres[a] + move[:, 0] if loading is None else centres[a] + move @ loading.T
            for a, (move, loading) in enumerate(zip(moves, loadings))
        ]
        # What depends on the row alone, or on the replicate alone, is computed once for it.
        by_row = self.problem.tap_derivatives(self.taps, weights.shape[1])
        derivatives = with_fast_math(jax.vmap(by_row, (0, None)))(values, columns)
        weighted = [jnp.where(weights != 0, weights * derivative, 0.0) for derivative in derivatives]
        pairs = zip(weighted, _bases(loadings))
        return [part.sum(1, keepdims=True) if basis is None else part @ basis.T for part, basis in pairs]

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


def _sums_at_estimate(rows: tuple[list[Array], list[Array | None]], weights: Array) -> list[Array]:
    derivatives, loadings = rows
    columns = [d[None] if basis is None else d * basis for d, basis in zip(derivatives, _bases(loadings))]
    return jnp.split(weights @ jnp.concatenate(columns).T, np.cumsum([len(part) for part in columns])[:-1], 1)


def _bases(loadings: list[Array | None]) -> list[Array | None]:
    """What each derivative is summed against, with the rows last: 1, loadings, or products of two."""
    turned = [None if loading is None else loading.T for loading in loadings]
    products = []
    for left, right in itertools.combinations_with_replacement(turned, 2):
        if left is None or right is None:
            products.append(right if left is None else left)
        elif left is right:
            rows, columns = np.tril_indices(len(left))
            products.append(left[rows] * left[columns])
        else:
            products.append((left[:, None] * right).reshape(-1, left.shape[1]))
    return [None, *turned, *products]


@functools.partial(jax.jit, static_argnames="taps")
def _linearise_taps(problem: Problem, flat: Array, taps: Taps) -> tuple[list[Array], ...]:
    """The taps at the estimate, their slopes in the parameters, and each row's derivatives in them."""

    def one(row: Columns) -> tuple[list[Array], list[Array]]:
        return taps.values(problem.model, flat, row), taps.slopes(problem.model, flat, row)

    n, present = len(problem.weights), problem.weights != 0
    centres, slopes = jax.vmap(one, out_axes=(taps.axes, taps.axes), axis_size=n)(problem.columns)
    slopes = [slope if slope.ndim == 1 else jnp.where(present[:, None], slope, 0.0) for slope in slopes]
    derivatives = with_fast_math(problem.tap_derivatives(taps, n))(centres, problem.columns)
    return centres, slopes, [jnp.where(present, derivative, 0.0) for derivative in derivatives]
