"""Fits under jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy import stats
from numpy.testing import assert_allclose

import jaxest as jx
from tests.models import D1, D2, simple_logit, unit_normal

ZEROS = {"b": 0.0, "a": 0.0}
Y = np.array(D1)


def normal_fit(y, **options):
    return jx.mle(
        lambda p, y: stats.norm.logpdf(y, p["m"], p["s"]), {"s": jx.positive(1.0), "m": 0.0}, y, **options
    )


def test_32_bit_transformations_give_the_line_to_add():
    for transform in (jax.jit, jax.grad):
        with pytest.raises(TypeError, match=r'jax\.config\.update\("jax_enable_x64", True\)'):
            transform(lambda y: jx.mle(unit_normal, 0.0, y).params)(Y)


@pytest.mark.usefixtures("x64")
class TestWithX64:
    @pytest.mark.slow
    def test_a_fit_leaves_jit_whole(self):
        traced, eager = jax.jit(normal_fit)(Y), normal_fit(Y)
        assert list(traced.params) == ["s", "m"] and traced.ok and traced.status == "converged"
        assert str(traced) == str(eager)
        assert_allclose(traced.with_cov("HC0").cov, eager.with_cov("HC0").cov, rtol=1e-7)
        assert_allclose(traced.bootstrap(8).replicates, eager.bootstrap(8).replicates, rtol=1e-5)

    def test_vmap_reports_failures_as_values(self):
        outcomes = np.array([D2["y"], np.arange(8) > 3, D2["y"][::-1], [np.nan] * 8])
        fits = jax.vmap(lambda y: jx.mle(simple_logit, ZEROS, {"x": D2["x"], "y": y}))(outcomes)
        assert list(fits.status) == ["converged", "diverged", "converged", "nonfinite"]
        assert list(fits.ok) == [True, False, True, False]
        assert_allclose(fits.params["b"][::2], [0.594084, -0.594084], rtol=1e-6)
        assert_allclose(fits.se["b"], [0.432242, np.nan, 0.432242, np.nan], rtol=1e-6)
        assert fits.conf_int().shape == (4, 2, 2) and "batch of shape (4,)" in repr(fits)
        assert jax.tree.map(lambda leaf: leaf[0], fits).summary().shape == (2, 6)
        with pytest.raises(TypeError, match="batch"):
            fits.summary()

    @pytest.mark.slow
    def test_inference_inside_jit_with_traced_clusters(self):
        def analyse(data):
            fit = jx.mle(simple_logit, ZEROS, data, cov=jx.Cluster("g", "h", kind="CR1S"), missing="drop")
            odds = fit.delta(lambda p: jnp.exp(p["b"]), scale="log")
            return fit.cov, fit.df, fit.bic, odds.conf_int(0.9), fit.test(lambda p: p).p_value, jx.fisher(fit)

        rng = np.random.default_rng(0)
        data = {
            "x": rng.normal(size=200),
            "y": rng.integers(0, 2, 200),
            "g": np.arange(200) % 13 * 7,
            "h": np.arange(200) // 10,
        }
        data["x"][3] = np.nan
        for traced, eager in zip(jax.jit(analyse)(data), analyse(data)):
            assert_allclose(traced, eager, rtol=1e-6)

    @pytest.mark.slow
    def test_intervals_inside_vmap_and_a_start_out_of_bounds(self):
        def fit_from(start):
            fit = jx.mle(lambda sd, y: stats.norm.logpdf(y, 0, sd), jx.positive(start), Y)
            return fit.ok, fit.conf_int()

        ok, limits = jax.vmap(fit_from)(np.array([1.0, -1.0]))
        assert ok.tolist() == [True, False]
        assert_allclose(limits[0], fit_from(1.0)[1], rtol=1e-7)

    @pytest.mark.slow
    def test_derivatives_in_the_data(self):
        def figures(y):
            fit = normal_fit(y)
            return jnp.array([fit.params["m"], fit.params["s"], fit.se["m"], fit.loglik])

        def closed_form(y):
            return jnp.array([y.mean(), y.std(), y.std() / 2, stats.norm.logpdf(y, y.mean(), y.std()).sum()])

        assert_allclose(jax.jacrev(figures)(Y), jax.jacrev(closed_form)(Y), atol=1e-7)

    def test_derivatives_in_the_weights_include_zero_weights(self):
        weights = np.array([1.0, 2, 0, 1])
        slope = jax.grad(lambda w: jx.mle(unit_normal, 0.0, Y, freq_weights=w).params)(weights)
        assert_allclose(slope, (Y - np.average(Y, weights=weights)) / 4, atol=1e-8)

    def test_second_derivative_in_a_closed_over_value(self):
        def shrunk(penalty):
            return jx.m_estimate(lambda m, y: (y - m) ** 2 + penalty * m**2, 0.0, Y).params

        assert jax.jit(jax.grad(jax.grad(shrunk)))(1.0) == pytest.approx(2 * 3 / 2**3)

    @pytest.mark.slow
    def test_bounds_fixed_values_and_charts(self):
        def shares(held, weights):
            init = jx.fixed(
                jx.simplex(jnp.array([held, (1 - held) / 2, (1 - held) / 2])), where=[True, False, False]
            )
            fit = jx.mle(lambda p, y: jnp.log(p[y]), init, [0, 1, 2], freq_weights=weights)
            return fit.params[1], fit.on_bound

        slope_and_edge = jax.jit(jax.vmap(jax.grad(shares, has_aux=True), (None, 0)))
        slopes, on_bound = slope_and_edge(0.2, np.array([[1.0, 1, 3], [1, 0, 3]]))
        assert_allclose(slopes, [-0.25, 0], atol=1e-8)
        assert on_bound.tolist() == [[False, False], [True, True]]

    def test_a_kink_has_a_value_but_no_derivative(self):
        def median(y):
            return jx.m_estimate(lambda m, y: abs(y - m), 0.0, y, starts=2).params

        value, slope = jax.jit(jax.value_and_grad(median))(np.array([1.0, 2, 3, 6, 9]))
        assert value == pytest.approx(3) and np.isnan(slope).all()

    @pytest.mark.parametrize("df", [1.0, 4.0, 58.0, np.inf])
    def test_traced_critical_values(self, df):
        from jaxest._inference.reference import critical_value

        assert jax.jit(lambda df: critical_value(0.99, df))(df) == pytest.approx(scipy.stats.t.ppf(0.995, df))
