"""Profile intervals against MINOS, and sandwiches as the rows grow."""

import functools

import jax
import numpy as np
import statsmodels.api as sm
from iminuit import Minuit

import jaxest as jx
from bench.cases import real_cases
from bench.timing import (
    COSTS,
    cost_of,
    geometric_mean,
    heading,
    ratio,
    require_agreement,
    row,
    warm,
)


def run_profiles(options):
    heading(
        "95% profile intervals of every parameter",
        *("model", "rows by parameters", *COSTS, "vs MINOS warm", "largest gap"),
    )
    ratios = []
    for case in real_cases(options.data):
        fit = case.fit()

        def ours(fit=fit):
            return fit.profile().conf_int()

        (cost, limits), timings = cost_of(ours, 5), []
        for with_gradient in (False, True):
            minuit = _minuit(case, fit, with_gradient)
            timings.append(warm(functools.partial(minuit.minos, cl=0.95), 2))
            theirs = [
                [minuit.values[name] + end for end in (e.lower, e.upper)]
                for name, e in minuit.merrors.items()
            ]
            gap = (abs(theirs - limits) / fit.se[:, None]).max()
            require_agreement(case.name, gap, 0.05)  # MINOS stops at about a hundredth of an error
        ratios.append(min(timings) / cost.warm)
        row(case.name, case.size, *cost.cells, ratio(ratios[-1]), f"{gap:.0e}")
    row("geometric mean", *[""] * 4, ratio(geometric_mean(ratios)), "")


def _minuit(case, fit, with_gradient):
    """At the optimum, with its Hessian, on the same log-likelihood compiled by JAX."""
    data = jax.device_put({"x": case.x, "y": case.y})

    def total(theta, data):
        return -jax.vmap(case.family.loglik, (None, 0))(theta, data).sum()

    value, gradient = jax.jit(total), jax.jit(jax.grad(total))
    slope = (lambda theta: np.asarray(gradient(theta, data))) if with_gradient else None
    minuit = Minuit(lambda theta: float(value(theta, data)), fit.flat, grad=slope)
    minuit.errordef, minuit.errors = Minuit.LIKELIHOOD, fit.se
    return minuit.migrad().hesse()


def run_sandwiches(options):
    heading(
        "Errors of a fitted regression with a million rows and 10 columns",
        *("covariance", *COSTS, "growth from 100,000 rows", "vs statsmodels warm"),
    )
    fits = []
    for n in (100_000, 1_000_000):
        rng = np.random.default_rng(0)
        x, firm, year = (
            np.c_[np.ones(n), rng.normal(size=(n, 9))],
            rng.integers(n // 20, size=n),
            rng.integers(50, size=n),
        )
        data = {"x": x, "y": x.sum(1) + rng.normal(size=n), "firm": firm, "year": year}
        fits.append(jx.nls(lambda beta, row: row["x"] @ beta, np.zeros(10), data, response="y"))
    peer = sm.OLS(data["y"], x).fit()
    kinds = {
        "clusters of 20": (jx.Cluster("firm", kind="CR1S"), {"cov_type": "cluster", "groups": firm}),
        "two-way": (
            jx.Cluster("firm", "year", kind="CR1S"),
            {"cov_type": "cluster", "groups": np.c_[firm, year]},
        ),
        "CR2, clusters of 20": (jx.Cluster("firm", kind="CR2"), None),
        "HC3": ("HC3", {"cov_type": "HC3"}),
        "HAC, 30 lags": (jx.HAC(30), {"cov_type": "HAC", "maxlags": 30}),
        "HAC, automatic lags": (jx.HAC(), None),
    }
    for name, (kind, theirs) in kinds.items():
        calls = [lambda fit=fit, kind=kind: fit.with_cov(kind).se for fit in fits]
        (small, _), (large, se) = map(cost_of, calls)
        versus = ""
        if theirs:
            require_agreement(name, abs(peer.get_robustcov_results(**theirs).bse / se - 1).max(), 1e-6)
            versus = ratio(warm(lambda theirs=theirs: _again(peer, theirs)) / large.warm)
        row(name, *large.cells, ratio(large.warm / small.warm), versus)


def _again(peer, options):
    peer._results._cache.pop("cov_HC3", None)
    return peer.get_robustcov_results(**options).bse
