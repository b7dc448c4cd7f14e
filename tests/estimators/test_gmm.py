"""Moments, against linear algebra by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxest as jx
from tests.models import CASES, D1, D2, fitted, instrumented, logit, mroz, simple_logit

DATA = mroz()
Y, X, Z = DATA.values()
LABELS = np.arange(len(Y)) // 5


def by_hand(spread, weights=1.0, shift=0.0):
    """The two-step estimate, its covariance and J, for `spread(moments)` = S."""
    slope, total = (Z.T * weights) @ X, (Z.T * weights) @ Y - np.sum(weights * np.ones(len(Y))) * shift

    def solve(matrix):
        return np.linalg.solve(slope.T @ matrix @ slope, slope.T @ matrix @ total)

    def inverse(beta):
        return np.linalg.inv(spread(Z * (Y - X @ beta)[:, None] - shift))

    matrix = inverse(np.linalg.lstsq(slope, total)[0])
    beta = solve(matrix)
    left = total - slope @ beta
    return beta, np.linalg.inv(slope.T @ inverse(beta) @ slope), left @ matrix @ left


def clustered(g):
    sums = np.stack([np.bincount(LABELS, column) for column in g.T], 1)
    return sums.T @ sums


def smoothed(g):
    gaps = abs(np.subtract.outer(np.arange(len(g)), np.arange(len(g))))
    return g.T @ np.maximum(1 - gaps / 4, 0) @ g


@pytest.mark.parametrize(
    ("cov", "spread", "factor"), [(jx.Cluster(LABELS), clustered, 86 / 85), (jx.HAC(3), smoothed, 1)]
)
def test_cov_shapes_the_weights(cov, spread, factor):
    fit, (beta, variance, j) = jx.gmm(instrumented, np.zeros(4), DATA, cov=cov), by_hand(spread)
    assert_allclose([*fit.params, fit.j_test.statistic], [*beta, j], rtol=1e-6)
    assert_allclose(fit.cov, factor * variance, rtol=1e-6)


@pytest.mark.parametrize(("kind", "power"), [("freq_weights", 1), ("prob_weights", 2)])
def test_weights(kind, power):
    weights = np.arange(len(Y)) % 4
    fit = jx.gmm(instrumented, np.zeros(4), DATA, **{kind: weights})
    beta, variance, j = by_hand(lambda g: (g.T * weights**power) @ g, weights)
    assert_allclose(
        [*fit.params, *fit.cov.ravel(), fit.j_test.statistic], [*beta, *variance.ravel(), j], rtol=1e-6
    )


def test_the_bootstrap_is_recentred():
    fit = jx.gmm(instrumented, np.zeros(4), DATA)
    boot, shift = fit.bootstrap(20), Z.T @ (Y - X @ fit.params) / len(Y)
    for i, replicate in enumerate(boot.replicates):
        weights = boot.weights(i)
        assert (
            abs(replicate - by_hand(lambda g, w=weights: (g.T * w) @ g, weights, shift)[0]) < 1e-4 * fit.se
        ).all()


def test_score_equations_give_the_mle_with_its_sandwich():
    case = CASES["logit_birthwt"]()
    fit = jx.gmm(lambda p, row: jax.grad(case.loglik)(p, row), case.init, case.data)
    assert_allclose(fit.flat, fitted("logit_birthwt").flat, rtol=1e-6)
    assert_allclose(fit.cov, fitted("logit_birthwt").with_cov("HC0").cov, rtol=1e-6)


def test_an_equation_in_the_parameters_alone():
    def equations(p, y):
        return [y - p["mean"], y**2 - p["square"], p["variance"] - p["square"] + p["mean"] ** 2]

    fit = jx.gmm(equations, {"mean": 0.0, "square": 0.0, "variance": 0.0}, D1)
    assert_allclose([fit.params["variance"], fit.se["variance"]], [3.5, np.std((np.array(D1) - 3) ** 2) / 2])


def test_raw_years_and_their_squares():
    years = np.arange(1980.0, 2020)
    data = {"x": np.vander(years, 3), "y": np.sin(years)}
    fit = jx.gmm(lambda b, row: row["x"] * (row["y"] - row["x"] @ b), np.zeros(3), data)
    peer = jx.m_estimate(lambda b, row: (row["y"] - row["x"] @ b) ** 2, np.zeros(3), data)
    assert_allclose([fit.params, fit.se], [peer.params, peer.se], rtol=1e-4)


def test_the_three_tests_agree_for_linear_moments():
    fit = jx.gmm(instrumented, np.zeros(4), DATA, steps="iterate")
    statistics = [fit.test(lambda b: b[1] - 0.05, method).statistic for method in ("wald", "lr", "score")]
    assert_allclose(statistics[1], statistics[0], rtol=1e-6)
    assert_allclose(statistics[2], statistics[0], rtol=0.05)
    assert_allclose(fit.profile().conf_int(), fit.conf_int(), rtol=1e-6)


@pytest.mark.parametrize("steps", [2, "iterate"])
@pytest.mark.slow
def test_inside_a_transformation(steps, x64):
    def slope(y):
        return jx.gmm(instrumented, np.zeros(4), DATA | {"y": y}, steps=steps).params[1]

    value, gradient = jax.jit(jax.value_and_grad(slope))(Y)
    change = 1e-3 * np.sin(np.arange(len(Y)))
    assert_allclose(
        [value, gradient @ change], [slope(Y), (slope(Y + change) - slope(Y - change)) / 2], rtol=1e-4
    )


def test_moments_with_no_root_fail():
    with pytest.raises(jx.FitError):
        jx.gmm(lambda m, y: m**2 + y, 1.0, D1)
    separated = {"x": np.c_[np.ones(7), [0, 0, 0, 0, 1, 1, 1]], "y": [0, 0, 1, 0, 1, 1, 1]}
    with pytest.raises(jx.FitError) as failure:
        jx.gmm(jax.grad(logit), np.zeros(2), separated)
    assert "theta[1]" in failure.value.parameters
    with pytest.raises(jx.FitError, match="do not determine"):
        jx.gmm(lambda b, row: instrumented(jnp.append(b[:3], b[3] + b[4]), row), np.zeros(5), DATA)


@pytest.mark.parametrize(
    ("moments", "options", "message"),
    [
        (lambda m, y: [y - m, 2 * (y - m)], {}, "singular"),
        (lambda m, y: y - m, {"steps": 3}, "steps=3"),
        (lambda m, y: y - m, {"weight_matrix": np.eye(2)}, "1 by 1"),
        (lambda m, y: [y - m, y**2 - m], {"weight_matrix": -np.eye(2)}, "positive semi-definite"),
        (lambda m, y: jnp.zeros(0), {}, "0 moments for 1"),
    ],
)
def test_refusals(moments, options, message):
    with pytest.raises(ValueError, match=message):
        jx.gmm(moments, 0.0, D1, **options)


@pytest.mark.slow
def test_replicates_with_no_root_diverge_as_the_likelihoods_do():
    init = {"a": 0.0, "b": 0.0}
    boot, peer = (
        fit.bootstrap(60)
        for fit in (jx.gmm(jax.grad(simple_logit), init, D2), jx.mle(simple_logit, init, D2))
    )
    regular = np.isfinite(peer.replicates).all(1)
    assert 0 < regular.sum() < 60 and (np.isfinite(boot.replicates).all(1) == regular).all()
    assert_allclose(boot.replicates[regular], peer.replicates[regular], atol=1e-4)


@pytest.mark.parametrize("steps", ["iterate", "cue"])
@pytest.mark.slow
def test_the_bootstrap_repeats_every_kind_of_step(steps):
    fit = jx.gmm(instrumented, np.zeros(4), DATA, steps=steps)
    boot, shift = fit.bootstrap(4), Z.T @ (Y - X @ fit.params) / len(Y)
    exact = jx.gmm(
        lambda b, row: instrumented(b, row) - shift,
        np.zeros(4),
        DATA,
        steps=steps,
        freq_weights=boot.weights(1),
    )
    assert (abs(boot.replicates[1] - exact.params) < 1e-4 * fit.se).all()
