"""Vectorised forms of the special functions that XLA computes slowly on a CPU.

They are swapped in after differentiation, so they need no derivative rules. They agree with JAX's own to
about 1e-13. Outside their domain they give NaN, which sends a refit to the full solver.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxest._arrays import Array
from jaxest._tracing.blocks import on_cpu
from jaxest._tracing.jaxprs import CALLS, CUSTOM_DERIVATIVES, aval, bind, body_of, descend, evaluate, own_name

GAMMAS = frozenset({"lgamma", "digamma", "polygamma"})
_SHIFT = 8
_BERNOULLI = np.array([1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6])
_EVEN = 2.0 * np.arange(1, len(_BERNOULLI) + 1)


def _series(coefficients: Any, x: Array) -> Array:
    if len(coefficients) > 6:  # two short chains of operations run side by side
        return _series(coefficients[::2], x * x) + x * _series(coefficients[1::2], x * x)
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


@functools.cache
def _log_fraction(degree: int) -> tuple[Array, Array]:
    """P and Q with log(1 + x) = x P(x) / Q(x): Gauss-Legendre quadrature of x / (1 + t x) over t."""
    nodes, weights = np.polynomial.legendre.leggauss(degree)
    roots = -(nodes + 1) / 2
    return sum(weight / 2 * np.poly(np.delete(roots, i)) for i, weight in enumerate(weights)), np.poly(roots)


def _reduced_log(x: Array, small_excess: Array | None = None) -> Array:
    """Writes x as 2^exponent (1 + excess), with 1 + excess between sqrt(1/2) and sqrt(2)."""
    one, least, large = np.array([1.0, 0.5**0.5, 2.0**52]).view(np.uint64)
    bits = lax.bitcast_convert_type(x, jnp.uint64) + (one - least)
    # Set into the last bits of 2^52, the exponent needs no conversion, which AVX2 lacks.
    exponent = lax.bitcast_convert_type((bits >> 52) | large, float) - (2.0**52 + 1023)
    excess = lax.bitcast_convert_type((bits & np.uint64(2**52 - 1)) + least, float) - 1
    if small_excess is not None:
        excess = jnp.where(exponent == 0, small_excess, excess)
    above, below = (_series(part, excess) for part in _log_fraction(7))
    above = exponent * math.log(2) * below + excess * above
    # The division comes last: XLA stores its result, but would repeat cheaper steps for every use.
    return jnp.where(x > 0, jnp.where(x < jnp.inf, above, x), jnp.where(x == 0, -jnp.inf, jnp.nan)) / below


def log(x: Array) -> Array:
    return _reduced_log(x)


def log1p(x: Array) -> Array:
    return _reduced_log(1 + x, x)


def logaddexp(a: Array, b: Array) -> Array:
    smaller = jnp.exp(-abs(a - b))
    above, below = (_series(part, smaller) for part in _log_fraction(9))
    return jnp.where(jnp.isnan(a - b), a + b, jnp.maximum(a, b) + smaller * above / below)


def logistic(x: Array) -> Array:
    """With the exponential of `logaddexp`, whose derivative it is, so that XLA computes that once."""
    smaller = jnp.exp(-abs(x))
    return jnp.where(x > 0, 1.0, smaller) / (1 + smaller)


def _rising(x: Array) -> tuple[Array, Array, Array]:
    """x (x + 1) ... (x + 7) and its first two derivatives. Large x needs no shift, so it is left out."""
    x = jnp.minimum(x, _SHIFT)
    u, slope = x * (x + 7), 2 * x + 7
    # The factors pair up as u, u + 6, u + 10 and u + 12.
    in_u = [_series(c, u) for c in ([0, 720, 252, 28, 1], [720, 504, 84, 4], [504, 168, 12])]
    return in_u[0], in_u[1] * slope, in_u[2] * slope**2 + 2 * in_u[1]


def _shifted(x: Array) -> tuple[Array, Array]:
    """An argument large enough for Stirling's series, and whether it was moved."""
    small = x < _SHIFT
    return jnp.where(small, jnp.where(x > 0, x + _SHIFT, jnp.nan), x), small


def lgamma(x: Array) -> Array:
    y, small = _shifted(x)
    r = 1 / y
    tail = r * _series(_BERNOULLI / (_EVEN * (_EVEN - 1)), r * r) + math.log(2 * math.pi) / 2
    value = (y - 0.5) * log(y) - y + tail - jnp.where(small, log(_rising(x)[0]), 0.0)
    return jnp.where(x == 0, jnp.inf, value)


