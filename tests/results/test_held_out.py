"""Cross-validation, against closed forms and refits by hand."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxest as jx
from tests.models import D1, unit_normal
from tests.results.test_grid import DATA, ESTIMATORS, X

Y = DATA["y"]
PRESS = sm.OLS(Y, X).fit().get_influence().resid_press ** 2


def held_out_errors(labels):
    errors = np.empty(60)
    for label in set(labels):
        out = labels == label
        errors[out] = (Y[out] - X[out] @ np.linalg.lstsq(X[~out], Y[~out])[0]) ** 2
    return errors


def squared_error(b, row):
    return ((row["y"] - row["x"] @ b) ** 2).sum()


@pytest.mark.parametrize(
    "name", ["`nls`", "`mle`", "`mle` with `group=`", "`mle` with `per_row=False`", "`mle` in parts"]
)
def test_leaving_out_one_row_is_the_press_statistic(name):
    losses = PRESS if name == "`nls`" else (PRESS + np.log(2 * np.pi)) / 2
    found = ESTIMATORS[name]().cross_validate("loo")
    assert_allclose(found.params, losses.mean(), rtol=1e-6)
    assert_allclose(found.se, losses.std(ddof=1) / 60**0.5, rtol=0.02 if "parts" in name else 1e-6)


def test_clusters_are_held_out_whole():
    fit, errors = ESTIMATORS["`gmm`"](cov=jx.Cluster("g")), held_out_errors(DATA["g"])
    found = fit.cross_validate("loo", squared_error)
    assert_allclose(
        [found.params, found.se],
        [errors.mean(), errors.reshape(12, 5).mean(1).std(ddof=1) / 12**0.5],
        rtol=1e-6,
    )
    with pytest.raises(ValueError, match="Pass loss="):
        fit.cross_validate()


def test_folds_are_equal_and_follow_the_seed():
    fit = ESTIMATORS["`nls`"]()
    own = fit.cross_validate(4, lambda b, row: {"slope": b[1], "error": squared_error(b, row)}, seed=1)
    slopes = (60 * own.influence + own.flat)[:, 0].round(9)  # the rows of one fold share its refit
    assert list(np.unique(slopes, return_counts=True)[1]) == [15] * 4
    assert_allclose(
        [own.params["error"], fit.cross_validate(4, seed=1).params], held_out_errors(slopes).mean(), rtol=1e-6
    )
    assert fit.cross_validate(4).params != own.params["error"]
    in_time = fit.with_cov(jx.HAC(2)).cross_validate(4)
    assert_allclose(in_time.params, held_out_errors(np.arange(60) // 15).mean(), rtol=1e-6)


def test_two_models_are_compared_row_by_row():
    fits = {"line": ESTIMATORS["`nls`"](), "level": jx.nls(lambda m, row: m, 0.0, DATA, response="y")}
    gain = jx.combine({name: fit.cross_validate("loo") for name, fit in fits.items()}).delta(
        lambda p: p["level"] - p["line"]
    )
    differences = ((Y - Y.mean()) * 60 / 59) ** 2 - PRESS
    assert_allclose(
        [gain.params, gain.se], [differences.mean(), differences.std(ddof=1) / 60**0.5], rtol=1e-6
    )


def test_frequency_weights_equal_repeated_rows():
    counts = [3, 0, 1, 5]
    fits = jx.mle(unit_normal, 0.0, D1, freq_weights=counts), jx.mle(unit_normal, 0.0, np.repeat(D1, counts))
    for folds in ("loo", 3):
        weighted, repeated = (fit.cross_validate(folds) for fit in fits)
        assert_allclose([weighted.params, weighted.se], [repeated.params, repeated.se], rtol=1e-6)


@pytest.mark.slow
def test_a_fold_that_cannot_be_predicted_raises():
    data = {"g": [0, 0, 0, 0, 0, 0, 0, 1], "y": np.arange(8.0)}
    fit = jx.mle(lambda m, row: unit_normal(m[row["g"]], row["y"]), np.zeros(2), data)
    with pytest.raises(ValueError, match=r"1 unidentified.*theta\[1\].*row 7"):
        fit.cross_validate("loo")
    with pytest.raises(ValueError, match="not finite in row 0"):
        jx.mle(unit_normal, 0.0, D1).cross_validate(2, lambda m, y: jnp.log(y - 1))
