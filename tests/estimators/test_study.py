"""Simulation studies, against exact distributions and against fits made one at a time."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxest as jx
from jaxest._resampling import simulations
from tests.models import logit, unit_normal


def normals(key, n=10, effect=0.0):
    return effect + jax.random.normal(key, (n,))


def data_of(generate, i, **values):
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, generate(jax.random.fold_in(jax.random.key(0), i), **values))


def assert_within_error(table, figure, expected):
    assert (abs(table[figure] - np.array(expected)) <= 3.5 * table[f"{figure}_mcse"]).all()


@pytest.mark.slow
def test_the_wald_intervals_coverage_is_the_exact_binomial_sum():
    def wald(y):
        return jx.Estimate(y.mean(dtype=float), y.var(dtype=float) / len(y))

    sizes = [10, 30, 100, 500]
    study = jx.study(
        lambda key, n: jax.random.bernoulli(key, 0.3, (n,)), wald, 0.3, 40_000, design={"n": sizes}
    )
    exact = []
    for n in sizes:
        p = np.arange(n + 1) / n
        exact.append(
            stats.binom.pmf(range(n + 1), n, 0.3)
            @ (abs(p - 0.3) <= stats.norm.ppf(0.975) * np.sqrt(p * (1 - p) / n))
        )
    assert_within_error(study.summary(), "coverage", exact)
    assert_allclose(
        study.summary().coverage_mcse, np.sqrt(np.multiply(exact, np.subtract(1, exact)) / 40_000), rtol=0.05
    )


@pytest.mark.slow
def test_every_figure_and_a_power_curve_for_students_t(compilations):
    def estimate(y):
        fit = jx.nls(lambda m, y: m, 0.0, y)
        return {"t": fit, "test": fit.test(lambda m: m), "median": jnp.median(y)}

    effects = np.array([0.0, 0.5, 0.7, 1.0])
    study = jx.study(normals, estimate, lambda effect: effect, 5000, design={"effect": effects})
    table = study.summary(level=0.9)
    t, critical, c4 = table.xs("t", level="method"), stats.t.ppf(0.95, 9), stats.chi(9).mean() / 3
    power = stats.f(1, 9).sf(critical**2), *stats.ncf(1, 9, 10 * effects[1:] ** 2).sf(critical**2)
    expected = {"bias": 0, "sd": 0.1**0.5, "rmse": 0.1**0.5, "mean_se": c4 * 0.1**0.5, "coverage": 0.9}
    for figure, value in (expected | {"width": 2 * critical * c4 * 0.1**0.5, "rejection": power}).items():
        assert_within_error(t, figure, value)
    assert_allclose(t.sd_mcse, (0.1 / 2 / 5000) ** 0.5, rtol=0.1)
    assert_allclose(table.xs("test", level="method").rejection, t.rejection)
    assert table.xs("median", level="method").coverage.isna().all() and not table.failed.any()
    assert_allclose(
        study.estimates.loc[(0.5, "median", 7), "value"], np.median(data_of(normals, 7, effect=0.5))
    )
    assert_allclose(study.plot("rejection", 0.9).containers[0][0].get_ydata(), t.rejection)
    assert len(study.plot_standardised("theta")) == 4 and "effect=0.5, t, theta" in str(study)
    plt.close("all")

    compilations.clear()
    longer = jx.study(normals, estimate, lambda effect: effect, 5300, design={"effect": [0.3, 0.5]}, seed=0)
    assert not compilations
    pd.testing.assert_frame_equal(study.extend(300).records().loc[0.5], longer.records().loc[0.5])


def binary(key, n=14):
    x = jnp.c_[jnp.ones(n), jnp.linspace(-1, 1, n)]
    return {"x": x, "y": jax.random.bernoulli(key, jax.nn.sigmoid(x @ np.array([0.0, 2.0])))}


@pytest.mark.parametrize("most_in_python", [400, 0])
@pytest.mark.slow
def test_each_replicate_equals_its_own_fit_failures_included(most_in_python, monkeypatch):
    def estimate(data):
        fit = jx.mle(logit, np.zeros(2), data)
        return {"fit": fit, "plain": fit.params, "mean": jnp.full(2, data["y"].mean())}

    monkeypatch.setattr(simulations, "_MOST_IN_PYTHON", most_in_python)
    study = jx.study(binary, estimate, [0.0, 2.0], 80, progress=False)
    fits = [jx.mle(logit, np.zeros(2), data_of(binary, i), throw=False) for i in range(80)]
    ok, records = np.array([fit.ok for fit in fits]), study.records().loc["fit"]
    limits = np.array([fit.conf_int() for fit in fits])
    assert 0 < (~ok).sum() < 20 and study.failures == {"diverged": 2 * (~ok).sum()}
    assert list(records.status[::2]) == [fit.status for fit in fits]
    assert_allclose(records[["conf_low", "conf_high"]], limits.reshape(-1, 2), rtol=1e-6, atol=1e-7)
    assert (study.estimates.loc["plain", "value[1]"][~ok] == np.inf).all()
    table = study.summary()
    assert_allclose(
        table.loc["fit"].coverage, ((limits[..., 0] <= [0, 2]) & (limits[..., 1] >= [0, 2])).mean(0)
    )
    assert_allclose(
        table.loc["plain"].bias, np.mean([fit.flat for fit in fits if fit.ok], 0) - [0, 2], atol=1e-7
    )
    assert list(table.failed) == [(~ok).sum()] * 4 + [0, 0]


def inner(y):
    fit = jx.mle(unit_normal, 0.0, y)
    return {
        "profile": fit.profile(),
        "refits": fit.bootstrap(99),
        "plain": jx.bootstrap(jnp.mean, y, 99).using("basic"),
    }


@pytest.mark.slow
def test_profiles_and_bootstraps_inside_are_the_same_compiled_or_not():
    compiled = jx.study(normals, inner, 0.0, 400, progress=False)
    in_python = jx.study(lambda key: np.asarray(normals(key)), inner, 0.0, 4, progress=False)
    assert "plain Python" in str(in_python) and "plain Python" not in str(compiled)
    pd.testing.assert_frame_equal(
        compiled.records().query("replicate < 4"), in_python.records(), rtol=1e-4, atol=1e-5
    )
    assert_within_error(compiled.summary(0.5).loc["profile"], "coverage", 0.5)
    assert_allclose(compiled.summary(0.5).loc["profile"].width, 2 * stats.norm.ppf(0.75) / 10**0.5, rtol=1e-6)


def test_an_inner_bootstrap_gets_fresh_draws():
    study = jx.study(
        normals, lambda y: jx.bootstrap(jnp.mean, np.arange(10.0), 2).replicates[0, 0], 4.5, 2000
    )
    assert_within_error(study.summary(), "sd", np.arange(10).std() / 10**0.5)


def test_labels_that_are_the_same_in_every_replicate_stay_concrete():
    def generate(key):
        return {"y": normals(key, 12), "arm": np.array(list("ab" * 6)), "g": jnp.arange(12) // 3}

    def estimate(data):
        return jx.nls(
            lambda p, row: p["m"][row["arm"]], {"m": jx.per("arm")}, data, response="y", cov=jx.Cluster("g")
        )

    study = jx.study(generate, estimate, {"m[b]": 0.0}, 5)
    assert "plain Python" not in str(study) and list(study.summary().bias.isna()) == [True, False]
    assert_allclose(
        study.records().loc[3, ["conf_low", "conf_high"]],
        estimate(data_of(generate, 3)).conf_int(),
        rtol=1e-6,
    )


def test_a_generator_outside_jax_is_not_frozen_by_tracing():
    rng = np.random.default_rng(0)
    study = jx.study(lambda key: rng.normal(size=4) + 0 * normals(key, 4), np.mean, 0.0, 1000)
    assert_within_error(study.summary(), "sd", 0.5)
    noisy = jx.study(normals, lambda y: y[0] + rng.normal(), 0.0, 1000)
    assert_within_error(noisy.summary(), "sd", 2**0.5)


def test_an_interrupted_study_keeps_its_cells():
    calls = iter(range(10**6))

    def mean(y):
        y = np.asarray(y)
        if next(calls) == 31:
            raise KeyboardInterrupt
        return y.mean()

    with pytest.warns(UserWarning, match="Interrupted"):
        part = jx.study(normals, mean, 0.0, 20, design={"n": [3, 4, 5]})
    assert "of 60 (interrupted)" in str(part) and len(part.summary()) == 2
    assert_allclose(
        part.extend().estimates, jx.study(normals, jnp.mean, 0.0, 20, design={"n": [3, 4, 5]}).estimates
    )


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((lambda key: np.ones(3), jnp.mean, 0.0), {}, "do not depend on the key"),
        ((normals, jnp.mean, 0.0), {"design": {"size": [1]}}, "no such argument"),
        ((normals, lambda y: {"a": y[0]}, {"a": 0.0, "A": 1.0}), {}, "truth names 'A'"),
        ((normals, lambda y: y[:3], [0.0, 1.0]), {}, r"shape \(2,\)"),
        (
            (
                normals,
                lambda y: jx.mle(lambda m, y: unit_normal(m[jnp.int64(3 + 0 * y)], y), np.zeros(1), y),
                0.0,
            ),
            {},
            "out of range",
        ),
    ],
)
@pytest.mark.slow
def test_mistakes_raise(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        jx.study(*arguments, 4, **options)


def test_a_rare_draw_from_outside_jax_is_not_frozen():
    rng = np.random.default_rng(0)
    study = jx.study(lambda key: normals(key, 1) + 10 * (rng.random() < 0.1), jnp.mean, 1.0, 1000)
    assert_within_error(study.summary(), "bias", 0)


@pytest.mark.parametrize("mean", [jnp.mean, lambda y: np.asarray(y).mean()])
def test_a_changed_function_cannot_extend_a_study(mean):
    effect = 0.3
    study = jx.study(lambda key: normals(key, effect=effect), mean, 0.3, 4)
    effect = 10.0
    with pytest.raises(ValueError, match="have changed"):
        study.extend(4)


def test_with_several_optima_each_replicate_finds_its_own_fits():
    def generate(key):
        x = jnp.linspace(0, 6, 12)
        return {"x": x, "y": jnp.sin(1.3 * x) + 0.8 * normals(key, 12)}

    def estimate(data):
        return jx.m_estimate(lambda p, row: (row["y"] - jnp.sin(p * row["x"])) ** 2, 1.05, data)

    alone = [estimate(data_of(generate, i)).params for i in range(150)]
    assert_allclose(
        jx.study(generate, estimate, 1.3, 150, progress=False).estimates["theta"], alone, atol=1e-6
    )


def test_results_must_not_be_nested():
    with pytest.raises(TypeError, match="flat dict"):
        jx.study(normals, lambda y: [jx.Estimate(y[0], 1.0)], None, 2)
