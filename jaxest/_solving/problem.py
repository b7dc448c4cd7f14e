"""A weighted sum of terms to minimise over a box, and the passes over its data."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxest._arrays import Array, to_host
from jaxest._tracing.blocks import block_length, sum_blocks
from jaxest._tracing.capture import Captured

Columns = tuple[Array, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    model: Captured
    """`model(flat, *row)` gives one term, or `model(flat, *columns)` all of them."""
    chart: Captured | None
    """From the solver's coordinates to the flat parameters, where the two differ."""
    columns: Columns
    weights: Array
    total_weight: Array
    lower: Array
    upper: Array
    per_row: bool = dataclasses.field(metadata={"static": True})
    is_likelihood: bool = dataclasses.field(metadata={"static": True})
    """The model is then maximised, and its Hessian sets the scale of the standard errors."""
    may_skip_rows: bool = dataclasses.field(metadata={"static": True})
    """Whether a weight may be zero."""

    def flat(self, x: Array) -> Array:
        return x if self.chart is None else self.chart(x)

    def terms(self, x: Array, columns: Columns, present: Array) -> Array:
        """The terms to minimise. A row that is not present gives 0, whatever its data hold."""
        flat = self.flat(x)
        if self.per_row:
            if self.may_skip_rows:  # masking the term alone would leave 0 * NaN in its gradient
                columns = tuple(_stand_in(column, present) for column in columns)
            terms = jax.vmap(lambda row: self.model(flat, *row), axis_size=len(present))(columns)
        else:
            terms = self.model(flat, *columns)
        terms = -terms if self.is_likelihood else terms
        return jnp.where(present, terms, 0.0) if self.may_skip_rows else terms

    def gradient(self, x: Array, columns: Columns, weights: Array, present: Array) -> tuple[Array, Array]:
        """The gradient of the weighted sum, and the terms."""

        def total(x: Array) -> tuple[Array, Array]:
            terms = self.terms(x, columns, present)
            return (weights * terms).sum(), terms

        return jax.grad(total, has_aux=True)(x)

    def unless_empty(self, weights: Array, sums: tuple) -> tuple:
        """A block in which no row is present has no row to stand in, so its sums may be NaN."""
        return tuple(jnp.where(weights.any(), part, 0.0) for part in sums) if self.may_skip_rows else sums

    def rows_in_block(self, width: int) -> int:
        return max(4 * block_length(width), 256) if self.per_row else len(self.weights)


def along(fn: Callable, x: Array, basis: Array) -> tuple:
    """`fn(x)`, and its derivatives along the columns of `basis` on a new first axis."""
    return jax.vmap(lambda v: jax.jvp(fn, (x,), (v,)), in_axes=1, out_axes=(None, 0))(basis)


def _stand_in(column: Array, present: Array) -> Array:
    return jnp.where(present.reshape(-1, *[1] * (column.ndim - 1)), column, column[present.argmax()])


class Evaluation(NamedTuple):
    value: Array
    magnitude: Array
    """The weighted sum of the terms' absolute values."""
    gradient: Array
    """In the solver's coordinates. The two matrices are in those of the basis."""
    hessian: Array
    outer: Array
    """The weighted sum of the outer products of the terms' gradients."""

    @property
    def is_finite(self) -> Array:
        return (
            abs(self.value) + abs(self.gradient).sum() + (abs(self.hessian) + abs(self.outer)).sum() < 1e300
        )


def evaluate(problem: Problem, x: Array, basis: Array) -> Evaluation:
    """One pass over the data. Differentiating along a whitened basis keeps collinear designs accurate."""
    packed, k = to_host(_packed_pass(problem, x, basis)), len(x)
    return Evaluation(packed[0, 0], packed[0, 1], packed[1, :k], packed[2 : k + 2, :k], packed[k + 2 :, :k])


@jax.jit
def _packed_pass(problem: Problem, x: Array, basis: Array) -> Array:
    def block(columns: Columns, weights: Array) -> tuple[Array, ...]:
        present = weights != 0
        (gradient, terms), (bends, scores) = along(
            lambda x: problem.gradient(x, columns, weights, present), x, basis
        )
        totals = jnp.stack([(weights * terms).sum(), (weights * jnp.abs(terms)).sum()])
        return problem.unless_empty(weights, (totals, gradient, bends, (scores * weights) @ scores.T))

    totals, gradient, bends, outer = sum_blocks(
        block, problem.columns, problem.weights, problem.rows_in_block(len(x))
    )
    hessian = bends @ basis
    # One array costs one transfer to the host.
    rest = jnp.concatenate([gradient[None], (hessian + hessian.T) / 2, outer])
    spare = max(0, 2 - len(x))
    return jnp.concatenate(
        [jnp.pad(totals, (0, len(x) + spare - 2))[None], jnp.pad(rest, ((0, 0), (0, spare)))]
    )


def scores(problem: Problem, x: Array, basis: Array) -> Array:
    """The n by k derivatives of each row's log-likelihood, or of minus its loss, along `basis`."""
    return to_host(_scores(problem, x, basis))


@jax.jit
def _scores(problem: Problem, x: Array, basis: Array) -> Array:
    return -along(lambda x: row_terms(problem, x), x, basis)[1].T


@jax.jit
def row_terms(problem: Problem, x: Array) -> Array:
    return problem.terms(x, problem.columns, problem.weights != 0)
