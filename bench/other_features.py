"""The sub-packages' calls, beside the library that users would otherwise call."""

import functools

import jax
import numpy as np
import statsmodels.api as sm
from scipy import special, stats
from sklearn import metrics
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.proportion import proportion_confint

import jaxest as jx
from bench.cases import Job
from bench.fit_features import SIZES
from bench.network_tasks import TASKS


def _scored(n):
    """Labels, and a classifier's logits for them."""
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=n)
    return 1 * (rng.logistic(size=n) < logits), logits


def mean(n):
    x = _scored(n)[1]
    return Job(
        lambda: jx.classical.mean(x).conf_int()[0],
        "SciPy",
        lambda: stats.ttest_1samp(x, 0).confidence_interval(),
    )


def proportion(n):
    y = _scored(n)[0]
    return Job(
        lambda: jx.classical.proportion(y).conf_int()[0],
        "statsmodels",
        lambda: proportion_confint(y.sum(), n, method="wilson"),
    )


def quantile(n):
    x = _scored(n)[1]
    return Job(
        lambda: jx.classical.quantile(x).conf_int()[0],
        "SciPy",
        lambda: stats.quantile_test(x).confidence_interval(),
    )


def density(n):
    x, grid = _scored(n)[1], np.linspace(-6, 6, 200)
    return Job(
        lambda: jx.classical.kde(x, bandwidth=0.3)(grid),
        "SciPy",
        lambda: stats.gaussian_kde(x, 0.3 / x.std(ddof=1))(grid),
    )


def auc(n):
    y, logits = _scored(n)
    return Job(
        lambda: jx.evaluate.auc(y, logits).params,
        "scikit-learn, no error",
        lambda: metrics.roc_auc_score(y, logits),
    )


def f1(n):
    y, logits = _scored(n)

    def statistic(y, guess, axis):
        return 2 * (y * guess).sum(axis) / (y + guess).sum(axis)

    options = {"paired": True, "n_resamples": 2000, "batch": 10**5 // n, "method": "percentile", "rng": 0}
    return Job(
        lambda: jx.evaluate.f1(y, 1 * (logits > 0), progress=False).se,
        "SciPy",
        lambda: stats.bootstrap((y, 1 * (logits > 0)), statistic, **options).standard_error,
        0.1,
    )


def paired_accuracies(n):
    y, logits = _scored(n)
    first, second = y == (logits > 0), y == (logits > 0.3)
    return Job(
        lambda: jx.evaluate.mcnemar(first, second).p_value + 1,
        "statsmodels",
        lambda: mcnemar(np.bincount(2 * first + second).reshape(2, 2)).pvalue + 1,
    )


def calibration(n):
    y, logits = _scored(n)
    return Job(lambda: jx.evaluate.calibration(y, logits=logits).conf_int())


def temperature(n):
    y, logits = _scored(n)
    return Job(
        lambda: jx.evaluate.temperature(y, logits=logits).flat,
        "statsmodels",
        lambda: 1 / sm.Logit(y, logits).fit(disp=0, cov_type="HC0").params,
    )


def ratings(n):
    rng = np.random.default_rng(0)
    first = rng.integers(20, size=n)
    second = (first + rng.integers(1, 20, size=n)) % 20
    won = 1.0 * (rng.logistic(size=n) < (first - second) / 10)

    def theirs():
        found = np.append(
            0, sm.Logit(won, (np.eye(20)[first] - np.eye(20)[second])[:, 1:]).fit(disp=0).params
        )
        return np.sort(found.mean() - found)

    return Job(lambda: -jx.evaluate.bradley_terry(first, second, won).flat, "statsmodels", theirs)


def distribution(n):
    x = np.random.default_rng(0).weibull(1.5, n)
    return Job(
        lambda: np.sort(jx.models.distribution("weibull", x).flat),
        "SciPy, no error",
        lambda: np.sort(stats.weibull_min.fit(x, floc=0)[::2]),
        1e-3,
    )


def discriminant(n):
    y = _scored(n)[0]
    x = np.random.default_rng(1).normal(size=(n, 10)) + y[:, None] / 3
    return Job(
        lambda: jx.models.discriminant(x, y).probabilities(x),
        "scikit-learn",
        lambda: LinearDiscriminantAnalysis(solver="lsqr").fit(x, y).predict_proba(x),
        0.01,
    )


def incomplete_gamma(n):
    shape, x = np.random.default_rng(0).uniform(0.5, 20, (2, n))
    return Job(lambda: jx.special.gammainc(shape, x), "SciPy", lambda: special.gammainc(shape, x))


def network(use, n):
    with jax.enable_x64(False):
        task = TASKS["regression"]()
        params, inputs, targets = task.start(0), task.inputs[:n], task.targets[:n]
    apply, options = task.module.apply, {"likelihood": task.likelihood}

    @jax.enable_x64(False)
    def ours():
        if use == "laplace":
            return jx.nn.laplace(apply, params, inputs, targets, **options).predict(inputs)
        fisher = jx.nn.fisher(apply, params, inputs, structure="kfac", **options)
        return jax.block_until_ready(jx.nn.prune(params, jx.nn.saliency(fisher, params), 0.5))

    return Job(ours)


JOBS = {
    "`classical.mean`": (SIZES, mean),
    "`classical.proportion`": (SIZES, proportion),
    "`classical.quantile`": (SIZES, quantile),
    "`classical.kde`": (SIZES, density),
    "`evaluate.auc`": (SIZES, auc),
    "`evaluate.f1`": ((1000, 20_000), f1),
    "`evaluate.mcnemar`": (SIZES, paired_accuracies),
    "`evaluate.calibration`": (SIZES, calibration),
    "`evaluate.temperature`": (SIZES, temperature),
    "`evaluate.bradley_terry`": (SIZES, ratings),
    "`models.distribution`": (SIZES, distribution),
    "`models.discriminant`": (SIZES, discriminant),
    "`special.gammainc`": (SIZES, incomplete_gamma),
    "`nn.laplace`, predicting": ((128, 1024), functools.partial(network, "laplace")),
    "`nn.prune`": ((128, 1024), functools.partial(network, "prune")),
}
