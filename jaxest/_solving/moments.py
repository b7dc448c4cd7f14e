"""The problem of the generalised method of moments: a quadratic form in the summed moments."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxest._arrays import Array
from jaxest._solving.problem import Axes, Columns, Problem, along
from jaxest._tracing.taps import is_affine


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MomentProblem(Problem):
    """Minimises |whitener @ sum_i w_i (g_i - centre)|^2 / 2, where the model gives a row's moments g."""

    whitener: Array = None
    centre: Array = None
    whitener_of: Callable[[Array, Array], Array] | None = None
    """From the rows' moments and weights, if the whitener is continuously updated."""

    @property
    def is_sum_of_squares(self) -> bool:
        return True

    @property
    def is_linear(self) -> bool:
        return self.chart is None and self.whitener_of is None and is_affine(self.model.program)

    @property
    def piece_length(self) -> None:
        return None

    def moments(self, x: Array, columns: Columns, present: Array) -> Array:
        return self.on_rows(self.model, x, columns, present) - present[:, None] * self.centre

    def _whitened(self, x: Array, present: Array) -> Array:
        moments = self.moments(x, self.columns, present)
        whitener = self.whitener if self.whitener_of is None else self.whitener_of(moments, self.weights)
        return whitener @ (self.weights @ moments)

    def terms(self, x: Array, present: Array) -> Array:
        """Each row's own quadratic form, which shows its size and whether it is finite."""
        whitened = self.moments(x, self.columns, present) @ self.whitener.T
        return self.total_weight * (whitened**2).sum(1) / 2

    def objective(self, x: Array, present: Array) -> Array:
        return (self._whitened(x, present) ** 2).sum() / 2 + self.added(x)

    def gradient(self, x: Array, columns: Columns, weights: Array, present: Array) -> tuple[Array, ...]:
        """Of the plain sum of the moments, which is finite if each moment's is."""
        return (jax.grad(lambda x: (weights @ self.moments(x, columns, present)).sum())(x),)

    def slopes(self, points: Array) -> tuple[Array, Array]:
        return jax.lax.map(lambda x: jax.value_and_grad(self.objective)(x, self.weights != 0), points)

    def _totals(self, x: Array) -> tuple[Array, Array, Array]:
        """After whitening: the summed moments, their k by m derivatives, and their summed outer products."""

        def block(columns: Columns, weights: Array) -> tuple[Array, Array, Array]:
            moments = self.moments(x, columns, weights != 0)
            whitened, slopes = moments @ self.whitener.T, self._jacobian(x, columns, weights).T
            return weights @ moments, slopes, jnp.tensordot(whitened * weights[:, None], whitened, (0, 0))

        total, slopes, spread = self.over_blocks(block, 5 * len(self.whitener))
        return self.whitener @ total, slopes, spread

    def _jacobian(self, x: Array, columns: Columns, weights: Array) -> Array:
        """Of the summed moments, after whitening. Neither way forms an n by m by k array."""
        if (taps := self.taps) is None:
            pull = jax.vjp(lambda x: self.moments(x, columns, weights != 0), x)[1]
            return jax.vmap(lambda row: pull(weights[:, None] * row))(self.whitener)[0]
        flat, to_x = jax.vjp(self.flat, x)

        def one(row: Columns) -> tuple[list[Array], list[Array]]:
            values = taps.values(self.model, flat, row)
            return jax.jacfwd(lambda values: taps.term(self.model, values, row))(values), taps.slopes(
                self.model, flat, row
            )

        pairs = zip(*jax.vmap(one, axis_size=len(weights))(self.counted(columns, weights != 0)))
        parts = [
            jnp.tensordot((change * weights[:, None]) @ self.whitener.T, slope, (0, 0))
            for change, slope in pairs
        ]
        return jax.vmap(to_x)(sum(parts))[0]

    def sums(self, x: Array, basis: Array, axes: Axes | None = None) -> tuple[Array, ...]:
        total, raw, spread = self._totals(x)
        slopes = basis.T @ raw
        if self.is_linear:
            value, gradient, hessian = total @ total / 2, raw @ total, slopes @ slopes.T
        elif self.whitener_of is None:
            pull = total @ self.whitener

            def block(columns: Columns, weights: Array) -> tuple[Array, Array]:
                def pulled(x: Array) -> Array:
                    return (weights * (self.moments(x, columns, weights != 0) * pull).sum(1)).sum()

                return along(jax.grad(pulled), x, basis)

            value, (gradient, bends) = total @ total / 2, self.over_blocks(block, len(x) * len(total))
            hessian = bends @ basis + slopes @ slopes.T
        else:
            objective = jax.value_and_grad(lambda x: (self._whitened(x, self.weights != 0) ** 2).sum() / 2)
            (value, gradient), (_, bends) = along(objective, x, basis)
            hessian = bends @ basis
        n = self.total_weight
        return value, n * spread.trace() / 2, gradient, hessian, slopes @ spread @ slopes.T

    def normal_equations(self, x: Array, basis: Array) -> Array:
        if self.whitener_of is None:
            total, slopes, _ = self._totals(x)
            both = jnp.vstack([total, basis.T @ slopes])
        else:
            both = jnp.vstack(along(lambda x: self._whitened(x, self.weights != 0), x, basis))
        return both @ both.T

    def scores(self, x: Array, basis: Array) -> Array:
        """-G' W g for each row's moments g, with the Jacobian G of their sum."""
        slopes = basis.T @ self._totals(x)[1]
        return -self.moments(x, self.columns, self.weights != 0) @ (slopes @ self.whitener).T


@jax.jit
def row_moments(problem: MomentProblem, x: Array) -> Array:
    return problem.moments(x, problem.columns, problem.weights != 0)
