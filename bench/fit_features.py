"""Estimators, and what follows from a fit, beside the library that users would otherwise call."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import statsmodels.api as sm
from jax.scipy.stats import norm
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_score
from statsmodels.discrete.conditional_models import ConditionalLogit

import jaxest as jx
from bench import peers
from bench.cases import FAMILIES, Job, simulated_logit

SIZES = (1000, 200_000)
_REFITTED = (1000, 20_000)
_LOGIT = FAMILIES["logit"].loglik


@functools.cache
def _logit(n):
    """One model with six parameters, fitted by both."""
    case = simulated_logit(n, 6)
    data = {"x": case.x, "y": case.y, "g": np.arange(n) % 40}
    fit = jx.mle(_LOGIT, case.start, data, response="y", support=[0, 1])
    return SimpleNamespace(x=case.x, y=case.y, data=data, fit=fit, peer=sm.Logit(case.y, case.x).fit(disp=0))


def _chance(beta, row):
    return jax.nn.sigmoid(row["x"] @ beta)


def delta(n):
    own = _logit(n)
    return Job(
        lambda: own.fit.delta(lambda b: b[1] / b[2]).se,
        "statsmodels",
        lambda: own.peer._get_wald_nonlinear(lambda b: b[1:2] / b[2:3]).se_vectorized(),
    )


def restriction(method, n):
    own = _logit(n)

    def theirs():
        if method == "wald":
            return own.peer.wald_test(np.eye(6)[4:], scalar=True).statistic
        smaller = sm.Logit(own.y, own.x[:, :4], check_rank=False).fit(disp=0)
        return 2 * (own.peer.llf - smaller.llf) if method == "lr" else smaller.score_test(own.x[:, 4:])[0]

    return Job(lambda: own.fit.test(lambda b: b[4:], method).statistic, "statsmodels", theirs)


def predictions(n):
    own = _logit(n)
    return Job(
        lambda: own.fit.predict(_chance).summary().std_error,
        "statsmodels",
        lambda: own.peer.get_prediction().summary_frame().se.to_numpy(),
    )


def average(n):
    own = _logit(n)
    return Job(
        lambda: own.fit.average(_chance, rows="fixed").se,
        "statsmodels",
        lambda: own.peer.get_prediction(average=True).se,
    )


def marginal_effect(n):
    own = _logit(n)
    columns = {f"x{j}": own.x[:, j] for j in range(1, 6)}
    fit = jx.models.regress("y ~ " + " + ".join(columns), columns | {"y": own.y}, "binomial")
    return Job(
        lambda: fit.marginal_effects(list(columns), rows="fixed").flat,
        "statsmodels",
        lambda: own.peer.get_margeff().margeff,
    )


def cross_validation(n):
    own, peer = _logit(n), LogisticRegression(alpha=0, solver="newton-cholesky", fit_intercept=False)
    return Job(
        lambda: own.fit.cross_validate(10).params,
        "scikit-learn",
        lambda: -cross_val_score(peer, own.x, own.y, scoring="neg_log_loss", cv=KFold(10)).mean(),
        0.01,
    )


def influence(n):
    own = _logit(n)
    return Job(
        lambda: own.fit.influence,
        "statsmodels",
        lambda: own.peer.model.score_obs(own.peer.params) @ own.peer.cov_params(),
    )


def information(kind, n):
    own = _logit(n)
    options = {"response": "y", "support": [0, 1]} if kind == "expected" else {}
    return Job(
        lambda: jx.fisher(_LOGIT, own.fit.flat, own.data, kind=kind, **options),
        "statsmodels",
        lambda: -sm.Logit(own.y, own.x, check_rank=False).hessian(own.fit.flat),
    )


def combination(n):
    own = _logit(n)
    probit = jx.mle(FAMILIES["probit"].loglik, np.zeros(6), own.data)
    return Job(lambda: jx.combine({"logit": own.fit, "probit": probit}).se)


def simulation(n):
    own = _logit(n)
    return Job(
        lambda: own.fit.simulate()["y"].mean(),
        "statsmodels",
        lambda: own.peer.get_distribution(own.x).rvs(random_state=0).mean(),
        0.2,
    )


def resampling(scheme, n):
    """The peer is a loop over statsmodels, timed on 50 of the 1,000 replicates. Their errors are compared."""
    own, rng = _logit(n), np.random.default_rng(0)
    chances, members = special.expit(own.x @ own.fit.flat), np.arange(n).reshape(-1, 40).T
    options, draw = {
        "clusters": ({"cluster": "g"}, lambda: members[rng.integers(40, size=40)].ravel()),
        "blocks": (
            {"scheme": jx.Blocks(20)},
            lambda: (rng.integers(n, size=(n // 20, 1)) + np.arange(20)).ravel() % n,
        ),
        "parametric": ({"scheme": "parametric"}, lambda: slice(None)),
    }[scheme]

    def theirs():
        refits = []
        for _ in range(50):
            rows, y = draw(), 1.0 * (rng.random(n) < chances) if scheme == "parametric" else own.y
            refits.append(peers.statsmodels_fit(sm.Logit, own.x[rows], y[rows], own.fit.flat, 1e-3).params)
        return np.std(refits, 0)

    return Job(lambda: own.fit.bootstrap(1000, progress=False, **options).se, "statsmodels", theirs, 0.4, 20)


def jackknife(n):
    own = _logit(n)

    def theirs():
        rows = (np.delete(np.arange(n), i) for i in range(20))
        return peers.statsmodels_refits(sm.Logit, own.x, own.y, own.fit.flat, list(rows), 1e-5)

    return Job(
        lambda: own.fit.bootstrap(scheme="jackknife", progress=False).replicates[:20],
        "statsmodels",
        theirs,
        1e-6,
        n / 20,
    )


def wild(n):
    own = _logit(n)

    def theirs():
        rng, influences = np.random.default_rng(0), influence(n).theirs()
        signs = (1.0 - 2 * rng.integers(2, size=(100, n), dtype=np.int8) for _ in range(10))
        return np.concatenate([own @ influences for own in signs]).std(0)

    return Job(lambda: own.fit.bootstrap(1000, "wild", progress=False).se, "NumPy", theirs, 0.15)


def bootstrap_test(n):
    fit = _logit(n).fit.with_cov(jx.Cluster("g"))
    return Job(lambda: fit.bootstrap_test(lambda b: b[5], 999).p_value)


def draws(n):
    own = _logit(n)

    def model(x, y):
        beta = numpyro.sample("beta", dist.Normal(0, 2.5).expand([6]))
        numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)

    options = {"num_warmup": 500, "num_samples": 1000, "num_chains": 4, "chain_method": "vectorized"}
    sampler = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model), progress_bar=False, jit_model_args=True, **options
    )

    def theirs():
        sampler.run(jax.random.key(0), own.x, own.y)
        return np.std(sampler.get_samples()["beta"], 0)

    def ours():
        fit = jx.posterior(_LOGIT, np.zeros(6), own.data, prior=lambda b: norm.logpdf(b, 0, 2.5).sum())
        return fit.sample(progress=False).se

    return Job(ours, "NumPyro", theirs, 0.1, 1.0, compiles=True)


def curve(n):
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 5, n)
    y = 3 * np.exp(-0.7 * t) + 0.5 + rng.normal(0, 0.1, n)

    def mean(p, row):
        return p[0] * jnp.exp(-p[1] * row["t"]) + p[2]

    return Job(
        lambda: jx.nls(mean, np.ones(3), {"t": t, "y": y}, response="y").cov,
        "SciPy",
        lambda: optimize.curve_fit(lambda t, a, b, c: a * np.exp(-b * t) + c, t, y)[1],
        1e-4,
    )


def huber(n):
    x = _logit(n).x
    y = x.sum(1) + np.random.default_rng(0).standard_t(3, n)

    def loss(beta, row):
        size = abs(row["y"] - row["x"] @ beta)
        return jnp.where(size < 1, size**2 / 2, size - 0.5)

    return Job(
        lambda: jx.m_estimate(loss, np.zeros(6), {"x": x, "y": y}).params,
        "SciPy",
        lambda: optimize.least_squares(lambda b: x @ b - y, np.zeros(6), lambda b: x, loss="huber").x,
        1e-3,
    )


def choices(n):
    x, case = _logit(n).x[:, 1:], np.arange(n) // 4
    utility = (x.sum(1) / 2 + np.random.default_rng(0).gumbel(size=n)).reshape(-1, 4)
    data = {"x": x, "y": 1.0 * (utility == utility.max(1, keepdims=True)).ravel(), "case": case}

    def loglik(beta, rows):
        return rows["y"] @ jax.nn.log_softmax(rows["x"] @ beta)

    return Job(
        lambda: jx.mle(loglik, np.zeros(5), data, group="case").params,
        "statsmodels",
        lambda: ConditionalLogit(data["y"], x, groups=case).fit(disp=0).params,
        1e-3,
    )


def risk_sets(n):
    x = _logit(n).x[:, 1:]
    time = np.random.default_rng(0).exponential(np.exp(-x.sum(1) / 3))
    latest_first = np.argsort(-time)

    def loglik(beta, data, w):
        eta = data["x"] @ beta
        return w @ (eta - jnp.log(jnp.cumsum(w * jnp.exp(eta))))

    return Job(
        lambda: jx.mle(loglik, np.zeros(5), {"x": x[latest_first]}).params,
        "statsmodels",
        lambda: sm.PHReg(time, x).fit().params,
    )


def recursion(n):
    noise = np.random.default_rng(0).normal(size=n + 1)
    y = noise[1:] + 0.5 * noise[:-1]

    def loglik(p, y):
        shocks = jax.lax.scan(lambda last, y: (y - p["ma"] * last,) * 2, 0.0, y)[1]
        return norm.logpdf(shocks, 0, p["variance"] ** 0.5)

    init = {"ma": jx.bounded(0.0, -1, 1), "variance": jx.positive(1.0)}
    return Job(
        lambda: jx.mle(loglik, init, y, per_row=False).flat,
        "statsmodels",
        lambda: sm.tsa.ARIMA(y, order=(0, 0, 1), trend="n").fit().params,
        0.01,
    )


JOBS = {
    "`nls`, a decay curve": (SIZES, curve),
    "`m_estimate`, Huber's loss": (SIZES, huber),
    "`group=`, a conditional logit": (_REFITTED, choices),
    "weighted total, Cox's model": (_REFITTED, risk_sets),
    "`per_row=False`, a moving average": (_REFITTED, recursion),
    "`posterior` and 4,000 draws": ((1000, 10_000), draws),
    "`delta`": (SIZES[:1], delta),
    "Wald test": (SIZES[:1], functools.partial(restriction, "wald")),
    "likelihood-ratio test": (SIZES, functools.partial(restriction, "lr")),
    "score test": (SIZES, functools.partial(restriction, "score")),
    "`predict`, as a table": (SIZES, predictions),
    "`average`": (SIZES, average),
    "`marginal_effects`": (SIZES, marginal_effect),
    "`cross_validate`": (SIZES, cross_validation),
    "`influence`": (SIZES, influence),
    "`fisher`, observed": (SIZES, functools.partial(information, "observed")),
    "`fisher`, expected": (SIZES, functools.partial(information, "expected")),
    "`combine`": (SIZES, combination),
    "`simulate`": (SIZES, simulation),
    **{
        f"bootstrap, {name}": (_REFITTED, functools.partial(resampling, name))
        for name in ("clusters", "blocks", "parametric")
    },
    "bootstrap, wild": (_REFITTED, wild),
    "jackknife": ((1000, 5000), jackknife),
    "`bootstrap_test`": (_REFITTED, bootstrap_test),
}