def digamma(x: Array) -> Array:
    (y, small), (product, slope, _) = _shifted(x), _rising(x)
    r = 1 / y
    tail = r / 2 + r * r * _series(_BERNOULLI / _EVEN, r * r)
    return log(y) - tail - jnp.where(small, slope * (1 / product), 0.0)


def trigamma(x: Array) -> Array:
    (y, small), (product, slope, bend) = _shifted(x), _rising(x)
    r, inverse = 1 / y, 1 / product
    tail = r + r * r / 2 + r**3 * _series(_BERNOULLI, r * r)
    return tail + jnp.where(small, (slope * inverse) ** 2 - bend * inverse, 0.0)


@functools.cache
def _scaled_tail_series() -> Array:
    """Of (1 + 2t) exp(t^2) erfc(t) in (t - 4) / (t + 4), after Shepherd and Laframboise (1981)."""
    from scipy.special import erfcx

    def exact(u: Array) -> Array:
        t = 4 * (1 + u) / (1 - u)
        return (1 + 2 * t) * erfcx(t)

    return np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(exact, 21))


def _scaled_tail(t: Array) -> Array:
    """exp(t^2) erfc(t), for t from 0."""
    t = jnp.minimum(t, 1e300)
    return _series(_scaled_tail_series(), (t - 4) / (t + 4)) / (1 + 2 * t)


def erfc(x: Array) -> Array:
    tail = _scaled_tail(abs(x)) * jnp.exp(-x * x)
    return jnp.where(x < 0, 2 - tail, tail)


def log_ndtr(x: Array) -> Array:
    scaled, fall = _scaled_tail(abs(x) * 0.5**0.5) / 2, x * x / 2
    tail = scaled * jnp.exp(-fall)
    log = _reduced_log(jnp.where(x < 0, scaled, 1 - tail), jnp.where(x < 0, scaled - 1, -tail))
    return log - jnp.where(x < 0, fall, 0.0)


def log_ndtr_slope(x: Array) -> tuple[Array, Array]:
    """The slope r, and x + r, which in the far tail would cancel."""
    scaled, density = _scaled_tail(abs(x) * 0.5**0.5) / 2, jnp.exp(-(x * x / 2))
    slope = jnp.where(x < 0, 1.0, density) / (
        (2 * math.pi) ** 0.5 * jnp.where(x < 0, scaled, 1 - scaled * density)
    )
    return slope, jnp.where(x < -50, _series([1, -2, 10, -74, 706], (1 / x) ** 2) * -(1 / x), x + slope)


def erf(x: Array) -> Array:
    taylor = [2 / math.sqrt(math.pi) * (-1) ** j / (math.factorial(j) * (2 * j + 1)) for j in range(6)]
    return jnp.where(abs(x) < 0.1, x * _series(taylor, x * x), jnp.sign(x) * (1 - erfc(abs(x))))


_FAST: dict[str, Callable[..., Any]] = {
    "log": log,
    "log1p": log1p,
    "logaddexp": logaddexp,
    "logistic": logistic,
    "lgamma": lgamma,
    "digamma": digamma,
    "polygamma": lambda order, x: jnp.where(order == 1, trigamma(x), jnp.nan),
    "erf": erf,
    "erfc": erfc,
    "_ndtr": lambda x: erfc(-x * 0.5**0.5) / 2,
    "_log_ndtr": log_ndtr,
    "_log_ndtr_grad_and_shift": log_ndtr_slope,
}
"""By the name of a primitive, or of a function inside JAX that has its own derivative."""


def _swap(eqn: JaxprEqn, inputs: list[Array]) -> list[Array]:
    name = eqn.primitive.name
    fast = _FAST.get(own_name(eqn) if name == "custom_jvp_call" else name)
    if fast and aval(eqn.outvars[0]).dtype == np.float64:
        return jax.tree.leaves(fast(*map(jnp.asarray, inputs[eqn.params.get("num_consts", 0) :])))
    if name == "triangular_solve" and inputs[1].size > 64 * (matrix := inputs[0]).size:
        # LAPACK is slow at many tiny systems, as in the density of a multivariate normal.
        inverse = bind(eqn, [matrix, jnp.zeros_like(matrix) + np.eye(matrix.shape[-1], dtype=matrix.dtype)])[
            0
        ]
        return [inverse @ inputs[1] if eqn.params["left_side"] else inputs[1] @ inverse]
    if name in CUSTOM_DERIVATIVES | CALLS:
        return evaluate(body_of(eqn), inputs, _swap)
    return descend(eqn, inputs, _swap)


def with_fast_math(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with these functions in place of XLA's, on a CPU. The result must not be differentiated."""

    def swapped(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(closed, jax.tree.leaves(args), _swap))

    return swapped if on_cpu() else fn
