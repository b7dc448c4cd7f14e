"""Jeffreys' prior: half the log determinant of the information, which follows the rows and their weights."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxest._arrays import Array, equilibrated
from jaxest._inference.laws import MASS_TOLERANCE, Density, Law, second_derivatives
from jaxest._inference.supports import Interval
from jaxest._solving.problem import Columns, Problem
from jaxest._tracing.capture import Captured
from jaxest._tracing.jaxprs import moved_by
from jaxest._tracing.modes import in_both_modes
from jaxest._tracing.taps import Taps

_LEAST_WEIGHT = 1e-20


@jax.jit
def log_jeffreys(
    problem: Problem, law: Law | None, basis: Array, flat: Array, columns: Columns, weights: Array
) -> Array:
    """Of the information along `basis`: the expected one, or the observed if there is no `law`."""
    present = weights > _LEAST_WEIGHT
    taps = problem.taps
    if taps is not None and (law is None or _ignores_response(problem, law, taps)):
        information = _through_taps(
            problem, law, taps, basis, flat, problem.counted(columns, present), weights
        )
    elif law is None:
        information = second_derivatives(
            lambda x: problem.total_and_terms(x, columns, weights, present)[0], flat, basis
        )
    else:
        each = jax.vmap(lambda row: _expected(problem, law, flat, basis, row))(
            problem.counted(columns, present)
        )
        information = jnp.tensordot(weights, each, 1)
    scale = jax.lax.stop_gradient(information.diagonal()) ** 0.5
    return jnp.log(jnp.linalg.cholesky(information / scale / scale[:, None]).diagonal() * scale).sum()


def _ignores_response(problem: Problem, law: Law, taps: Taps) -> bool:
    """Whether the taps stay as they are while the response runs over its support."""
    if not isinstance(law, Density) or law.support == Interval(0.0, 1.0):  # a beta's is taken in closed form
        return False
    program = problem.model.program
    response = program.closed.jaxpr.invars[program.closure_size + 1 + law.position]
    return moved_by(program.closed.jaxpr, response).isdisjoint(taps.cut)


def _through_taps(
    problem: Problem, law: Law | None, taps: Taps, basis: Array, flat: Array, columns: Columns, weights: Array
) -> Array:
    """A row's information is A' M A, with M in a few scalars."""
    eye = jnp.eye(len(taps.shared))
    in_taps = dataclasses.replace(problem, model=Partial(_TapTerm(taps), problem.model))  # type: ignore[arg-type]

    def one(row: Columns) -> tuple[Array, Array]:
        values = jnp.stack(taps.values(problem.model, flat, row))
        if isinstance(law, Density):
            own = _expected(in_taps, dataclasses.replace(law, distribution=None), values, eye, row)
        else:
            own = -second_derivatives(lambda values: in_taps.model(values, *row), values, eye)
        return own, jnp.stack(taps.slopes(problem.model, flat, row)) @ basis

    each, loadings = jax.vmap(one, axis_size=len(weights))(columns)
    weighted = (each[..., None] * loadings[:, None]).sum(2) * weights[:, None, None]
    return jnp.tensordot(loadings, weighted, ((0, 1), (0, 1))) + _along_the_void(loadings, weights)


def _along_the_void(loadings: Array, weights: Array) -> Array:
    """A constant information for the directions that no row sees, as when a replicate lacks a level."""
    live = jax.lax.stop_gradient(loadings * (weights > _LEAST_WEIGHT)[:, None, None])
    gram, scale = equilibrated(jnp.tensordot(live, live, ((0, 1), (0, 1))))
    values, vectors = jnp.linalg.eigh(gram)
    void = vectors * (values < 1e-14) * scale[:, None]
    return void @ void.T


@dataclasses.dataclass(frozen=True)
class _TapTerm:
    taps: Taps

    def __call__(self, model: Captured, values: Array, *row: Array) -> Array:
        return self.taps.term(model, list(values), row)


def _expected(problem: Problem, law: Law, x: Array, basis: Array, row: Columns) -> Array:
    """The sum over the support is a loop, which has only a forward mode."""

    def information(problem: Problem, law: Law, *rest: Array) -> Array:
        matrix, mass = law.information(problem, *rest)
        return matrix * jnp.where(abs(mass - 1) < MASS_TOLERANCE, 1.0, jnp.nan)

    bare = dataclasses.replace(problem, columns=(), weights=None)
    return in_both_modes(information, jax.jacfwd)(bare, law, x, basis, row)
