import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestCentroid

import jaxest as jx
from jaxest import models
from tests.models import answers

X = np.random.default_rng(0).beta(2, 5, 200)


@pytest.mark.parametrize(
    ("name", "law", "options", "ours"),
    [
        ("normal", stats.norm, {}, lambda m, s: [m, s]),
        ("gumbel", stats.gumbel_r, {}, lambda m, s: [m, s]),
        ("gamma", stats.gamma, {"floc": 0}, lambda a, _, s: [a, 1 / s]),
        ("weibull", stats.weibull_min, {"floc": 0}, lambda c, _, s: [s, c]),
        ("lognormal", stats.lognorm, {"floc": 0}, lambda s, _, m: [np.log(m), s]),
        ("beta", stats.beta, {"floc": 0, "fscale": 1}, lambda a, b, *_: [a, b]),
    ],
)
def test_a_named_distribution_equals_scipys_fit(name, law, options, ours):
    fit, expected = models.distribution(name, X), law.fit(X, **options)
    assert_allclose(fit.flat, ours(*expected), 1e-4)
    assert_allclose(fit.loglik, law.logpdf(X, *expected).sum(), 1e-7)


def test_moments_have_their_closed_form_and_larger_errors():
    fit, total = models.distribution("beta", X, method="moments"), X.mean() * (1 - X.mean()) / X.var() - 1
    assert_allclose(fit.flat, [X.mean() * total, (1 - X.mean()) * total], 1e-6)
    counts = models.distribution("poisson", [1, 2, 3, 6], method="moments")
    assert_allclose([*counts.flat, counts.se["mean"]], [3, 0.935414], 1e-6)
    with pytest.raises(ValueError, match="cannot take"):
        models.distribution("gamma", X - 0.1, method="moments")


@pytest.mark.slow
def test_the_exponential_rate_does_not_attain_the_cramer_rao_bound():
    study = (
        jx.study(
            lambda key: jax.random.exponential(key, (10,)),
            lambda x: models.distribution("exponential", x),
            {"rate": 1.0},
            20_000,
        )
        .summary()
        .iloc[0]
    )
    assert abs(study.sd - (100 / 648) ** 0.5) < 3 * study.sd_mcse  # n² / ((n - 1)² (n - 2))
    assert (study.sd - 3 * study.sd_mcse) ** 2 > 0.14 > 1 / 10


def test_an_exponential_family_gives_the_normal():
    def log_partition(eta):
        return -(eta[0] ** 2) / (4 * eta[1]) - jnp.log(-2 * eta[1]) / 2

    init = jx.bounded([0.0, -1.0], high=[np.inf, 0])
    fit = models.exponential_family(
        lambda y: jnp.stack([y, y**2]), log_partition, init, X, log_base=lambda y: -np.log(2 * np.pi) / 2
    )
    assert_allclose(fit.delta(jax.grad(log_partition)).params, [X.mean(), np.mean(X**2)], 1e-6)
    assert_allclose(fit.loglik, stats.norm.logpdf(X, X.mean(), X.std()).sum())


IRIS = load_iris(as_frame=True)
FEATURES, SPECIES = IRIS.data[:130], IRIS.target_names[IRIS.target[:130]]


def test_discriminants_equal_scikit_learn_and_bayes_rule():
    linear = models.discriminant(FEATURES, SPECIES).probabilities(FEATURES.iloc[:, ::-1])
    assert_allclose(
        linear, LinearDiscriminantAnalysis("lsqr").fit(FEATURES, SPECIES).predict_proba(FEATURES), atol=1e-9
    )
    nearest = models.discriminant(FEATURES, SPECIES, "nearest_mean").classify(FEATURES)
    assert list(nearest) == list(NearestCentroid().fit(FEATURES, SPECIES).predict(FEATURES))
    groups = [own for _, own in FEATURES.groupby(SPECIES)]
    pooled = np.diag(sum(len(own) * own.var(ddof=0) for own in groups) / 130)
    for kind, spread in [("quadratic", lambda own: own.cov(ddof=0)), ("diagonal", lambda own: pooled)]:
        joint = np.transpose(
            [len(own) * stats.multivariate_normal(own.mean(), spread(own)).pdf(FEATURES) for own in groups]
        )
        found = models.discriminant(FEATURES, SPECIES, kind)
        assert_allclose(found.probabilities(FEATURES), joint / joint.sum(1, keepdims=True), atol=1e-9)
        assert "setosa" in str(found)
    with pytest.raises(ValueError, match="singular"):
        models.discriminant(FEATURES.assign(total=FEATURES.sum(axis=1)), SPECIES)


