import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy import special as jax_special
from numpy.testing import assert_allclose
from scipy import optimize, stats
from statsmodels.tools.numdiff import approx_hess3

import jaxest as jx


def exact_t(t, df):
    series = mpmath.hyp2f1(0.5, (df + 1) / 2, 1.5, -t * t / df)
    return 0.5 + t * series / mpmath.sqrt(df) / mpmath.beta(df / 2, 0.5)


CASES = {
    "gammainc": (lambda a, x: mpmath.gammainc(a, 0, x, regularized=True), [(0.01, 1e-4), (2, 3), (300, 200)]),
    "gammaincc": (lambda a, x: mpmath.gammainc(a, x, regularized=True), [(0.01, 2), (1, 1), (40, 900)]),
    "betainc": (
        lambda a, b, x: mpmath.betainc(a, b, 0, x, regularized=True),
        [(2, 2, 0.5), (0.02, 0.01, 0.9), (500, 3, 0.98), (7340, 26.6, 0.905)],
    ),
    "t_cdf": (exact_t, [(0, 4), (-30, 50), (2, 0.1), (-1.5, 1e4)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_logs_and_their_derivatives_equal_mpmath(name, x64):
    (exact, points), own = CASES[name], getattr(jx.special, f"log_{name}")

    def derivatives(point):
        return own(*point), *(order(lambda point: own(*point))(point) for order in (jax.grad, jax.hessian))

    with mpmath.workdps(60):
        for point, *found in zip(points, *jax.jit(jax.vmap(derivatives))(np.array(points, float))):
            eye = np.eye(len(point), dtype=int)
            for values, orders in zip(found, (0 * eye[:1], eye, (eye + eye[:, None]).reshape(-1, len(eye)))):
                expected = [
                    float(mpmath.diff(lambda *at: mpmath.log(exact(*at)), point, tuple(order.tolist())))
                    for order in orders
                ]
                assert_allclose(np.ravel(values), expected, 1e-8, 1e-13)


def test_the_ends_and_what_lies_beyond():
    assert_allclose(jx.special.gammainc(2, np.array([0, np.inf, -1, np.nan])), [0, 1, np.nan, np.nan])
    assert_allclose(jx.special.betaincc(2, 3, np.array([0, 1, 2, -1])), [1, 0, np.nan, np.nan])
    assert_allclose(jx.special.t_cdf(np.array([-np.inf, np.inf, 1]), np.array([3, 3, -1])), [0, 1, np.nan])
    assert np.isnan(jx.special.gammainc(-0.5, 1))
    assert_allclose(jx.special.betainc([0, 2], [2, 0], 0.3), [1, 0])
    assert_allclose(jx.special.t_cdf(-3, np.inf), stats.norm.cdf(-3), 1e-12)


def test_a_tiny_shape_keeps_the_digits_of_its_upper_tail():
    x = np.array([1e-30, 1e-3, 0.1, 0.9])
    assert_allclose(jx.special.gammaincc(1e-6, x), stats.gamma.sf(x, 1e-6), 1e-8)
    assert_allclose(jx.special.betaincc(1e-6, 3, x), stats.beta.sf(x, 1e-6, 3), 1e-8)


rng = np.random.default_rng(0)
TIMES, BINS, X = rng.gamma(2, 1, 200).clip(max=3), np.floor(5 * rng.beta(2, 3, 200)), rng.normal(size=1000)
SIGNS = np.sign(2 * X + rng.standard_t(1, 1000))
MODELS = {
    "censored gamma": (
        lambda p, y: jnp.where(
            y < 3, dist.Gamma(*p).log_prob(y), jnp.log(jax_special.gammaincc(p[0], p[1] * y))
        ),
        TIMES,
        lambda p: np.where(
            TIMES < 3, stats.gamma.logpdf(TIMES, p[0], 0, 1 / p[1]), stats.gamma.logsf(3, p[0], 0, 1 / p[1])
        ),
    ),
    "binned beta": (
        lambda p, y: jnp.log(jax_special.betainc(*p, (y + 1) / 5) - jax_special.betainc(*p, y / 5)),
        BINS,
        lambda p: np.log(stats.beta.cdf((BINS + 1) / 5, *p) - stats.beta.cdf(BINS / 5, *p)),
    ),
    "robit": (
        lambda p, x: jx.special.log_t_cdf(p[0] * x, p[1]),
        SIGNS * X,
        lambda p: stats.t.logcdf(p[0] * SIGNS * X, p[1]),
    ),
    "robit by NumPyro": (
        lambda p, x: jnp.log(dist.StudentT(p[1]).cdf(p[0] * x)),
        SIGNS * X,
        lambda p: stats.t.logcdf(p[0] * SIGNS * X, p[1]),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_fit_through_a_distribution_function_equals_scipy(name):
    loglik, data, terms = MODELS[name]
    fit = jx.mle(loglik, jx.positive(np.ones(2)), data)
    peer = optimize.minimize(lambda p: -terms(p).sum(), [1, 1], method="Nelder-Mead", tol=1e-10).x
    assert_allclose(fit.flat, peer, 1e-5)
    assert_allclose(fit.cov, np.linalg.inv(-approx_hess3(peer, lambda p: terms(p).sum())), 1e-4)


def test_numpyros_student_cdf_is_left_or_refused_at_its_centre():
    def loglik(slope, x):
        return jnp.log(dist.StudentT(4.0).cdf(slope * x))

    own = jx.mle(lambda slope, x: jx.special.log_t_cdf(slope * x, 4), 0.0, SIGNS * X)
    assert_allclose(jx.mle(loglik, 0.0, SIGNS * X).summary(), own.summary(), 1e-4)
    with pytest.raises(jx.FitError, match=r"jx\.special\.t_cdf"):
        jx.mle(loglik, 1.0, np.append(SIGNS[1:] * X[1:], 0))


def test_a_censored_gamma_fits_from_a_start_at_which_its_tail_underflows():
    def loglik(p, y):
        law = {"a": p[0], "scale": jnp.exp(p[1])}
        return jnp.where(
            y < 3000, jax.scipy.stats.gamma.logpdf(y, **law), jax.scipy.stats.gamma.logsf(y, **law)
        )

    shape, rate = jx.mle(MODELS["censored gamma"][0], jx.positive(np.ones(2)), TIMES).flat
    assert_allclose(jx.mle(loglik, (jx.positive(1.0), 0.0), 1000 * TIMES).flat, [shape, np.log(1000 / rate)])
