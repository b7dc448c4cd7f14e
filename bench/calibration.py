"""How often each interval misses the truth, and each test rejects a true null. All should be 5%."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid, softplus
from jax.scipy.stats import norm
from scipy import special, stats

import jaxest as jx
from bench.timing import chosen, heading, row

REPLICATES = 2000
LINE = {"a": 0.0, "b": 0.0}


def normals(key, count, n):
    return jax.random.normal(key, (count, n))


def line(p, row):
    return p["a"] + p["b"] * row["x"]


def logit(p, row):
    return row["y"] * line(p, row) - softplus(line(p, row))


def normal_errors(p, row):
    return norm.logpdf(row["y"], line(p, row))


def slope_is(value):
    return lambda p: p["b"] - value


def binary(key, n):
    x, noise = normals(key, 2, n)
    return {"x": x, "y": 1.0 * (norm.cdf(noise) < sigmoid(x))}


# Each case gives a generator, and for each method its result and the truth of that result's last value.


def logit_case(n):
    slopes = sigmoid(x := np.linspace(-8, 8, 2001)) * sigmoid(-x)

    def methods(data):
        fit = jx.mle(logit, LINE, data, response="y", support=[0, 1])
        return {
            "Wald": fit,
            "profile": fit.profile(),
            "likelihood-ratio test": fit.test(slope_is(1), "lr"),
            "score test": fit.test(slope_is(1), "score"),
            "prediction": fit.predict(lambda p, row: sigmoid(line(p, row)), {"x": np.ones(1)}, "logit"),
            "marginal effect": fit.marginal_effects(lambda p, row: sigmoid(line(p, row)), "x"),
        }

    truths = {
        "prediction": special.expit(1),
        "marginal effect": np.average(slopes, weights=stats.norm.pdf(x)),
    }
    return functools.partial(binary, n=n), methods, 1.0, truths


def information_case(n):
    def methods(data):
        return {
            "information test": jx.mle(logit, LINE, data, response="y", support=[0, 1]).information_test()
        }

    return functools.partial(binary, n=n), methods, 1.0, {}


def least_squares_case(n, uneven=False):
    def generate(key):
        x, noise = normals(key, 2, n)
        return {"x": x, "y": x + (x if uneven else 1) * noise}

    def methods(data):
        fit = jx.nls(line, LINE, data, response="y")
        if uneven:
            return {"HC0": fit.with_cov("HC0"), "HC3": fit.with_cov("HC3")}
        return {"t": fit, "F test": fit.test(slope_is(1), "lr")}

    return generate, methods, 1.0, {}


def sampling_weights_case(n):
    def generate(key):
        x, noise, size = normals(key, 3, n)
        return {"x": x, "y": x + noise, "w": jnp.exp(size / 2)}

    return generate, lambda data: {"HC0": jx.mle(normal_errors, LINE, data, prob_weights="w")}, 1.0, {}


def cluster_case(count, few=False):
    groups = np.arange(count).repeat(10)

    def generate(key):
        x, noise, *shared = normals(key, 4, len(groups))
        x = x + shared[0][groups]
        return {"x": x, "y": x + noise + shared[1][groups], "g": groups}

    def methods(data):
        fit = jx.mle(normal_errors, LINE, data, cov=jx.Cluster("g"))
        if few:
            return {
                "CR1": fit,
                "CR2": fit.with_cov(jx.Cluster("g", kind="CR2")),
                "wild bootstrap test": fit.bootstrap_test(slope_is(1), 399),
            }
        tests = {
            f"{name} test": fit.test(slope_is(1), method)
            for name, method in [("likelihood-ratio", "lr"), ("score", "score")]
        }
        return {"CR1": fit, "profile": fit.profile(), **tests}

    return generate, methods, 1.0, {}


def two_way_case(count):
    first, second = np.divmod(np.arange(count**2), count)

    def generate(key):
        x, noise = (
            own[0] + own[1, first] + own[2, second] for own in normals(key, 6, count**2).reshape(2, 3, -1)
        )
        return {"x": x, "y": x + noise, "g": first, "h": second}

    return (
        generate,
        lambda data: {"CR1": jx.mle(normal_errors, LINE, data, cov=jx.Cluster("g", "h"))},
        1.0,
        {},
    )


def series_case(n, memory):
    def generate(key):
        shocks = normals(key, 2, n + 50).T
        x, noise = jax.lax.scan(lambda last, new: (memory * last + new,) * 2, jnp.zeros(2), shocks)[1][50:].T
        return {"x": x, "y": x + noise}

    return generate, lambda data: {"HAC": jx.nls(line, LINE, data, response="y", cov=jx.HAC())}, 1.0, {}


def instruments_case(n, strength=0.5):
    def generate(key):
        *z, shock, noise = normals(key, 5, n)
        x = strength * sum(z) + shock
        return {"z": jnp.stack([jnp.ones(n), *z], 1), "x": x, "y": x + shock + noise}

    def methods(data):
        fit = jx.gmm(lambda p, row: row["z"] * (row["y"] - line(p, row)), LINE, data)
        return {"two-step Wald": fit, "J test": fit.j_test}

    return generate, methods, 1.0, {}


def mixture_case(n):
    def generate(key):
        state, noise = normals(key, 2, n)
        return jnp.where(state > 0, 3.0, 0.0) + noise

    def methods(y):
        def joint(p, y, z):
            return jnp.log(p["shares"][z]) + norm.logpdf(y, p["means"][z])

        init = {"shares": jx.simplex([0.5, 0.5]), "means": np.array([0.0, 3.0])}
        return {"Wald": jx.mixture(joint, init, y, states=2)}

    return generate, methods, 3.0, {}


def random_effects_case(count):
    groups = np.arange(count).repeat(5)

    def generate(key):
        noise, effects = normals(key, 2, len(groups))
        return {"y": effects[groups] + noise, "g": groups}

    def loglik(p, row, z):
        return norm.logpdf(row["y"], p["mean"] + p["sd"] * z["g"])

    def methods(data):
        fit = jx.mixed(loglik, {"mean": 0.0, "sd": jx.positive(1.0)}, data, random={"g": ()})
        mean = fit.delta(lambda p: p["mean"])
        return {"the mean": mean, "the mean, clustered": mean.with_cov(jx.Cluster("g")), "the sd": fit}

    return generate, methods, 0.0, {"the sd": 1.0}


def posterior_case(n):
    def methods(data):
        return {"Laplace": jx.posterior(logit, LINE, data, prior=lambda p: norm.logpdf(p["b"], 0, 2.5))}

    return functools.partial(binary, n=n), methods, 1.0, {}


def bound_case(n):
    def methods(y):
        fit = jx.mle(lambda t, y: norm.logpdf(y, 0, jnp.sqrt(1 + t)), jx.positive(0.1), y)
        return {"likelihood-ratio test": fit.test(lambda t: t, "lr")}

    return lambda key: jax.random.normal(key, (n,)), methods, 0.0, {}


def pipeline_case(n):
    def generate(key):
        x, choice, noise = normals(key, 3, n)
        treated = 1.0 * (norm.cdf(choice) < sigmoid(x / 2))
        return {"x": x, "y": treated, "outcome": treated + x + noise}

    def effect(data, w):
        share = sigmoid(line(jx.mle(logit, LINE, data, freq_weights=w).params, data))
        return jnp.average(data["outcome"] * (data["y"] / share - (1 - data["y"]) / (1 - share)), weights=w)

    return generate, lambda data: {"`jx.estimate`": jx.estimate(effect, data)}, 1.0, {}


def skewed_mean_case(n):
    def methods(y):
        boot = jx.m_estimate(lambda m, y: (y - m) ** 2, 1.0, y).bootstrap(999)
        return {"BCa": boot, "studentized": boot.using("studentized")}

    return lambda key: jax.random.exponential(key, (n,)), methods, 1.0, {}


def classical_case(n):
    def methods(data):
        (x, y), exact = np.asarray(data), jx.classical
        return {
            "mean": exact.mean(x),
            "Welch's difference": exact.mean_difference(x, 2 * y),
            "variance": exact.variance(x),
            "ratio of variances": exact.variance_ratio(x, y),
            "Wilson's proportion": exact.proportion(x > 1),
            "difference of proportions": exact.proportion_difference(x > 1, y > 1),
            "median": exact.quantile(x),
        }

    truths = {"variance": 1.0, "ratio of variances": 1.0, "Wilson's proportion": stats.norm.sf(1)}
    return functools.partial(normals, count=2, n=n), methods, 0.0, truths


def evaluation_case(n):
    passages = np.arange(n) // 5

    def methods(data):
        first, second, shared, label = np.asarray(data)
        right = {"first": first > -1, "second": second > -1}
        return {
            "clustered accuracy": jx.evaluate.accuracy(first + shared[passages] > 0, cluster=passages),
            "paired difference": jx.evaluate.compare(right),
            "McNemar's test": jx.evaluate.mcnemar(*right.values()),
            "AUC": jx.evaluate.auc(label > 0, first + (label > 0)),
            "calibration test": jx.evaluate.calibration(
                special.ndtr(label) < special.expit(first), logits=first
            )
            .summary()
            .p_value.item(),
        }

    truths = {"clustered accuracy": 0.5, "AUC": special.ndtr(0.5**0.5)}
    return functools.partial(normals, count=4, n=n), methods, 0.0, truths


def held_out_case(n):
    """The truth is the expected loss on a new row, after a fit to nine tenths of the data."""

    def methods(data):
        return {"ten folds": jx.nls(line, LINE, data, response="y").cross_validate(loss=squared_error)}

    def squared_error(p, row):
        return (row["y"] - line(p, row)) ** 2

    return least_squares_case(n)[0], methods, 1 + 2 / (0.9 * n - 3), {}


def sampler_case(n):
    def methods(data):
        fit = jx.posterior(logit, LINE, data, prior=lambda p: norm.logpdf(p["b"], 0, 2.5))
        low, high = fit.sample(chains=1, warmup=100, progress=False).conf_int()[1]
        return {"NUTS, as a test": 1.0 * (low <= 1 <= high)}

    return functools.partial(binary, n=n), methods, 1.0, {}


def ranking_case(n):
    ratings = np.array([-1.0, -0.5, 0.0, 0.5, 1.0])
    first, second = (np.resize(side, n) for side in np.triu_indices(len(ratings), 1))

    def methods(data):
        luck, label, guess = np.asarray(data)
        won = special.ndtr(luck) < special.expit(ratings[first] - ratings[second])
        return {
            "Bradley-Terry": jx.evaluate.bradley_terry(first, second, won).delta(lambda r: r["4"]),
            "F1": jx.evaluate.f1(1 * (label > 0), 1 * (label + guess > 0), replicates=999, progress=False),
        }

    return functools.partial(normals, count=3, n=n), methods, 1.0, {"F1": 0.75}


LARGE = {
    "logit, 500 rows": lambda: logit_case(500),
    "logit, 2,000 rows": lambda: information_case(2000),
    "normal errors, 10 rows": lambda: least_squares_case(10),
    "uneven errors, 2,000 rows": lambda: least_squares_case(2000, uneven=True),
    "sampling weights, 1,000 rows": lambda: sampling_weights_case(1000),
    "200 clusters of 10": lambda: cluster_case(200),
    "100 by 100 clusters": lambda: two_way_case(100),
    "series of 2,000, autocorrelation 0.3": lambda: series_case(2000, 0.3),
    "instruments, 1,000 rows": lambda: instruments_case(1000),
    "mixture, 500 rows": lambda: mixture_case(500),
    "random effects, 200 groups of 5": lambda: random_effects_case(200),
    "posterior of a logit, 500 rows": lambda: posterior_case(500),
    "null on a bound, 2,000 rows": lambda: bound_case(2000),
    "weighted treatment effect, 1,000 rows": lambda: pipeline_case(1000),
    "bootstrap of a skewed mean, 300 rows": lambda: skewed_mean_case(300),
    "`jx.classical`, 500 rows": lambda: classical_case(500),
    "`jx.evaluate`, 2,000 questions": lambda: evaluation_case(2000),
    "`jx.evaluate`, 500 contests or labels": lambda: ranking_case(500),
    "cross-validation, 1,000 rows": lambda: held_out_case(1000),
    "posterior draws of a logit, 200 rows": lambda: sampler_case(200),
}
SMALL = {
    "logit, 30 rows": lambda: logit_case(30),
    "uneven errors, 20 rows": lambda: least_squares_case(20, uneven=True),
    "8 clusters of 10": lambda: cluster_case(8, few=True),
    "series of 100, autocorrelation 0.7": lambda: series_case(100, 0.7),
    "weak instruments, 100 rows": lambda: instruments_case(100, 0.1),
    "random effects, 6 groups of 5": lambda: random_effects_case(6),
    "bootstrap of a skewed mean, 10 rows": lambda: skewed_mean_case(10),
}


def rates(generate, methods, truth, truths):
    """A replicate with no interval counts as a miss."""
    records = jx.study(generate, methods, None, REPLICATES, progress=False).records().reset_index()
    for name, own in records.groupby("method", sort=False):
        own, value = own[own.parameter == own.parameter.iloc[-1]], truths.get(name, truth)
        is_wrong = (
            own.p_value.fillna(own.estimate) <= 0.05
            if "test" in name
            else ~((own.conf_low <= value) & (value <= own.conf_high))
        )
        yield name, is_wrong.mean()


def run(options):
    reach = 3 * (0.05 * 0.95 / REPLICATES) ** 0.5
    for title, cases in [("Where the theory applies", LARGE), ("In small samples", SMALL)]:
        heading(title, "data", "share of misses or false rejections")
        for name, case in chosen(options, cases).items():
            shown = ((method, f"{rate:.1%}", abs(rate - 0.05) > reach) for method, rate in rates(*case()))
            row(
                name,
                "; ".join(f"{method} {f'**{rate}**' if is_off else rate}" for method, rate, is_off in shown),
            )
