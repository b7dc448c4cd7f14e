"""Every estimator with every covariance and every scheme, as the manual's table says."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxest as jx
from tests.models import unit_normal

rng = np.random.default_rng(0)
X = np.c_[np.ones(60), rng.normal(size=60)]
DATA = {"x": X, "y": X @ [1, 2] + rng.normal(size=60), "g": np.arange(60) // 5, "row": np.arange(60)}
NORMAL = {"response": "y", "support": "real"}
HALVES = [{name: column[half] for name, column in DATA.items()} for half in (slice(30), slice(30, 60))]


def term(b, row):
    return unit_normal(row["x"] @ b, row["y"])


def two_halves(b, row, z):
    return np.log(0.5) + term(b, row)


def split_error(b, row, z):
    return jax.scipy.stats.norm.logpdf(row["y"], row["x"] @ b + 0.6 * z["row"], 0.8)


def least_squares(data, w):
    return jnp.linalg.solve((data["x"].T * w) @ data["x"], (data["x"].T * w) @ data["y"])


# All of these are the same regression.
ESTIMATORS = {
    "`mle`": lambda **o: jx.mle(term, np.zeros(2), DATA, **NORMAL, **o),
    "`mle` with no distribution": lambda **o: jx.mle(term, np.zeros(2), DATA, **o),
    "`mle` with `group=`": lambda **o: jx.mle(
        lambda b, r: term(b, r).sum(), np.zeros(2), DATA, group="row", **o
    ),
    "`mle` with `per_row=False`": lambda **o: jx.mle(
        lambda b, d, w: w @ term(b, d), np.zeros(2), DATA, per_row=False, **o
    ),
    "`mle` in parts": lambda **o: jx.mle([(term, half) for half in HALVES], np.zeros(2), **o),
    "`m_estimate`": lambda **o: jx.m_estimate(lambda b, row: -7 * term(b, row), np.zeros(2), DATA, **o),
    "`nls`": lambda **o: jx.nls(lambda b, row: row["x"] @ b, np.zeros(2), DATA, response="y", **o),
    "`gmm`": lambda **o: jx.gmm(lambda b, row: row["x"] * (row["y"] - row["x"] @ b), np.zeros(2), DATA, **o),
    "`mixture`": lambda **o: jx.mixture(two_halves, np.zeros(2), DATA, states=2, **NORMAL, **o),
    "`mixed`": lambda **o: jx.mixed(split_error, np.zeros(2), DATA, random={"row": ()}, **NORMAL, **o),
    "`posterior`": lambda **o: jx.posterior(term, np.zeros(2), DATA, prior=lambda b: 0.0, **NORMAL, **o),
    "`penalized` with `l2`": lambda **o: jx.penalized(term, np.zeros(2), DATA, l2=1e-12, **NORMAL, **o),
    "`estimate`": lambda **o: jx.estimate(least_squares, DATA, **o),
}
COVARIANCES = {
    "observed": ["observed"],
    "expected": ["expected"],
    "opg": ["opg"],
    "HC0, HC1": ["HC0", "HC1"],
    "HC2, HC3": ["HC2", "HC3"],
    "CR0, CR1, CR1S": [jx.Cluster("g", kind=kind) for kind in ("CR0", "CR1", "CR1S")],
    "CR2, CR3": [jx.Cluster("g", kind=kind) for kind in ("CR2", "CR3")],
    "HAC": [jx.HAC(2)],
}


def documented():
    lines = (Path(__file__).parents[2] / "docs" / "inference.md").read_text(encoding="utf-8").splitlines()
    heading, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in lines[next(i for i, line in enumerate(lines) if line.startswith("| estimator |")) :][
            : len(ESTIMATORS) + 2
        ]
    )
    return {(row[0], column): cell != "raises" for row in rows for column, cell in zip(heading[1:], row[1:])}


@functools.cache
def reference(cov):
    return ESTIMATORS["`mle`"](cov=cov)


@pytest.mark.parametrize("column", COVARIANCES)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_cell(name, column):
    for cov in COVARIANCES[column]:
        if not documented()[name, column]:
            for call in (
                lambda cov=cov: ESTIMATORS[name](cov=cov),
                lambda cov=cov: ESTIMATORS[name]().with_cov(cov),
            ):
                with pytest.raises(ValueError, match="needs"):
                    call()
            continue
        found, expected = ESTIMATORS[name](cov=cov), reference(cov)
        residual_sd = np.linalg.norm(DATA["y"] - X @ expected.params) / 58**0.5
        scale = residual_sd if name == "`nls`" and column in ("observed", "expected") else 1
        is_centred = name == "`mle` in parts" and column.startswith("HC")
        assert_allclose(found.se, scale * expected.se, rtol=0.03 if is_centred else 1e-6)
        assert_allclose(ESTIMATORS[name]().with_cov(cov).cov, found.cov, rtol=1e-6)

        slope = found.delta(lambda b: 2 * b[1])
        assert_allclose([slope.params, slope.se], [2 * expected.params[1], 2 * found.se[1]], rtol=1e-6)
        wald = found.test(lambda b: b[1] - 2)
        assert_allclose(wald.p_value, found.summary(null=2).p_value.iloc[1], rtol=1e-6)
        assert "std. error" in str(found)
        if isinstance(found, jx.Fit):
            # The objective is quadratic, so the tests differ only in where they take the scores' variance.
            ratio, score = (found.test(lambda b: b[1] - 2, method) for method in ("lr", "score"))
            plain = found.with_cov("observed") if column == "opg" else found
            assert_allclose(found.profile().conf_int(), plain.conf_int(), rtol=1e-6)
            assert_allclose(ratio.p_value, plain.test(lambda b: b[1] - 2).p_value, rtol=1e-6)
            assert_allclose(
                score.statistic, wald.statistic, rtol=1e-6 if column in ("observed", "expected") else 0.5
            )

    if documented()[name, column]:
        boot = slope.bootstrap(20)
        assert_allclose(
            boot.replicates[3, 0],
            2 * np.polyfit(X[:, 1], DATA["y"], 1, w=boot.weights(3) ** 0.5)[0],
            atol=1e-4,
        )
        assert np.isfinite(boot.conf_int()).all() and ("Block" in str(boot)) == (column == "HAC")


def fresh_errors(key, params, data):
    def drawn(own):
        return own | {"y": own["x"] @ params + jax.random.normal(key, (60,))[own["row"]]}

    return [drawn(own) for own in data] if isinstance(data, list) else drawn(data)


@functools.cache
def resampled(name, scheme):
    return ESTIMATORS[name](cov="HC0").bootstrap(60, scheme)


@pytest.mark.parametrize(
    "scheme", ["pairs", "bayesian", "poisson", "jackknife", "wild", jx.Blocks(3), "parametric", fresh_errors]
)
@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.slow
def test_scheme(name, scheme):
    if scheme == "parametric" and not documented()[name, "expected"] and name != "`mixed`":
        with pytest.raises(ValueError, match="needs the distribution"):
            resampled(name, scheme)
        return
    boot = resampled(name, scheme)
    if scheme == "parametric":
        assert_allclose(boot.se, reference("observed").se, rtol=0.3)
    elif scheme != "wild" and not callable(scheme):
        assert_allclose(boot.replicates[7], least_squares(DATA, boot.weights(7)), atol=1e-5)
    methods = ["normal"] if scheme == "jackknife" else ["percentile", "basic", "normal", "bca"]
    methods += ["studentized"] * (scheme in ("pairs", "wild"))
    limits = np.array([boot.conf_int(0.6, method) for method in methods])
    assert (limits[..., 0] < boot.flat).all() and (boot.flat < limits[..., 1]).all()
    if scheme != "parametric" and (name != "`mle` in parts" or callable(scheme)):  # else other draws
        assert_allclose(limits, [resampled("`mle`", scheme).conf_int(0.6, m) for m in methods], atol=1e-4)
