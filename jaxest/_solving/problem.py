"""A weighted sum of terms to minimise over a box."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, to_host
from jaxest._tracing import devices
from jaxest._tracing.blocks import block_length, on_cpu, sum_blocks
from jaxest._tracing.capture import Captured, programs_in
from jaxest._tracing.streams import Pieces, Stream
from jaxest._tracing.taps import Taps, is_affine, scores_and_hessian, tap_derivatives, usable_taps

Columns = tuple[Array, ...]

_LONG = 2**14


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Axes:
    """In place of a basis: the coordinates themselves, which spares a product with every row.

    Only the diagonal of the scores' outer product is then sure to be filled.
    """

    places: Array | None = None
    """None for all the coordinates."""

    def own(self, values: Array) -> Array:
        return values if self.places is None else values[..., self.places]

    def basis(self, size: int) -> Array:
        return np.eye(size) if self.places is None else 1.0 * (np.arange(size)[:, None] == self.places)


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
    takes_weights: bool = dataclasses.field(default=False, metadata={"static": True})
    """`model(flat, *columns, weights)` then gives the total, and a term is its derivative in a weight."""
    extra: Callable[[Array], Array] | None = None
    """A term of the flat parameters that is added once."""
    shares_extra: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether it is added for each unit of weight instead, as a penalty on a mean is."""
    spring: Callable[[Array], Array] | None = None
    """A penalty on the flat parameters that imposes a restriction."""
    residual: Captured | None = None
    """If a term is half a square: its root, with the model's arguments."""
    joint: Captured | None = None
    """If a term is a mixture: each state's log density, with the model's arguments."""
    breadth: int = dataclasses.field(default=0, metadata={"static": True})
    """If the terms have rows of their own: about how many numbers they hold for one derivative."""
    stream: Stream | None = None

    @property
    def may_have_kinks(self) -> bool:
        return any(program.may_have_kinks for program in programs_in(self.model, self.extra, self.spring))

    @property
    def is_plain(self) -> bool:
        """Whether an eager search should try plain Newton steps first."""
        return self.per_row and self.joint is None and not self.may_have_kinks

    @property
    def is_long(self) -> bool:
        """Whether a pass takes long enough to be worth compiling with care."""
        return self.per_row and len(self.weights) >= _LONG

    @property
    def piece_length(self) -> int | None:
        """If the rows are many, and their terms add up: how many to take at a time."""
        length = _LONG * (2 if len(self.lower) <= 64 else -(-len(self.lower) // 200))
        return length if self.per_row and len(self.weights) >= max(4 * length, 8 * _LONG) else None

    @property
    def pieces(self) -> Pieces | None:
        """On a CPU they put all the cores to work, and let any number of rows share one compiled pass."""
        if self.stream is None and (length := self.piece_length) and on_cpu():
            return Pieces(to_host(self.columns), length)
        return self.stream

    @property
    def is_sum_of_squares(self) -> bool:
        return self.residual is not None

    @property
    def is_linear(self) -> bool:
        """Whether it is a sum of squares of affine functions, with nothing added."""
        is_bare = self.chart is None and self.extra is None and self.spring is None
        return is_bare and self.residual is not None and is_affine(self.residual.program)

    def resident_if_possible(self) -> Self:
        """For work that makes many passes, and needs a few times the data's size."""
        if self.stream is None or self.stream.size > devices.memory() // 8:
            return self
        return dataclasses.replace(self, columns=jax.device_put(self.columns), stream=None)

    def flat(self, x: Array) -> Array:
        return x if self.chart is None else self.chart(x)

    def reweighted(self, weights: Array) -> Self:
        return dataclasses.replace(self, weights=weights, total_weight=weights.sum(), may_skip_rows=True)

    def counted(self, columns: Columns, present: Array) -> Columns:
        """With a present row in place of each other one. Masking a term leaves 0 * NaN in its gradient."""
        return tuple(_stand_in(column, present) for column in columns) if self.may_skip_rows else columns

    def on_rows(self, fn: Captured, x: Array, columns: Columns, present: Array) -> Array:
        """`fn` of each row. A row that is not present gives 0, whatever its data hold."""
        flat = self.flat(x)
        if self.per_row:
            values = jax.vmap(lambda row: fn(flat, *row), axis_size=len(present))(
                self.counted(columns, present)
            )
        else:
            values = fn(flat, *columns)
        return jnp.where(present, values.T, 0.0).T if self.may_skip_rows else values

    def total_and_terms(
        self, x: Array, columns: Columns, weights: Array, present: Array
    ) -> tuple[Array, Array]:
        """The weighted sum to minimise over these rows, and its terms."""
        if self.takes_weights:
            total, terms = jax.value_and_grad(lambda w: self.model(self.flat(x), *columns, w))(weights)
            terms = jnp.where(present, terms, 0.0)
            return (-total, -terms) if self.is_likelihood else (total, terms)
        terms = self.on_rows(self.model, x, columns, present)
        terms = -terms if self.is_likelihood else terms
        return (weights * terms).sum(), terms

    def terms(self, x: Array, present: Array) -> Array:
        return self.total_and_terms(x, self.columns, self.weights, present)[1]

    def added(self, x: Array) -> Array:
        """The part of the objective that belongs to no row."""
        flat, added = self.flat(x), jnp.zeros(())
        if self.extra is not None:
            extra = self.extra(flat) * (self.total_weight if self.shares_extra else 1.0)
            added += -extra if self.is_likelihood else extra
        return added if self.spring is None else added + self.spring(flat)

    def objective(self, x: Array, present: Array) -> Array:
        return self.total_and_terms(x, self.columns, self.weights, present)[0] + self.added(x)

    def gradient(self, x: Array, columns: Columns, weights: Array, present: Array) -> tuple[Array, ...]:
        """The gradient of the weighted sum over these rows, that sum, and its terms."""
        (total, terms), gradient = jax.value_and_grad(self.total_and_terms, has_aux=True)(
            x, columns, weights, present
        )
        return gradient, total, terms

    def over_blocks(self, fn: Callable[[Columns, Array], tuple], width: int) -> tuple:
        """The sums of `fn(columns, weights)` over blocks of rows, for about `width` numbers a row."""

        def block(columns: Columns, weights: Array) -> tuple:
            sums = fn(columns, weights)
            # A block in which no row is present has no row to stand in, so its sums may be NaN.
            return tuple(jnp.where(weights.any(), part, 0.0) for part in sums) if self.may_skip_rows else sums

        return sum_blocks(block, self.columns, self.weights, self.rows_in_block(width))

    def rows_in_block(self, width: int) -> int:
        """All of them if they are few, since a loop takes as long to compile as its body."""
        n = len(self.weights)
        return max(block_length(4 * width), 512) if self.per_row and n > 6 * block_length(width) else n

    @property
    def taps(self) -> Taps | None:
        return usable_taps(self.model.program) if self.per_row and isinstance(self.model, Captured) else None

    @property
    def has_one_tap(self) -> bool:
        return (taps := self.taps) is not None and len(taps.shared) == 1

    def sums(self, x: Array, basis: Array, axes: Axes | None = None) -> tuple[Array, ...]:
        """The fields of an `Evaluation`, without `added`. `axes` says that the basis is theirs."""
        axes, taps = axes if self.chart is None else None, self.taps
        if taps is not None and (axes is not None or 2 * len(taps.shared) <= basis.shape[1]):
            return self._tapped_sums(taps, x, basis, axes)

        def block(columns: Columns, weights: Array) -> tuple[Array, ...]:
            (gradient, total, terms), (bends, _, scores) = along(
                lambda x: self.gradient(x, columns, weights, weights != 0), x, basis, self.breadth
            )
            return total, (weights * jnp.abs(terms)).sum(), gradient, bends, (scores * weights) @ scores.T

        value, magnitude, gradient, bends, outer = self.over_blocks(block, len(x))
        return value, magnitude, gradient, bends @ basis, outer

    def _tapped_sums(self, taps: Taps, x: Array, basis: Array, axes: Axes | None) -> tuple[Array, ...]:
        """The model is differentiated in its taps alone, whatever the number of parameters."""
        flat, turned = (x, basis.T) if self.chart is None else along(self.chart, x, basis)

        def block(columns: Columns, weights: Array) -> tuple[Array, ...]:
            n, columns = len(weights), self.counted(columns, weights != 0)
            tapped = functools.partial(taps.by_row, self.model, columns=columns, n=n)
            values, pull_back = jax.vjp(tapped, flat)
            if axes is None:
                loadings = [own.T for own in along(tapped, flat, turned.T)[1]]
            else:
                loadings = [*map(axes.own, taps.slopes_by_row(self.model, flat, columns, n))]
            terms, *rest = derivatives = self.tap_derivatives(taps, n)(values, columns)
            scores, hessian = scores_and_hessian(derivatives, [*map(jnp.atleast_2d, loadings)], weights)
            pulls = [weights @ own if shared else weights * own for own, shared in zip(rest, taps.shared)]
            outer = (scores.T * weights) @ scores if axes is None else jnp.diag(weights @ scores**2)
            return weights @ terms, weights @ abs(terms), pull_back(pulls)[0], hessian, outer

        value, magnitude, gradient, hessian, outer = self.over_blocks(block, len(x))
        if self.chart is not None:
            gradient, bends = along(lambda x, pull=gradient: jax.vjp(self.flat, x)[1](pull)[0], x, basis)
            hessian += bends @ basis
        return value, magnitude, gradient, hessian, outer

    def tap_derivatives(self, taps: Taps, n: int) -> Callable[[list[Array], Columns], list[Array]]:
        """From the taps' values and the columns of n rows, to the terms to minimise and their derivatives."""

        def one(values: list[Array], row: Columns) -> list[Array]:
            sign = -1.0 if self.is_likelihood else 1.0
            return tap_derivatives(lambda values: sign * taps.term(self.model, values, row), values)

        return jax.vmap(one, (taps.axes, 0), axis_size=n)

    def evaluated(self, x: Array, directions: Array | Axes) -> "Evaluation":
        axes = directions if isinstance(directions, Axes) else None
        basis = directions if axes is None else axes.basis(len(x))
        value, magnitude, gradient, hessian, outer = self.sums(x, basis, axes)
        if self.extra is not None or self.spring is not None:
            (added, pull), (_, stiffness) = along(jax.value_and_grad(self.added), x, basis)
            value, magnitude = value + added, magnitude + abs(added)
            gradient, hessian = gradient + pull, hessian + stiffness @ basis
        return Evaluation(value, magnitude, gradient, (hessian + hessian.T) / 2, outer)

    def slopes(self, points: Array) -> tuple[Array, Array]:
        """The objective and its gradient at each row of `points`."""

        def block(columns: Columns, weights: Array) -> tuple[Array, Array]:
            gradients, totals, _ = jax.vmap(lambda x: self.gradient(x, columns, weights, weights != 0))(
                points
            )
            return totals, gradients

        sums = self.over_blocks(block, max(4 * len(points), points.shape[1]))
        return jax.tree.map(jnp.add, sums, jax.vmap(jax.value_and_grad(self.added))(points))

    def normal_equations(self, x: Array, basis: Array) -> Array:
        """For a sum of squares with residuals r and their Jacobian J along the basis: [r J]' [r J]."""
        assert self.residual is not None
        residuals = functools.partial(self.on_rows, self.residual)

        def block(columns: Columns, weights: Array) -> tuple[Array]:
            both = jnp.vstack(along(lambda x: residuals(x, columns, weights != 0), x, basis))
            return ((both * weights) @ both.T,)

        return self.over_blocks(block, len(x))[0]

    def scores(self, x: Array, basis: Array) -> Array:
        def terms(x: Array) -> Array:
            own, is_shared = self.terms(x, present := self.weights != 0), self.shares_extra
            return own + present * self.added(x) / self.total_weight if is_shared else own

        return -along(terms, x, basis, self.breadth)[1].T


def along(fn: Callable, x: Array, basis: Array, breadth: int = 0) -> tuple:
    """`fn(x)`, and its derivatives along the columns of `basis` on a new first axis.

    They are taken in turn if each holds many numbers: its `breadth`.
    """
    if breadth > block_length(1) and basis.shape[1] > 1:
        value, linear = jax.linearize(fn, x)
        return value, jax.lax.map(linear, basis.T)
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
