"""Simulation studies against a loop over statsmodels, and plain statistics against SciPy's bootstrap."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
import statsmodels.api as sm

import jaxest as jx
from bench import peers
from bench.cases import FAMILIES
from bench.timing import COSTS, cost_of, heading, ratio, require_agreement, row, seconds, warm

_LOOPED = 1000


def run_studies(options):
    count = options.replicates
    heading(
        f"Logit study, {count:,} replicates",
        "rows by parameters",
        *COSTS,
        "statsmodels",
        "vs statsmodels first",
        "vs statsmodels warm",
    )
    for n, k in [(200, 2), (200, 4), (200, 8), (2000, 8)]:
        truth = np.linspace(-0.5, 1, k) * (2 / k) ** 0.5

        def generate(key, n=n, truth=truth):
            first, second = jax.random.split(key)
            x = jnp.c_[jnp.ones(n), jax.random.normal(first, (n, len(truth) - 1))]
            return {"x": x, "y": jax.random.bernoulli(second, jax.nn.sigmoid(x @ truth))}

        def ours(generate=generate, truth=truth):
            estimate = functools.partial(jx.mle, FAMILIES["logit"].loglik, 0 * truth)
            study = jx.study(generate, estimate, truth, count, progress=False)
            return study, study.summary()

        cost, (study, _) = cost_of(ours, 2)
        looped = warm(functools.partial(_looped, n, truth), 2) * count / _LOOPED
        data = generate(jax.random.fold_in(jax.random.key(0), 1))
        theirs, own = (
            peers.statsmodels_fit(sm.Logit, np.asarray(data["x"]), np.asarray(data["y"], float)),
            study.records().loc[1],
        )
        require_agreement(
            "study",
            (
                abs(own[["estimate", "std_error"]].to_numpy().T - [theirs.params, theirs.bse]) / theirs.bse
            ).max(),
            1e-6,
        )
        row(
            f"{n:,} by {k}",
            *cost.cells,
            seconds(looped),
            ratio(looped / cost.first),
            ratio(looped / cost.warm),
        )


def _looped(n, truth):
    rng, found = np.random.default_rng(0), []
    for _ in range(_LOOPED):
        x = np.column_stack([np.ones(n), rng.normal(size=(n, len(truth) - 1))])
        fit = sm.Logit(1.0 * (rng.logistic(size=n) < x @ truth), x, check_rank=False).fit(disp=0)
        found.append((fit.params, fit.bse))
    return found


def _correlation(xp, x, y, axis=-1):
    x, y = x - x.mean(axis, keepdims=True), y - y.mean(axis, keepdims=True)
    return (x * y).sum(axis) / xp.sqrt((x * x).sum(axis) * (y * y).sum(axis))


_STATISTICS = {
    "mean": (1, lambda xp, x, axis=-1: x.mean(axis)),
    "standard deviation": (1, lambda xp, x, axis=-1: x.std(axis)),
    "ratio of means": (2, lambda xp, x, y, axis=-1: x.mean(axis) / y.mean(axis)),
    "correlation": (2, _correlation),
    "median": (1, lambda xp, x, axis=-1: xp.median(x, axis)),
}


def run_statistics(options):
    """SciPy gets the faster of two batch sizes, and the percentile interval, which is its cheapest."""
    count = options.replicates
    heading(
        f"Plain statistics, {count:,} replicates",
        "statistic",
        "rows",
        *COSTS,
        "vs SciPy first",
        "vs SciPy warm",
        "with BCa, warm",
    )
    for name, (width, fn) in _STATISTICS.items():
        for n in (100, 1000, 10_000):
            data = tuple(np.random.default_rng(0).lognormal(size=(width, n)))

            def ours(method, fn=fn, data=data):
                boot = jx.bootstrap(lambda data: fn(jnp, *data), data, count, progress=False)
                return boot.conf_int(method=method), boot.se

            def theirs(method, batch, fn=fn, data=data):
                options = {
                    "n_resamples": count,
                    "batch": batch,
                    "paired": len(data) > 1,
                    "method": method,
                    "rng": 0,
                }
                return scipy.stats.bootstrap(
                    data, functools.partial(fn, np), vectorized=True, **options
                ).confidence_interval

            cost, (limits, se) = cost_of(functools.partial(ours, "percentile"))
            require_agreement(name, abs(limits - theirs("percentile", 100)).max() / se, 30 / count**0.5)
            ours("bca")
            own, peer = {"percentile": cost.warm, "bca": warm(functools.partial(ours, "bca"))}, {}
            for method in own:
                peer[method] = min(
                    warm(functools.partial(theirs, method, size // n), 2) for size in (10**5, 10**7)
                )
            ratios = (
                peer["percentile"] / cost.first,
                peer["percentile"] / own["percentile"],
                peer["bca"] / own["bca"],
            )
            row(name, f"{n:,}", *cost.cells, *map(ratio, ratios))
