"""`jx.models.regress` against statsmodels' formula interface, and scaling-law refits against SciPy."""

import contextlib
import functools
import os
import warnings

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import optimize, special
from statsmodels.base.model import GenericLikelihoodModel
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.miscmodels.tmodel import TLinearModel
from statsmodels.othermod.betareg import BetaModel

import jaxest as jx
from bench.timing import COSTS, chosen, cost_of, heading, ratio, require_agreement, row, timed, warm

FORMULA = "y ~ x0 + x1 + x2 + x3 + x4"
SIZES = ((1000, 20), (10**6, 2))
NEWTON = {"method": "newton", "disp": 0}
GAMMA = functools.partial(sm.GLM.from_formula, family=sm.families.Gamma(sm.families.links.Log()))
ORDERED = functools.partial(OrderedModel.from_formula, distr="logit")
BFGS = {"method": "bfgs", "disp": 0, "maxiter": 500}


def generic(log_density):
    """statsmodels has no such model, but fits a log density of the response, its predictor and a scale."""

    class Model(GenericLikelihoodModel):
        def __init__(self, endog, exog, **options):
            super().__init__(endog, exog, extra_params_names=["log sigma"], **options)

        def loglikeobs(self, params):
            return log_density(self.endog, self.exog @ params[:-1], np.exp(params[-1]))

    return Model.from_formula


def tobit(y, eta, sigma):
    z = (y - eta) / sigma
    return np.where(y > 0, -(z**2) / 2 - np.log(sigma), special.log_ndtr(z))


def weibull(y, eta, sigma):
    z = (np.log(y) - eta) / sigma
    return z - np.exp(z) - np.log(sigma)


def inflated(draw):
    return lambda rng, eta: draw(rng, eta) * (rng.random(len(eta)) < 0.7)


def overdispersed(rng, eta):
    return rng.poisson(rng.gamma(2, np.exp(eta) / 2))


# How to draw the response from the predictor, the peer's model, and its options.
FAMILIES = {
    "gaussian": (lambda rng, eta: rng.normal(eta), sm.OLS.from_formula, {}),
    "binomial": (lambda rng, eta: 1 * (rng.logistic(eta) > 0), sm.Logit.from_formula, NEWTON),
    "poisson": (lambda rng, eta: rng.poisson(np.exp(eta)), sm.Poisson.from_formula, NEWTON),
    "negbin": (
        overdispersed,
        sm.NegativeBinomial.from_formula,
        BFGS,
    ),
    "gamma": (lambda rng, eta: rng.gamma(3, np.exp(eta) / 3), GAMMA, {}),
    "beta": (
        lambda rng, eta: rng.beta(9 * special.expit(eta), 9 * special.expit(-eta)),
        BetaModel.from_formula,
        BFGS,
    ),
    "multinomial": (lambda rng, eta: np.digitize(rng.logistic(eta), [0, 1]), sm.MNLogit.from_formula, NEWTON),
    "ordered": (lambda rng, eta: np.digitize(rng.logistic(eta), [0, 1]), ORDERED, BFGS),
    "zero_inflated_poisson": (
        inflated(lambda rng, eta: rng.poisson(np.exp(eta))),
        sm.ZeroInflatedPoisson.from_formula,
        BFGS,
    ),
    "zero_inflated_negbin": (inflated(overdispersed), sm.ZeroInflatedNegativeBinomialP.from_formula, BFGS),
    "student_t": (lambda rng, eta: eta + rng.standard_t(4, len(eta)), TLinearModel.from_formula, BFGS),
    "laplace": (lambda rng, eta: rng.laplace(eta), sm.QuantReg.from_formula, {}),
    "quantile": (lambda rng, eta: rng.normal(eta), sm.QuantReg.from_formula, {}),
    "tobit": (lambda rng, eta: rng.normal(eta).clip(0), generic(tobit), BFGS),
    "weibull": (lambda rng, eta: np.exp(eta) * rng.weibull(2, len(eta)), generic(weibull), BFGS),
    "lognormal": (
        lambda rng, eta: rng.lognormal(eta),
        lambda formula, data: sm.OLS.from_formula(formula.replace("y", "np.log(y)"), data),
        {},
    ),
}


def run(options):
    heading(
        "Ready regressions, with errors",
        "family",
        "rows",
        *COSTS,
        "vs statsmodels warm",
    )
    for family, (draw, model, settings) in chosen(options, FAMILIES).items():
        for n, repeats in SIZES:
            rng = np.random.default_rng(0)
            x = rng.normal(size=(n, 5))
            data = pd.DataFrame(x).add_prefix("x").assign(y=draw(rng, 0.5 + x @ np.linspace(-0.3, 0.3, 5)))

            def ours(data=data, family=family):
                return jx.models.regress(FORMULA, data, family).summary()

            def theirs(data=data, model=model, settings=settings):
                with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
                    fit = model(FORMULA, data).fit(**settings)
                    place = fit.model.exog_names.index("x0")
                    return [np.asarray(values)[place].flat[0] for values in (fit.params, fit.bse)]

            (cost, table), (peer, (slope, error)) = cost_of(ours, repeats), timed(theirs)
            own = table[table.index.str.endswith("x0")].iloc[0]
            require_agreement(family, abs(own.estimate - slope) / error, 0.05)
            peer = peer if peer > 5 else min(peer, warm(theirs, repeats))
            row(family, f"{n:,}", *cost.cells, ratio(peer / cost.warm))


def run_scaling(options):
    """SciPy's BFGS has the exact gradient and starts at the estimate. It is timed on the first replicates."""
    heading("4,000 refits of a scaling law to 240 runs", "runs", *COSTS, "vs SciPy warm")
    rng = np.random.default_rng(0)
    size, tokens = 10 ** rng.uniform(7.8, 10.2, 240), 10 ** rng.uniform(9, 11.5, 240)
    loss = (1.82 + 480 / size**0.35 + 2100 / tokens**0.37) * np.exp(rng.laplace(0, 0.005, 240))
    if path := os.environ.get("CHINCHILLA_CSV"):
        runs = pd.read_csv(path).query("loss < loss.nlargest(5).min()")
        size, compute, loss = runs[["Model Size", "Training FLOP", "loss"]].to_numpy().T
        tokens = compute / (6 * size)
    fit = jx.models.scaling_law(size, tokens, loss)
    cost, boot = cost_of(functools.partial(fit.bootstrap, 4000, progress=False), 1)
    logs = np.log([size, tokens])

    def misfit(p, weights):
        parts = np.exp([p[0] - p[3] * logs[0], p[1] - p[4] * logs[1], np.full(240, p[2])])
        residual = np.log(parts.sum(0) / loss)
        inner = residual.clip(-1e-3, 1e-3)
        pulls = weights * inner * parts / parts.sum(0)
        return 1e3 * weights @ (inner * (residual - inner / 2)), 1e3 * np.append(
            pulls.sum(1), -(pulls[:2] * logs).sum(1)
        )

    start, weights = np.append(np.log(fit.flat[:3]), fit.flat[3:]), [boot.weights(i) for i in range(200)]
    peer, refits = timed(
        lambda: np.array([optimize.minimize(misfit, start, (w,), jac=True).x for w in weights])
    )
    gaps = abs(refits[:, 3:] - boot.replicates[:200, 3:]) / boot.replicates[:, 3:].std(0)
    require_agreement("scaling law", np.quantile(gaps, 0.95), 1e-2)
    row("Chinchilla's" if path else "simulated", *cost.cells, ratio(20 * peer / cost.warm))