def test_an_exponential_sample_may_hold_a_zero():
    assert_allclose(models.distribution("exponential", [0, 1, 5]).flat, 0.5)
    for name, least in [("exponential", -1), ("gamma", 0), ("weibull", 0), ("lognormal", 0)]:
        with pytest.raises(ValueError, match="cannot take in column 'x', row 0"):
            models.distribution(name, [least, 1, 5])


def test_the_bias_and_variance_of_a_shrunken_mean():
    truth = np.array([1.0, 3.0])
    found = models.bias_variance(
        lambda key: truth + jax.random.normal(key, (4, 2)),
        lambda y, kept: kept * y.mean(0),
        truth,
        20_000,
        noise=1.0,
        design={"kept": [0.5, 1.0]},
    )
    assert_allclose(
        found[["bias2", "variance", "error"]], [[1.25, 1 / 16, 2.3125], [0, 0.25, 1.25]], atol=0.01
    )


def test_a_scaling_law_and_its_optimal_allocation():
    rng = np.random.default_rng(0)
    size, tokens = 10 ** rng.uniform(7, 10, 80), 10 ** rng.uniform(9, 12, 80)

    def law(p, size, tokens):
        return p[2] + np.exp(p[0]) / size ** p[3] + np.exp(p[1]) / tokens ** p[4]

    loss = law(truth := [6, 7.5, 1.8, 0.34, 0.37], size, tokens) * np.exp(0.005 * rng.normal(size=80))
    for method, kind in [("squares", "linear"), ("huber", "huber")]:
        fit = models.scaling_law(size, tokens, loss, method=method)
        tight = dict.fromkeys(("xtol", "ftol", "gtol"), 1e-15)
        peer = optimize.least_squares(
            lambda p: np.log(law(p, size, tokens) / loss), truth, "3-point", loss=kind, f_scale=1e-3, **tight
        ).x
        assert_allclose(fit.flat, [*np.exp(peer[:2]), *peer[2:]], 1e-5)
    assert_allclose(fit.refit().cov, fit.cov, 1e-4)
    assert_allclose(fit.predict({"N": size, "D": tokens}).params, law(peer, size, tokens), 1e-6)
    best = optimize.minimize_scalar(lambda t: law(peer, np.exp(t), 1e23 / 6 / np.exp(t)), (20, 28))
    assert_allclose(
        [fit.optimal(1e23).params[name] for name in ("N", "loss")], [np.exp(best.x), best.fun], 1e-4
    )


def test_a_huber_scaling_laws_intervals_cover():
    rng, truth = np.random.default_rng(0), {"A": 480, "B": 2100, "E": 1.8, "alpha": 0.35, "beta": 0.37}
    runs = {"N": 10 ** rng.uniform(7, 10, 80), "D": 10 ** rng.uniform(9, 12, 80)}
    losses = models.ScalingLaw.loss(truth, pd.DataFrame(runs)) * np.exp(rng.normal(0, 0.005, (101, 80)))
    law, values = models.scaling_law(*runs.values(), losses[0]), list(truth.values())
    low, high = np.moveaxis([law.refit(runs | {"loss": loss}).conf_int() for loss in losses[1:]], -1, 0)
    assert_allclose(((low < values) & (values < high)).mean(), 0.95, atol=0.04)


@pytest.mark.skipif("CHINCHILLA_CSV" not in os.environ, reason="needs Epoch AI's extraction of the runs")
def test_the_published_chinchilla_estimates_and_bootstrap_errors():
    runs, expected = pd.read_csv(Path(os.environ["CHINCHILLA_CSV"])), answers("chinchilla")
    runs = runs[runs.loss < runs.loss.nlargest(5).min()]
    fit = models.scaling_law(runs["Model Size"], runs["Training FLOP"] / (6 * runs["Model Size"]), runs.loss)
    assert_allclose(fit.flat, expected["huber_loss_coef"], 1e-6)
    boot = fit.bootstrap(4000)
    assert_allclose(list(boot.se.values()), expected["notebook_se"], 0.15)
    assert_allclose(boot.conf_int(method="percentile"), expected["notebook_ci"], 0.1)
