"""Distribution functions that have derivatives of every order in their shapes.

JAX's are loops with at most one such derivative. Here each is the integral of its density over the tail that
lies away from the mode, in a variable whose log density is concave, by a double exponential rule.
A lower tail is one term plus that at the next shape, whose density falls fast however small the shape is.
Capture does not look inside these calls, so it does not take their comparisons for kinks.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxest._arrays import Array
from jaxest._tracing.log_beta import log_beta

_STEP = 1 / 12
_GRID = _STEP * np.arange(-42, 73)

Tails = tuple[Array, Array]
"""The logs of the lower tail and of the upper one."""


def _integral(fall: Callable[[Array], Array], rate: Array) -> Array:
    """Of exp(-fall(s)) over s > 0, which is small beyond a few times 1 / rate."""
    width, axes = lax.stop_gradient(1 / rate), tuple(range(1, 1 + rate.ndim))
    nodes = np.exp(_GRID - np.exp(-_GRID))
    heights = jnp.exp(-fall(np.expand_dims(nodes, axes) * width))
    return width * jnp.tensordot(_STEP * nodes * (1 + np.exp(-_GRID)), heights, 1)


def _tails(log_tail: Array, is_upper: Array, is_empty: Array) -> Tails:
    is_most = log_tail > -0.5
    most, least = jnp.where(is_most, log_tail, -1.0), jnp.where(is_most, -1.0, log_tail)
    rest = jnp.where(is_most, jnp.log(-jnp.expm1(most)), jnp.log1p(-jnp.exp(least)))
    rest = jnp.where(is_empty, 0.0, rest)
    log_tail = jnp.where(is_empty, -jnp.inf, log_tail)
    return jnp.where(is_upper, rest, log_tail), jnp.where(is_upper, log_tail, rest)


def _floats(*values: Array) -> tuple[Array, ...]:
    return jnp.broadcast_arrays(*(jnp.asarray(value, jnp.result_type(float)) for value in values))


@jax.jit
def gamma_tails(a: Array, x: Array) -> Tails:
    """The variable is log x."""
    a, x = _floats(a, x)
    is_upper, is_empty = (x > a + 1) | (a == 0), (x == 0) | (x == jnp.inf) | (a == 0)
    a, x = jnp.where(is_empty, 1.0, a), jnp.where(is_empty, 1.0 + 2 * is_upper, x)
    shape = jnp.where(is_upper, a, a + 1)

    def fall(s: Array) -> Array:
        move = jnp.where(is_upper, jnp.minimum(s, 9), -s)
        return x * jnp.expm1(move) - shape * move

    integral = _integral(fall, jnp.sqrt((x - shape) ** 2 + x))
    share = jnp.where(is_upper, jnp.log(integral), jnp.log1p(x * integral))
    log_tail = a * jnp.log(x) - x - lax.lgamma(shape) + share
    return _tails(log_tail + 0 * jnp.log(a), is_upper, is_empty)


@jax.jit
def beta_tails(a: Array, b: Array, x: Array) -> Tails:
    """The variable is the logit of x. An upper tail is the lower one of the mirror image."""
    a, b, x = _floats(a, b, x)
    is_point = (a == 0) ^ (b == 0)  # all the mass is then at one end
    is_upper, is_empty = (
        jnp.where(is_point, a == 0, x > (a + 1) / (a + b + 2)),
        (x == 0) | (x == 1) | is_point,
    )
    a, b = jnp.where(is_point, 1.0, a), jnp.where(is_point, 1.0, b)
    # NumPyro's Student CDF has this pole at its centre, where a slope of 0 would be silently wrong.
    is_pole = (x == 1) & (b == 0.5)
    pole = is_pole * jnp.sqrt(jnp.where(is_pole, 1 - x, 1.0))
    x = jnp.where(is_empty, a / (a + b), x)
    logs = a * jnp.log(x) + b * jnp.log1p(-x) - log_beta(a, b) + 0 * jnp.log(a) * jnp.log(b)
    a, b, x, rest = (jnp.where(is_upper, *pair) for pair in ((b, a), (a, b), (1 - x, x), (x, 1 - x)))

    def fall(s: Array) -> Array:
        is_near = (x > 0.5) & (s < 30)  # of two equal forms, the one that does not cancel
        share, move = jnp.where(is_near, rest, x), jnp.where(is_near, s, -s)
        return (a + b + 1) * jnp.log1p(share * jnp.expm1(move)) - jnp.where(is_near, b, a + 1) * move

    integral = _integral(fall, jnp.sqrt(((a + 1) * rest - b * x) ** 2 + (a + b + 1) * x * rest))
    lower, upper = _tails(logs - jnp.log(a) + jnp.log1p((a + b) * x * integral), is_upper, is_empty)
    return lower - pole, upper


@jax.jit
def student_tails(t: Array, df: Array) -> Tails:
    """The variable is asinh(t / sqrt(df)), whose density is a power of cosh."""
    t, df = _floats(t, df)
    df = jnp.minimum(df, 1e18)
    is_upper, is_empty = t > 0, jnp.isinf(t)
    z = jnp.where(is_empty, 1.0, jnp.where(is_upper, t, -t)) / jnp.sqrt(df)
    slope = z * lax.rsqrt(1 + z * z)

    def fall(s: Array) -> Array:
        near = jnp.minimum(s, 30)
        return df * (jnp.log1p(2 * jnp.sinh(near / 2) ** 2 + slope * jnp.sinh(near)) + (s - near))

    rate = jnp.where(df > 1, jnp.sqrt((df * slope) ** 2 + df * (1 - slope**2)), df)
    log_density = -df / 2 * jnp.log1p(z * z) - log_beta(df / 2, jnp.full_like(df, 0.5))
    return _tails(log_density + jnp.log(_integral(fall, rate)), is_upper, is_empty)


LOGS: dict[str, Callable[..., Array]] = {
    "igamma": lambda a, x: gamma_tails(a, x)[0],
    "igammac": lambda a, x: gamma_tails(a, x)[1],
    "regularized_incomplete_beta": lambda a, b, x: beta_tails(a, b, x)[0],
}
"""Of JAX's primitives."""
