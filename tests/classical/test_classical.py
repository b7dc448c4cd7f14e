import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.stats import proportion as peer
from statsmodels.stats.weightstats import zconfint

import jaxest as jx
from jaxest import classical
from tests.models import answers

X, Y = (np.random.default_rng(n).normal(1, n / 10, n) for n in (12, 20))


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (lambda: classical.mean(X), stats.ttest_1samp(X, 0)),
        (lambda: classical.mean_difference(X, Y), stats.ttest_ind(X, Y, equal_var=False)),
        (lambda: classical.mean_difference(X, Y, equal_variance=True), stats.ttest_ind(X, Y)),
        (lambda: classical.mean_difference(X, Y[:12], paired=True), stats.ttest_rel(X, Y[:12])),
    ],
)
def test_t_intervals_equal_scipys(found, expected):
    row = found().summary(0.9).iloc[0]
    assert_allclose(
        [row.statistic, row.p_value, found().df], [expected.statistic, expected.pvalue, expected.df]
    )
    assert_allclose([row.conf_low, row.conf_high], expected.confidence_interval(0.9))


def test_z_intervals():
    assert_allclose(classical.mean(X, sd=X.std(ddof=1)).conf_int()[0], zconfint(X))
    assert_allclose(classical.mean_difference(X, Y, sd=(3, 4)).se, (9 / 12 + 16 / 20) ** 0.5)


def test_variances_equal_r():
    """R's var.test on its sleep data, by group."""
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    row = classical.variance_ratio(first, second).summary().iloc[0]
    assert_allclose(
        [row.estimate, row.p_value, row.conf_low, row.conf_high], [0.79834, 0.7427, 0.198297, 3.214123], 1e-4
    )


@pytest.mark.parametrize(
    "estimate",
    [
        lambda: classical.variance(X),
        lambda: classical.variance(X, mean=1),
        lambda: classical.variance_ratio(X, Y),
        lambda: classical.proportion(7, 30),
        lambda: classical.proportion(7, 30, method="clopper-pearson"),
    ],
)
def test_a_limit_is_where_the_test_just_rejects(estimate):
    found = estimate()
    assert_allclose([found.summary(null=limit).p_value.item() for limit in found.conf_int(0.9)[0]], 0.1)
    assert "Intervals" in str(found)


def test_a_study_sees_the_exact_interval_and_its_coverage():
    study = jx.study(lambda key: 2 * jax.random.normal(key, (4,)), classical.variance, 4.0, 1000).summary()
    assert abs(study.coverage.item() - 0.95) < 3 * study.coverage_mcse.item()


def test_proportions_equal_r():
    expected = answers("proportions_pima")
    for method, key in [("wilson", "wilson"), ("clopper-pearson", "clopper_pearson")]:
        assert_allclose(classical.proportion(256, 332, method=method).conf_int()[0], expected[key], 1e-10)
    limits = [
        classical.proportion(0, 20, method=method).conf_int()[0] for method in ("wilson", "clopper-pearson")
    ]
    assert_allclose(limits, np.transpose([[0, 0], expected["upper_zero_of_20"]]), 1e-10)
    assert_allclose(classical.proportion(418, 500).conf_int()[0], [0.8010, 0.8659], atol=5e-5)
    assert_allclose(
        classical.proportion([True] * 85 + [False] * 15).conf_int()[0], [0.7672, 0.9069], atol=5e-5
    )
    assert_allclose(classical.proportion(7, 30, method="wald").conf_int()[0], peer.proportion_confint(7, 30))


def test_a_proportion_of_zero_has_no_wald_error():
    found = classical.proportion(0, 20)
    assert np.isnan(found.se) and np.isnan(found.delta(lambda p: 100 * p).se)


@pytest.mark.parametrize("counts", [(56, 70, 48, 80), (0, 10, 0, 20), (10, 10, 3, 20)])
def test_a_difference_of_proportions_equals_statsmodels(counts):
    found = classical.proportion_difference(counts[:2], counts[2:])
    assert_allclose(found.conf_int()[0], peer.confint_proportions_2indep(*counts, method="newcomb"))
    expected = peer.proportions_ztest(counts[::2], counts[1::2])[1] if counts[0] else 1
    assert_allclose(found.summary().p_value, expected)


def test_quantile_limits_are_the_order_statistics_that_the_binomial_picks():
    found = classical.quantile(np.arange(100, 0, -1), [0.5, 0.99])
    assert found.names == ["50%", "99%"]
    assert_allclose(found.conf_int(), [[40, 61], [97, np.inf]])
    assert_allclose(found.summary(null={"50%": 40.5}).p_value, [2 * stats.binom.cdf(40, 100, 0.5), np.nan])


def test_the_band_of_a_distribution_function():
    found = classical.ecdf([3, 1, 2, 2] * 50)
    assert_allclose(found([0, 1, 2.5, 3]), [0, 0.25, 0.75, 1])
    assert_allclose(
        found.conf_int(at=[2, 3]), [[0.75 - 0.096032, 0.75 + 0.096032], [1 - 0.096032, 1]], atol=1e-6
    )
    assert list(found.summary().index) == [1, 2, 3]
    assert "Dvoretzky" in str(found) and found.plot().lines


def test_a_density_is_the_mean_of_its_kernels():
    kernels, found = stats.norm.pdf([[0.0], [2.0]], Y, 0.7), classical.kde(Y, bandwidth=0.7)
    table = found.summary(at=[0, 2])
    assert_allclose([table.estimate, table.std_error], [kernels.mean(1), stats.sem(kernels, 1)])
    assert_allclose(classical.kde(Y, bandwidth="scott")(1.0), stats.gaussian_kde(Y)(1.0))
    assert_allclose(np.trapezoid(classical.kde(Y)(found.points), found.points), 1, atol=0.01)


@pytest.mark.parametrize(
    "form", [tuple, np.float32, pl.Series, lambda x: pd.Series(x, dtype="Int64"), pd.DataFrame]
)
def test_data_as_people_hold_it(form):
    assert_allclose(classical.mean(form([1, 2, 3, 6])).conf_int(), classical.mean([1.0, 2, 3, 6]).conf_int())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: classical.mean([1, None, 3]), "missing or infinite value in column 'x', row 1"),
        (lambda: classical.mean([1]), "at least 2"),
        (lambda: classical.mean([2, 2]), "are equal"),
        (lambda: classical.mean(np.ones((3, 2))), "one number a row"),
        (lambda: classical.mean_difference(X, Y, paired=True), "12 rows in column 'x' and 20"),
        (lambda: classical.mean_difference(pd.Series(X), pd.Series(X)[::-1], paired=True), "another order"),
        (lambda: classical.mean_difference(X, X, paired=True, equal_variance=True), "applies only"),
        (lambda: classical.proportion(0.85, 100), "whole numbers"),
        (lambda: classical.proportion([0, 2]), "other than 0 or 1"),
        (lambda: classical.proportion(20, 20, method="wald"), "no width"),
        (lambda: classical.quantile(X, 50), "between 0 and 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
