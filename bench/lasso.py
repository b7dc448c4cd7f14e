"""Logistic lasso paths, against scikit-learn's solvers."""

import functools
import warnings

import numpy as np
from jax.nn import softplus
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import jaxest as jx
from bench.timing import COSTS, chosen, cost_of, heading, loosest, ratio, row

CASES = {
    f"{n:,} by {k:,}": (n, k) for n, k in [(500, 10), (10_000, 50), (100_000, 20), (5000, 300), (200, 1000)]
}
_COUNT = 50


def simulated(n, k):
    """Columns with a correlation of 0.3, of which five matter."""
    rng = np.random.default_rng(0)
    x = 0.7**0.5 * rng.normal(size=(n, k)) + 0.3**0.5 * rng.normal(size=(n, 1))
    return {"x": x, "y": 1.0 * (rng.random(n) < expit(x[:, :5] @ [1, -1, 0.5, -0.5, 0.25] - 0.5))}


def _logit(p, row):
    eta = p["const"] + row["x"] @ p["beta"]
    return row["y"] * eta - softplus(eta)


def path_of(data):
    init = {"const": 0.0, "beta": np.zeros(data["x"].shape[1])}
    return jx.penalized(_logit, init, data, l1={"beta": 1.0}).path(_COUNT)


def _objectives(data, strengths, estimates):
    """In units of the total log-likelihood."""
    eta = estimates[:, :1] + estimates[:, 1:] @ data["x"].T
    cost = len(data["y"]) * strengths * abs(estimates[:, 1:]).sum(1)
    return (np.logaddexp(0, eta) - data["y"] * eta).sum(1) + cost


def _shortfall(data, path, lowest, solver, tolerance):
    # liblinear penalises the intercept, which a large scale makes negligible.
    peer = LogisticRegression(
        l1_ratio=1,
        solver=solver,
        tol=tolerance,
        warm_start=True,
        intercept_scaling=1000,
        max_iter=1000,
        random_state=0,
    )
    found = []
    for strength in path.strengths:
        with warnings.catch_warnings(action="ignore"):  # the gap says whether it converged
            peer.set_params(alpha=len(data["y"]) * strength).fit(data["x"], data["y"])
        found.append(np.append(peer.intercept_, peer.coef_))
    return (_objectives(data, path.strengths, np.array(found)) - lowest).max()


def run(options):
    solvers = ("liblinear", "saga")
    columns = [*COSTS, *(f"vs {solver} warm" for solver in solvers)]
    heading(f"Logistic lasso, {_COUNT} strengths", "rows by columns", *columns)
    for name, size in chosen(options, CASES).items():
        data = simulated(*size)
        cost, path = cost_of(functools.partial(path_of, data))
        lowest = _objectives(data, path.strengths, path.estimates)
        peers = [
            loosest(functools.partial(_shortfall, data, path, lowest, solver), 10.0 ** -np.arange(2, 7), 0.1)
            for solver in solvers
        ]
        row(
            name,
            *cost.cells,
            *(ratio(peer / cost.warm) if peer else "not reached" for peer in peers),
        )
