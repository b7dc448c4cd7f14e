"""Normal mixtures, against scikit-learn's EM from the same start."""

import functools

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import multivariate_normal, norm
from sklearn.mixture import GaussianMixture

import jaxest as jx
from bench.timing import COSTS, chosen, cost_of, heading, loosest, ratio, row

# The rows, the states' shares and their means. Each state has unit variance.
CASES = {
    "2 overlapping states, 1,000 points": (1000, [0.4, 0.6], [[0], [2.5]]),
    "2 distant states, a million points": (10**6, [0.4, 0.6], [[0], [8]]),
    "3 overlapping states, a million points": (10**6, [0.3, 0.5, 0.2], [[0], [3], [6.5]]),
    "3 states in a plane, a million points": (10**6, [0.3, 0.5, 0.2], [[0, 0], [3, 1], [1, 4]]),
}


def simulated(n, shares, means):
    """The points, and a rough start for the means."""
    rng, means = np.random.default_rng(0), np.array(means, float)
    states = rng.choice(len(shares), n, p=shares)
    return means[states] + rng.normal(size=(n, means.shape[1])), 0.7 * means + 0.5


def _on_a_line(p, y, z):
    return jnp.log(p["share"][z]) + norm.logpdf(y, p["mean"][z], p["sd"][z])


def _in_space(p, y, z):
    return jnp.log(p["share"][z]) + multivariate_normal.logpdf(y, p["mean"][z], p["cov"][z])


def fitted(y, means):
    count, width = means.shape
    init = {"share": jx.simplex(np.full(count, 1 / count))}
    if width == 1:
        init |= {"mean": means[:, 0], "sd": jx.positive(np.full(count, 2.0))}
        return jx.mixture(_on_a_line, init, y[:, 0], states=count)
    init |= {"mean": means, "cov": [jx.positive_definite(4 * np.eye(width))] * count}
    return jx.mixture(_in_space, init, y, states=count)


def _shortfall(y, means, loglik, tolerance):
    count, width = means.shape
    start = {"weights_init": np.full(count, 1 / count), "means_init": means}
    if width == 1:
        start |= {"covariance_type": "diag", "precisions_init": np.full((count, 1), 0.25)}
    else:
        start |= {"precisions_init": np.array([np.eye(width) / 4] * count)}
    peer = GaussianMixture(
        count, tol=tolerance, max_iter=10_000, reg_covar=0, init_params="random_from_data", **start
    )
    return abs(loglik - len(y) * peer.fit(y).lower_bound_)


def run(options):
    heading(
        "Normal mixtures",
        "data",
        *COSTS,
        "vs scikit-learn first",
        "vs scikit-learn warm",
    )
    for name, case in chosen(options, CASES).items():
        y, means = simulated(*case)
        cost, fit = cost_of(functools.partial(fitted, y, means))
        tolerances = 10.0 ** -np.arange(6) / len(y)
        peer = loosest(functools.partial(_shortfall, y, means, fit.loglik), tolerances, 0.1)
        row(name, *cost.cells, ratio(peer / cost.first), ratio(peer / cost.warm))
