"""The solver under a transformation, differentiated by the implicit function theorem."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxest._arrays import Array
from jaxest._solving.gauss_newton import approach
from jaxest._solving.newton import Limits
from jaxest._solving.problem import Problem, along
from jaxest._solving.solve import solve_with_retries
from jaxest._solving.verdict import CONVERGED, Solution


@jax.jit
def solve_traced(problem: Problem, start: Array, limits: Limits) -> Solution:
    """`solve`, with derivatives of any order in the data, the weights and the model's closure."""
    frozen, start = lax.stop_gradient((problem, start))
    found = solve_with_retries(frozen, start, approach(frozen, start), limits)
    valid = (found.status == CONVERGED) & ~found.at_kink.any()
    root, k = jnp.nan_to_num(found.root), len(start)

    # A row of weight zero still has a derivative in its weight, unless its term is not finite.
    everyone = jnp.ones(len(problem.weights), bool)
    present = (problem.weights != 0) | jnp.isfinite(problem.terms(found.near, everyone))

    def gradient(z: Array) -> Array:
        value, slope = jax.value_and_grad(problem.objective)(found.near + root @ z, present)
        # At a kink the slope ignores the data, and JAX would take the derivative for zero without asking.
        return slope @ root + jnp.where(valid, 0.0, value)

    def hessian(z: Array) -> Array:
        return along(gradient, z, jnp.eye(k))[1]

    # `root` has a zero column for each coordinate on a bound. Unit curvature keeps those still.
    origin = jnp.zeros(k)
    filler = jnp.diag((root == 0).all(0).astype(float))

    def tangent_solve(linear: Callable, tangent: Array) -> Array:
        return solve_tangent(linear, tangent) * jnp.where(valid, 1.0, jnp.nan)

    z = lax.custom_root(lambda z: gradient(z) + filler @ z, origin, lambda _, z: z, tangent_solve)
    x, near = found.x + root @ z, found.near + root @ z
    refined = jax.scipy.linalg.solve_triangular(
        jnp.linalg.cholesky(hessian(z) + filler), root.T, lower=True
    ).T
    value = problem.objective(near, present)
    return found._replace(
        x=x,
        near=near,
        root=jnp.where(valid, refined, found.root),
        flat=problem.flat(x),
        jacobian=jax.jacfwd(problem.flat)(x),
        value=value,
    )


def solve_tangent(linear: Callable, tangent: Array) -> Array:
    """The linear solve that `lax.custom_root` needs."""
    return jnp.linalg.solve(jax.jacobian(linear)(tangent), tangent)
