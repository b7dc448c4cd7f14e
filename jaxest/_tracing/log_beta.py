"""A short form of `betaln`, which the negative binomial, beta and t densities call.

JAX's own is a thousand operations and has no derivative rule, so its second derivatives take ten seconds to
compile and run ten times as long.
"""

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxest._arrays import Array
from jaxest._tracing.jaxprs import own_name

_LARGE = 100.0


def is_betaln(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "jit" and eqn.params["name"] == "_betaln" and bool(own_name(eqn))


def log_beta(a: Array, b: Array) -> Array:
    """Where one argument is large, lgamma(large + other) - lgamma(large) comes from Stirling's series."""
    a, b = jnp.asarray(a), jnp.asarray(b)
    is_first = _exceeds(a, b)
    is_large = (_exceeds(a, _LARGE) | _exceeds(b, _LARGE)) & _exceeds(a + b, _LARGE / 2)
    # What depends on one argument alone can be moved out of a loop over the other.
    lgamma_a, lgamma_b = lax.lgamma(a), lax.lgamma(b)
    large_a, large_b = (jnp.where(_exceeds(x, _LARGE), x, _LARGE) for x in (a, b))
    large, log_large, inverse, tail = (
        jnp.where(is_first, fn(large_a), fn(large_b))
        for fn in (jnp.positive, jnp.log, jnp.reciprocal, _stirling_tail)
    )
    other = jnp.where(is_large, jnp.where(is_first, b, a), 0.0)
    total = large + other
    rise = other * (log_large - 1) + (total - 0.5) * jnp.log1p(other * inverse) + _stirling_tail(total) - tail
    return jnp.where(
        is_large, jnp.where(is_first, lgamma_b, lgamma_a) - rise, lgamma_a + lgamma_b - lax.lgamma(a + b)
    )


def _stirling_tail(x: Array) -> Array:
    r = 1 / x
    return r * (1 / 12 - r * r * (1 / 360 - r * r * (1 / 1260)))


def _exceeds(x: Array, y: Array) -> Array:
    """Positive floats are in the order of their bits. Compared as floats, they would be taken for a kink."""
    x, y = (lax.bitcast_convert_type(jnp.asarray(value, float), jnp.result_type(int)) for value in (x, y))
    return x > y
