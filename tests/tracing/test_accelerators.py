"""Fast special functions and linear taps."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from jaxest._tracing import fast_math
from jaxest._tracing.taps import usable_taps
from tests.models import fitted

POSITIVE = np.concatenate([np.logspace(-100, 100, 401), np.linspace(0.01, 20, 2000)])
BOTH_SIDES = np.linspace(-20, 20, 4001)
AROUND_ZERO = np.concatenate([np.logspace(-30, 3, 400), -np.logspace(-30, -1e-3, 400), [0.0]])


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("fast", "exact", "x", "atol"),
    [
        (fast_math.log, np.log, POSITIVE, 0),
        (fast_math.log1p, np.log1p, AROUND_ZERO, 0),
        (fast_math.erf, special.erf, AROUND_ZERO, 0),
        (fast_math.erfc, special.erfc, BOTH_SIDES, 0),
        (fast_math.log_ndtr, special.log_ndtr, np.append(BOTH_SIDES, [-1e3, -1e9]), 0),
        (fast_math.logistic, special.expit, 30 * BOTH_SIDES, 0),
        (lambda x: fast_math.logaddexp(x, 0.0), lambda x: np.logaddexp(x, 0), 30 * BOTH_SIDES, 0),
        (fast_math.lgamma, special.gammaln, POSITIVE, 1e-13),
        (fast_math.digamma, special.digamma, POSITIVE, 1e-13),
        (fast_math.trigamma, lambda x: special.polygamma(1, x), POSITIVE, 0),
    ],
)
def test_fast_functions_equal_scipy(fast, exact, x, atol):
    assert_allclose(jax.jit(fast)(x), exact(x), rtol=1e-13, atol=atol)


@pytest.mark.usefixtures("x64")
def test_the_fast_slopes_of_a_probit_equal_mpmath():
    x = [-1e6, -51.0, -49.0, -3.0, 0.0, 2.0, 30.0]
    with mpmath.workdps(60):
        slopes = [mpmath.npdf(at) / mpmath.ncdf(at) for at in x]
        expected = np.array([slopes, [mpmath.mpf(at) + slope for at, slope in zip(x, slopes)]], float)
    assert_allclose(fast_math.log_ndtr_slope(jnp.array(x)), expected, rtol=1e-11)


@pytest.mark.usefixtures("x64")
def test_fast_functions_at_the_ends_of_their_domains():
    assert_allclose(fast_math.log(jnp.array([0, -1, np.inf, np.nan])), [-np.inf, np.nan, np.inf, np.nan])
    assert_allclose(fast_math.lgamma(jnp.array([0, -1.5])), [np.inf, np.nan])


@pytest.mark.parametrize(
    ("name", "by_row", "shared"),
    [
        ("logit_birthwt", 1, 0),
        ("negbin_quine", 1, 1),
        ("tobit_affairs", 1, 1),
        ("zinb_biochemists", 2, 1),
        ("ordered_logit_housing", 2, 0),
        ("multinomial_womenlf", 2, 0),
    ],
)
def test_taps_are_the_linear_predictors(name, by_row, shared):
    taps = usable_taps(fitted(name)._source.problem.model.program)
    assert sorted(taps.shared) == [False] * by_row + [True] * shared
