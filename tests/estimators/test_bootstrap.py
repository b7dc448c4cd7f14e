"""The bootstrap of plain statistics."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import jaxest as jx
from tests.models import D2, answers, simple_logit
from tests.resampling.test_intervals import CITIES

Y = np.random.default_rng(0).exponential(size=31)
FRAME = pd.DataFrame(
    {"y": Y, "g": np.arange(31) ** 2 // 100, "arm": list("ab" * 16)[:31], "unused": np.nan}, index=Y
)


def assert_replicates(boot, statistic):
    for i in (0, len(boot.replicates) - 1):
        assert_allclose(
            boot.replicates[i], statistic(np.repeat(np.arange(31), boot.weights(i).astype(int))), rtol=1e-12
        )


def test_compiled_and_plain_python_medians_agree_with_scipy():
    compiled, threaded = (jx.bootstrap(median, Y, 500) for median in (jnp.median, np.median))
    assert_array_equal(compiled.replicates, threaded.replicates)
    assert "threads" in str(threaded) and "threads" not in str(compiled)
    assert_replicates(compiled, lambda rows: np.median(Y[rows]))


def test_bca_equals_scipys_on_the_same_replicates():
    boot = jx.bootstrap(jnp.std, Y, 50_000)
    theirs = scipy.stats.bootstrap(
        (Y,),
        np.std,
        n_resamples=0,
        bootstrap_result=type("", (), {"bootstrap_distribution": boot.replicates[:, 0]}),
    )
    assert_allclose(boot.conf_int()[0], theirs.confidence_interval, rtol=1e-3)


def test_studentized_by_the_inner_jackknife_is_near_rs():
    boot = jx.bootstrap(lambda d: d["x"].sum() / d["u"].sum(), CITIES, 20_000)
    assert_allclose(
        boot.conf_int(method="studentized")[0],
        answers("bootstrap_bigcity")["large_ci_studentized"],
        rtol=3e-3,
    )


@pytest.mark.parametrize("scheme", ["pairs", "poisson", "jackknife", jx.Blocks(2)])
@pytest.mark.parametrize("units", [{}, {"cluster": "g"}, {"cluster": np.r_[0, np.arange(30) // 3]}])
def test_rows_and_weights_give_the_same_replicates(scheme, units):
    on_rows = jx.bootstrap(lambda d: np.mean(d["y"] ** 2), FRAME, 8, scheme, **units)
    weighted = jx.bootstrap(lambda d, w: w @ d["y"] ** 2 / w.sum(), FRAME, 8, scheme, **units)
    assert_allclose(on_rows.replicates, weighted.replicates, rtol=1e-12)
    assert_allclose(on_rows.conf_int(), weighted.conf_int(), rtol=1e-9)
    assert_replicates(on_rows, lambda rows: np.mean(Y[rows] ** 2))


def test_a_cluster_arrives_whole_and_a_stratum_keeps_its_place():
    rows = jx.bootstrap(lambda t: t, np.arange(6.0), 30, cluster=[0, 1, 2, 0, 1, 2]).replicates
    assert (rows[:, 1::2] - rows[:, ::2] == 3).all()
    rows = jx.bootstrap(lambda t: t, np.arange(6.0), 30, strata=[0, 1, 0, 1, 0, 1]).replicates
    assert (rows % 2 == [0, 1, 0, 1, 0, 1]).all() and rows.std(0).all()


@pytest.mark.parametrize("frame", [FRAME, pl.from_pandas(FRAME)])
def test_a_frames_own_methods_keep_their_meaning(frame):
    boot = jx.bootstrap(lambda d: d["y"].std(), frame, 20)
    assert boot.params == pytest.approx(Y.std(ddof=1))
    assert_replicates(boot, lambda rows: Y[rows].std(ddof=1))


def test_text_columns_and_a_series_as_the_result():
    by_arm = jx.bootstrap(lambda d: d.groupby("arm")["y"].mean(), FRAME, 20, strata="arm")
    masked = jx.bootstrap(lambda d: jnp.where(d["arm"] == "a", d["y"], 0).sum() / 16, FRAME, 20, strata="arm")
    assert by_arm.names == ["a", "b"]
    assert_allclose(masked.replicates[:, 0], by_arm.replicates[:, 0], rtol=1e-12)


def test_missing_values_and_frequency_weights():
    gappy = {"y": np.append(Y, np.nan), "unused": np.full(32, np.nan)}
    with pytest.raises(ValueError, match=r"missing.*column 'y', row 31"):
        jx.bootstrap(lambda d: d["y"].mean(), gappy)
    clean = jx.bootstrap(jnp.mean, Y, 20)
    assert_allclose(
        jx.bootstrap(lambda d: d["y"].mean(), gappy, 20, missing="drop").replicates, clean.replicates
    )
    counts = np.arange(31) % 3
    weighted, repeated = (
        jx.bootstrap(jnp.mean, Y, 200, freq_weights=counts),
        jx.bootstrap(jnp.mean, Y.repeat(counts), 200),
    )
    assert_allclose(weighted.summary(), repeated.summary())


def test_a_fit_inside_fails_as_its_own_bootstrap_does():
    inside = jx.bootstrap(lambda d: jx.mle(simple_logit, {"a": 0.0, "b": 0.0}, d).params["b"], D2, 60)
    for i, (slope,) in enumerate(inside.replicates):
        exact = jx.mle(simple_logit, {"a": 0.0, "b": 0.0}, D2, freq_weights=inside.weights(i), throw=False)
        assert slope == pytest.approx(exact.params["b"]) if exact.ok else not np.isfinite(slope)
    assert inside.failures == {"diverged": (~np.isfinite(inside.replicates)).sum()}


def test_a_replicate_that_raises_is_counted():
    def picky(y):
        if Y[0] not in np.asarray(y):
            raise ValueError("one class only")
        return np.mean(y)

    boot = jx.bootstrap(picky, Y, 50)
    assert boot.failures == {
        "raised": sum(boot.weights(i)[0] == 0 for i in range(50))
    } and "one class only" in " ".join(str(boot).split())


def test_an_interrupted_run_keeps_its_replicates_and_can_be_finished():
    calls = iter(range(10**6))

    def slow_mean(y):
        y = np.asarray(y)
        if next(calls) == 60:
            raise KeyboardInterrupt
        return y.mean()

    with pytest.warns(UserWarning, match="Interrupted after"):
        part = jx.bootstrap(slow_mean, Y, 200)
    whole = jx.bootstrap(jnp.mean, Y, 200).replicates
    assert 2 <= len(part.replicates) < 200 and "of 200 (interrupted)" in str(part)
    assert_allclose(part.replicates, whole[: len(part.replicates)])
    assert_allclose(part.extend().replicates, whole)


def test_a_scheme_of_the_users_own_gets_the_statistic():
    boot = jx.bootstrap(jnp.mean, Y, 5000, lambda key, mean, y: mean * jax.random.exponential(key, y.shape))
    assert boot.se == pytest.approx(Y.mean() / 31**0.5, rel=0.04)


@pytest.mark.parametrize(
    ("statistic", "options", "message"),
    [
        (jnp.mean, {"scheme": "bayesian"}, r"statistic\(data, w\)"),
        (jnp.mean, {"scheme": "wild"}, "jx.estimate"),
        (jnp.mean, {"scheme": "parametric"}, "needs a model"),
        (jnp.mean, {"prob_weights": Y}, "applies them"),
        (lambda y, w: y.mean(), {}, "ignores w"),
        (lambda y: Y.mean(), {}, "ignores the data"),
        (lambda y: jnp.log(-y.mean()), {}, "not finite on the whole data"),
    ],
)
def test_bad_requests(statistic, options, message):
    with pytest.raises(ValueError, match=message):
        jx.bootstrap(statistic, Y, 20, **options)


def test_samples_of_different_sizes_are_refused():
    with pytest.raises(ValueError, match="as strata="):
        jx.bootstrap(lambda d: d[0].mean() - d[1].mean(), (Y, Y[:10]))


def test_a_series_is_matched_by_label():
    boot = jx.bootstrap(lambda d: d["arm"].value_counts(), FRAME, 20)
    assert_allclose(boot.replicates[:, 0], [boot.weights(i)[::2].sum() for i in range(20)])


@pytest.mark.parametrize("mean", [jnp.mean, lambda y: np.asarray(y).mean()])
def test_bootstraps_made_in_a_loop_keep_their_own_statistics(mean):
    data, boots = {"up": Y, "down": -Y}, []
    for name in data:
        boots.append(jx.bootstrap(lambda d: mean(d[name]), data, 199))  # noqa: B023
    assert_allclose(boots[0].conf_int(), jx.bootstrap(jnp.mean, Y, 199).conf_int())
    with pytest.raises(ValueError, match="have changed"):
        boots[0].conf_int(method="studentized")


def test_a_statistic_that_needs_every_row_gets_percentile_limits():
    boot = jx.bootstrap(lambda y: y.reshape(5, 6).mean(), Y[:30], 99)
    assert_array_equal(boot.conf_int(), boot.conf_int(method="percentile"))
    assert "BCa is not defined" in str(boot)


def test_constant_data_are_no_mistake():
    boot = jx.bootstrap(lambda y, w: w @ y / w.sum(), np.ones(20), 50)
    assert boot.se == 0 and "The same in every replicate" in str(boot)


class Tossing:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, y):
        return y.mean() + 2.0 * (self.rng.random() < 0.5)


@pytest.mark.parametrize("statistic", [Tossing(), lambda y: y.mean() + np.random.default_rng().normal()])
def test_a_statistic_that_draws_from_numpy_draws_afresh_in_each_replicate(statistic):
    boot = jx.bootstrap(statistic, Y, 2000)
    assert_allclose(boot.se, (1 + Y.var() / 31) ** 0.5, rtol=0.1)
    assert "plain Python" in str(boot)
