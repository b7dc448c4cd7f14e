"""Linear taps: the few linear predictors through which a row's term sees the parameters.

With taps t = A theta + b, the Hessian is a sum of A' D A, where D holds derivatives in a few scalars.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxest._arrays import Array
from jaxest._tracing.capture import Captured, Program
from jaxest._tracing.jaxprs import aval, moved_by, needed_for, run, variables
from jaxest._tracing.linearity import linear_ends
from jaxest._tracing.modes import available_mode

_MOST_TAPS = 8


@dataclasses.dataclass(frozen=True)
class Taps:
    """A cut through a program of (parameters, *row), as a list of scalars."""

    cut: tuple[Var, ...]
    shared: tuple[bool, ...]
    """For each scalar, whether it is the same in every row."""

    @property
    def axes(self) -> list[int | None]:
        """The scalars' axes under a vmap over the rows."""
        return [None if shared else 0 for shared in self.shared]

    def values(self, model: Captured, flat: Array, row: Sequence[Array]) -> list[Array]:
        jaxpr = model.program.closed.jaxpr
        arrays = run(needed_for(jaxpr.eqns, self.cut), _inputs(model, flat, row), self.cut)
        return [scalar for array in arrays for scalar in (jnp.ravel(array) if array.shape else [array])]

    def by_row(self, model: Captured, flat: Array, columns: Sequence[Array], n: int) -> list[Array]:
        """`values` of n rows. A shared scalar has no axis for them."""
        return jax.vmap(lambda row: self.values(model, flat, row), out_axes=self.axes, axis_size=n)(columns)

    def slopes(self, model: Captured, flat: Array, row: Sequence[Array]) -> list[Array]:
        """Each scalar's gradient in the parameters."""
        return [jax.grad(lambda x, a=a: self.values(model, x, row)[a])(flat) for a in range(len(self.shared))]

    def slopes_by_row(self, model: Captured, flat: Array, columns: Sequence[Array], n: int) -> list[Array]:
        return jax.vmap(lambda row: self.slopes(model, flat, row), out_axes=self.axes, axis_size=n)(columns)

    def term(self, model: Captured, values: Sequence[Array], row: Sequence[Array]) -> Array:
        jaxpr, scalars = model.program.closed.jaxpr, iter(values)
        known = _inputs(model, None, row)
        for var in self.cut:
            parts = [next(scalars) for _ in range(_size(var))]
            known[var] = jnp.array(parts, float).reshape(aval(var).shape) if aval(var).shape else parts[0]
        return run(needed_for(jaxpr.eqns, jaxpr.outvars, self.cut), known, jaxpr.outvars)[0]


def _inputs(model: Captured, flat: Array, row: Sequence[Array]) -> dict[Var, Array]:
    closed = model.program.closed
    names = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
    return dict(zip(names, [*closed.consts, *model.closure, flat, *row], strict=True))


def tap_derivatives(term: Callable[[list[Array]], Array], values: list[Array]) -> list[Array]:
    """The term, its first derivatives, then its second ones for the pairs a <= b."""

    def bends(a: int) -> list[Array]:
        # One tap at a time, so that no arithmetic is spent on zero tangents for the others.
        def slopes(value: Array) -> list[Array]:
            return jax.grad(term)([*values[:a], value, *values[a + 1 :]])[a:]

        return jax.jvp(slopes, (values[a],), (jnp.ones(()),))[1]

    value, firsts = jax.value_and_grad(term)(values)
    return [value, *firsts, *(bend for a in range(len(values)) for bend in bends(a))]


def scores_and_hessian(
    derivatives: list[Array], loadings: list[Array], weights: Array
) -> tuple[Array, Array]:
    """From `tap_derivatives` by row, and each tap's n by k slopes, which are 1 by k if it is shared."""
    count = len(loadings)
    bends = dict(zip(itertools.combinations_with_replacement(range(count), 2), derivatives[1 + count :]))
    hessian: Array = 0.0
    for a, own in enumerate(loadings):
        # The pairs above the diagonal count twice, for their mirror images.
        others = [b for b in range(count) if b == a or (len(loadings[b]), b) < (len(own), a)]
        bent = sum(
            (1 if a == b else 2) * weights * bends[min(a, b), max(a, b)] * loadings[b].T for b in others
        )
        hessian += (bent if len(own) > 1 else jnp.sum(bent, 1, keepdims=True)) @ own
    return sum(slope[:, None] * own for slope, own in zip(derivatives[1:], loadings)), (
        hessian + hessian.T
    ) / 2


def forward_tap_derivatives(term: Callable[[list[Array]], Array], values: list[Array]) -> list[Array]:
    """`tap_derivatives`, for a term that has no reverse mode. It is traced once."""
    first, second = np.triu_indices(len(values))

    def of_pair(u: Array, v: Array) -> tuple[Array, Array, Array]:
        (value, slope), (_, bend) = jax.jvp(lambda x: jax.jvp(term, (x,), (list(u),)), (values,), (list(v),))
        return value, slope, bend

    value, slopes, bends = jax.vmap(of_pair)(*np.eye(len(values))[[first, second]])
    return [value[0], *slopes[first == second], *bends]


@functools.lru_cache(maxsize=256)
def usable_taps(program: Program) -> Taps | None:
    """The taps, if they are few and both modes of differentiation apply."""
    if available_mode(program.primitives):
        return None
    taps = _find_taps(program)
    return taps if 0 < len(taps.shared) <= _MOST_TAPS else None


@functools.lru_cache(maxsize=256)
def is_affine(program: Program) -> bool:
    """In the parameters."""
    return not _affine_part(program)[0]


def _affine_part(program: Program) -> tuple[list[JaxprEqn], dict[Var, bool], set[Var]]:
    """The equations at which it ends, its variables, and all the variables that depend on the row."""
    jaxpr = program.closed.jaxpr
    parameters, *row = jaxpr.invars[program.closure_size :]
    affine, by_row, moving = {parameters: True}, set(row), moved_by(jaxpr, parameters)

    def carry(eqn: JaxprEqn) -> list[bool] | None:
        is_carried = all(var in affine for var in moving.intersection(variables(eqn.invars)))
        return [True] * len(eqn.outvars) if is_carried else None

    return list(linear_ends(needed_for(jaxpr.eqns, jaxpr.outvars), affine, by_row, carry)), affine, by_row


def _find_taps(program: Program) -> Taps:
    """A small set of variables, affine in the parameters, that every path to the output passes through."""
    jaxpr, (ends, affine, by_row) = program.closed.jaxpr, _affine_part(program)
    cut = {var: None for eqn in ends for var in variables(eqn.invars) if var in affine}
    cut.update((var, None) for var in variables(jaxpr.outvars) if var in affine)

    # Move the cut back wherever that does not widen it: y * eta and eta are one tap, not two.
    for eqn in reversed(needed_for(jaxpr.eqns, jaxpr.outvars)):
        outputs = [var for var in eqn.outvars if var in cut]
        parents = {var: None for var in variables(eqn.invars) if var in affine and var not in cut}
        if outputs and sum(map(_size, parents)) <= sum(map(_size, outputs)):
            cut = {var: None for var in cut if var not in outputs} | parents
    return Taps(tuple(cut), tuple(var not in by_row for var in cut for _ in range(_size(var))))


def _size(var: Var) -> int:
    return math.prod(aval(var).shape)
