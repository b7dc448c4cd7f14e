"""What a careful user would write without jaxest."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _newton(loglik, theta, data, weights, stop, most_steps):
    """Newton with the exact Hessian, until a step is shorter than `stop` standard errors."""

    def total(theta):
        return -weights @ jax.vmap(loglik, (None, 0))(theta, data)

    def step(state):
        theta, _, count, _ = state
        gradient, bend = jax.linearize(jax.grad(total), theta)
        hessian = jax.vmap(bend)(jnp.eye(len(theta)))
        move = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(hessian), gradient)
        return theta - move, gradient @ move, count + 1, hessian

    first = (theta, jnp.inf, 0, jnp.eye(len(theta)))
    theta, _, _, hessian = lax.while_loop(lambda s: (s[1] > stop**2) & (s[2] < most_steps), step, first)
    return theta, hessian


@functools.partial(jax.jit, static_argnums=0)
def jax_fit(loglik, start, data):
    theta, hessian = _newton(loglik, start, data, jnp.ones(len(data["y"])), 1e-5, 50)
    return theta, jnp.sqrt(jnp.diag(jnp.linalg.inv(hessian)))


@functools.partial(jax.jit, static_argnums=(0, 5))
def jax_refits(loglik, estimate, data, weights, stop, batch_size):
    def refit(weights):
        return _newton(loglik, estimate, data, weights, stop, 20)[0]

    return lax.map(refit, weights, batch_size=batch_size)


@functools.partial(jax.jit, static_argnums=(0, 4))
def jax_gradients(loglik, data, points, weights, batch_size):
    gradient = jax.grad(lambda theta, weights: weights @ jax.vmap(loglik, (None, 0))(theta, data))
    return lax.map(lambda own: gradient(*own), (points, weights), batch_size=batch_size)


def statsmodels_fit(model, x, y, start=None, tol=1e-8):
    """A built-in model by Newton's method. Only the negative binomial's default start needs BFGS."""
    method = "bfgs" if start is None and "Negative" in model.__name__ else "newton"
    options = {"gtol": 1e-9} if method == "bfgs" else {"tol": tol}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return model(y, x, check_rank=False).fit(
            start, method=method, maxiter=200 if start is None else 20, disp=0, **options
        )


def statsmodels_refits(model, x, y, estimate, rows, tol):
    refits = np.full((len(rows), len(estimate)), np.nan)
    for refit, chosen in zip(refits, rows):
        try:
            refit[:] = statsmodels_fit(model, x[chosen], y[chosen], estimate, tol).params
        except np.linalg.LinAlgError:
            continue
    return refits
