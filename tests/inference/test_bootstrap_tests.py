"""Bootstrap p-values, against exact ones."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxest as jx
from tests.results.test_grid import DATA, ESTIMATORS, X

Y = DATA["y"]


def clustered_t(y, null):
    bread = np.linalg.inv(X.T @ X)
    beta = bread @ X.T @ y
    sums = (X * (y - X @ beta)[:, None]).reshape(12, 5, 2).sum(1) @ bread
    return (beta[1] - null) / np.sqrt(12 / 11 * (sums[:, 1] ** 2).sum())


@pytest.mark.parametrize("name", ["`nls`", "`m_estimate`"])
def test_the_wild_test_is_cameron_gelbach_and_millers(name):
    restricted = 1.8 * X[:, 1] + np.mean(Y - 1.8 * X[:, 1])
    signs = np.array(list(itertools.product([-1, 1], repeat=12))).repeat(5, 1)
    every = np.array([clustered_t(restricted + own * (Y - restricted), 1.8) ** 2 for own in signs])
    fit = ESTIMATORS[name](cov=jx.Cluster("g"))
    test = fit.bootstrap_test(lambda b: b[1] - 1.8, 50_000)
    assert_allclose(test.statistic, clustered_t(Y, 1.8) ** 2, rtol=1e-6)
    assert abs(test._replicates[:200, None] - every).min(1).max() < 1e-6
    assert test.p_value == pytest.approx((every >= test.statistic - 1e-9).mean(), abs=3 * test.p_value_mcse)
    assert fit.bootstrap_test(fit.refit(fix={"theta[1]": 1.8}), 50_000).p_value == test.p_value
    assert "12 clusters of g" in " ".join(str(test).split())
    ax = test.plot()
    assert ax.lines[0].get_xdata()[0] == test.statistic
    assert sum(bar.get_height() * bar.get_width() for bar in ax.patches) == pytest.approx(1)


@pytest.mark.slow
def test_the_parametric_test_of_a_variance_on_its_bound_is_exact():
    y = np.array([2, -2, 1, -2, 1.5, -1])
    fit = jx.mle(
        lambda t, y: jax.scipy.stats.norm.logpdf(y, 0, (1 + t) ** 0.5), jx.positive(1.0), y, support="real"
    )
    test = fit.bootstrap_test(lambda t: t, 10_000, progress=False)
    assert test.statistic == pytest.approx(4.271999, rel=1e-6)
    assert test.p_value == pytest.approx(stats.chi2.sf(y @ y, 6), abs=3 * test.p_value_mcse)
    assert (test._replicates < 1e-6).mean() == pytest.approx(stats.chi2.cdf(6, 6), abs=0.015)
    with pytest.raises(ValueError, match="on a bound"):
        fit.bootstrap_test(lambda t: t, scheme="wild")


def test_the_wild_test_rejects_distant_nulls_when_the_scale_is_free():
    fit = jx.mle(
        lambda p, row: jax.scipy.stats.norm.logpdf(row["y"], row["x"] @ p[:2], jax.numpy.exp(p[2])),
        np.zeros(3),
        DATA,
    )
    for null in (0.9, 0.0, -3.0):
        test = fit.bootstrap_test(lambda p, null=null: p[1] - null, cluster="g")
        assert test.statistic == pytest.approx(clustered_t(Y, null) ** 2, rel=1e-6) and test.p_value < 0.01
