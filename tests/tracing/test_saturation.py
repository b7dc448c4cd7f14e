import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from jax.scipy import special, stats
from numpy.testing import assert_allclose
from scipy import optimize
from scipy import special as exact

import jaxest as jx

# The last two rows are far out, and the very last is on the wrong side.
X = np.append(np.tile(np.arange(8.0), 300), [90, 90])
Y = np.append(np.tile([0, 0, 1, 0, 1, 0, 1, 1], 300), [1, 0])
SHARES = {
    "sigmoid": jax.nn.sigmoid,
    "reciprocal": lambda z: 1 / (1 + jnp.exp(-z)),
    "odds": lambda z: jnp.exp(z) / (jnp.exp(z) + 1),
    "normal": stats.norm.cdf,
}
DENSITIES = {
    "sum": lambda y, p: y * jnp.log(p) + (1 - y) * jnp.log(1 - p),
    "branches": lambda y, p: jnp.where(y == 1, jnp.log(p), jnp.log1p(-p)),
    "choice": lambda y, p: jnp.log(jnp.where(y == 1, p, 1 - p)),
    "scipy": stats.bernoulli.logpmf,
    "numpyro": lambda y, p: dist.Bernoulli(probs=p).log_prob(y),
}


@pytest.mark.parametrize(
    ("share", "density"),
    [*zip(SHARES, DENSITIES), ("normal", "numpyro"), ("normal", "sum"), ("sigmoid", "numpyro")],
)
def test_a_far_row_counts_in_full(share, density):
    def loglik(b, row):
        return DENSITIES[density](row["y"], SHARES[share](b[0] + b[1] * row["x"]))

    log_share = exact.log_ndtr if share == "normal" else exact.log_expit
    peer = optimize.minimize(
        lambda b: -log_share((2 * Y - 1) * (b[0] + b[1] * X)).sum(), [0, 0], method="Nelder-Mead", tol=1e-11
    )
    fit = jx.mle(loglik, np.zeros(2), {"x": X, "y": Y})
    assert_allclose([*fit.flat, -fit.loglik], [*peer.x, peer.fun], 1e-6)


@pytest.mark.parametrize(
    "loglik",
    [
        lambda rate, row: stats.poisson.logpmf(row["y"], rate * row["time"]),
        lambda rate, row: dist.Poisson(rate * row["time"]).log_prob(row["y"]),
        lambda rate, row: special.xlogy(row["y"].astype(int), rate * row["time"]) - rate * row["time"],
        lambda rate, row: stats.poisson.logpmf(row["y"], jnp.exp(jnp.log(rate) + jnp.log(row["time"]))),
    ],
)
def test_no_events_in_no_time_add_nothing(loglik):
    fit = jx.mle(loglik, jx.positive(1.0), {"time": [0, 1, 2], "y": [0, 1, 5]})
    assert_allclose([fit.params, fit.se], [2, 6**0.5 / 3])


def test_a_far_row_counts_inside_a_loop():
    def loglik(b, data):
        def step(_, row):
            return None, DENSITIES["sum"](row[1], jax.nn.sigmoid(b[0] + b[1] * row[0]))

        return jax.lax.scan(step, None, (data["x"], data["y"]))[1]

    fit = jx.mle(loglik, np.zeros(2), {"x": X, "y": Y}, per_row=False)
    peer = sm.Logit(Y, sm.add_constant(X)).fit(disp=0)
    assert_allclose([fit.flat, fit.se], [peer.params, peer.bse], 1e-6)


def test_a_row_far_below_its_ordered_category_counts_in_full():
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(size=3000), -90)
    y = np.append(np.digitize(x[:-1] + rng.logistic(size=3000), [-1, 1]), 2)

    def loss(p):
        low, high = np.array([-np.inf, *p[1:]])[y] - p[0] * x, np.array([*p[1:], np.inf])[y] - p[0] * x
        return -np.log(exact.expit(-low) - exact.expit(-high)).sum()

    peer = optimize.minimize(loss, [0.5, -1, 1], method="Nelder-Mead", tol=1e-11)
    init = {"b": 0.0, "cuts": jx.ordered([-1.0, 1.0])}
    fit = jx.mle(
        lambda p, row: dist.OrderedLogistic(p["b"] * row["x"], p["cuts"]),
        init,
        {"x": x, "y": y},
        response="y",
    )
    assert_allclose([*fit.flat, -fit.loglik], [*peer.x, peer.fun], 1e-6)

    def with_a_closed_category(p, row):
        return dist.OrderedLogistic(p["b"] * row["x"], p["cuts"][np.array([0, 0, 1])])

    tied = jx.mle(with_a_closed_category, init, {"x": x, "y": y + (y > 0)}, response="y")
    assert_allclose(tied.flat, peer.x, 1e-6)


def test_the_information_of_a_probit_row_in_the_far_tail():
    for z in (-10.0, -20.0, -40.0):
        hazard = np.exp(-z * z / 2 - np.log(2 * np.pi) / 2 - exact.log_ndtr(z))
        assert_allclose(
            jx.fisher(lambda b, x: special.log_ndtr(b * x), z, [1.0]), [[hazard * (hazard + z)]], 1e-5
        )


def test_a_hand_written_softplus_fits_from_its_corner():
    def loglik(b, row):
        z = b[0] + b[1] * row["x"]
        return row["y"] * z - jnp.maximum(z, 0) - jnp.log1p(jnp.exp(-abs(z)))

    fit = jx.mle(loglik, np.zeros(2), {"x": X[:8], "y": Y[:8]})
    assert_allclose([fit.flat[1], fit.se[1]], [0.594084, 0.432242], 2e-6)
    balanced = jx.mle(lambda a, y: loglik((a, 0), {"x": 0, "y": y}), 0.0, [0, 1, 1, 0])
    assert_allclose([balanced.params, balanced.se], [0, 1], atol=1e-7)


def test_a_prediction_that_rounds_to_one_has_no_interval_and_spoils_no_other():
    def share(b, row):
        return jax.nn.sigmoid(b[0] + b[1] * row["x"])

    fit = jx.mle(
        lambda b, row: DENSITIES["sum"](row["y"], share(b, row)), np.zeros(2), {"x": X[:8], "y": Y[:8]}
    )
    limits = fit.predict(share, {"x": [0.0, 200.0]}, "logit").conf_int()
    assert_allclose(limits, [exact.expit(fit.conf_int()[0]), [np.nan, np.nan]])
