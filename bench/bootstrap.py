"""The pairs bootstrap, against hand-written JAX Newton and a loop over statsmodels.

The peers get their resamples for free, and the loosest stopping rule that still meets 1e-4 standard errors.
They are timed on the first replicates, and their time is scaled up to the full count.
"""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from bench import peers
from bench.cases import real_cases
from bench.timing import (
    COSTS,
    cost_of,
    geometric_mean,
    heading,
    ratio,
    require_agreement,
    row,
    timed,
    warm,
)

ACCURACY = 1e-4
BATCH_SIZES = [None, 4, 16, 64, 256]


def run(options):
    count, ratios = options.replicates, []
    heading(
        f"Bootstrap, {count:,} replicates",
        *("model", "rows by parameters", *COSTS, "vs JAX first", "vs JAX warm"),
        *("vs statsmodels first", "vs statsmodels warm", "in gradient passes", "largest error"),
    )
    for case in real_cases(options.data):
        fit = case.fit()
        cost, boot = cost_of(functools.partial(fit.bootstrap, count, progress=False))
        first, best, _ = cost

        sample = min(count, 256 * int(np.clip(4000 // len(case.y), 1, 8)))
        weights = np.stack([boot.weights(i) for i in range(sample)])
        data = jax.device_put({"x": case.x, "y": case.y})
        exact = np.asarray(peers.jax_refits(case.family.loglik, fit.flat, data, weights, 1e-9, None))
        regular = np.isfinite(boot.replicates[:sample]).all(1)

        def gap(refits, exact=exact, regular=regular, se=fit.se):
            return (abs(refits - exact[: len(refits)]) / se)[regular[: len(refits)]].max()

        error = gap(boot.replicates[:sample])
        require_agreement(case.name, error, ACCURACY)
        compiling, each = _hand_written(case, fit, data, weights, gap)
        looped = count * _statsmodels(case, fit, weights[:128], gap)
        ratios.append(
            [(compiling + count * each) / first, count * each / best, looped / first, looped / best]
        )
        passes = best / count / _gradient_pass(case, fit, data, weights)
        row(case.name, case.size, *cost.cells, *map(ratio, ratios[-1]), f"{passes:.1f}", f"{error:.0e}")
    row("geometric mean", *[""] * 4, *(ratio(geometric_mean(column)) for column in zip(*ratios)), "", "")


def _loosest(refits, rules, gap, name):
    for rule in rules:
        if (found := gap(refits(rule))) <= ACCURACY:
            return rule
    return require_agreement(name, found, ACCURACY)


def _hand_written(case, fit, data, weights, gap):
    """The time to compile, and the time for one replicate, at the best batch size."""
    weights = jax.device_put(weights)

    def refits(stop, batch_size=None):
        return np.asarray(peers.jax_refits(case.family.loglik, fit.flat, data, weights, stop, batch_size))

    stop = _loosest(refits, [0.1, 0.03, 0.01, 3e-3, 1e-3, 1e-4], gap, f"{case.name}, JAX")
    timings = []
    for batch_size in BATCH_SIZES:
        jax.clear_caches()
        call = functools.partial(refits, stop, batch_size)
        first, best = timed(call)[0], warm(call, 2)
        timings.append((first - best, best / len(weights)))
    return min(timings, key=lambda timing: timing[1])


def _gradient_pass(case, fit, data, weights):
    """The floor: the time of one gradient for a replicate, at the best batch size, on all cores."""
    points = fit.flat + fit.se * np.random.default_rng(0).normal(size=(len(weights), len(fit.flat))) / 100
    shares = jax.device_put(list(zip(*(np.array_split(a, os.cpu_count()) for a in (points, weights)))))
    with ThreadPoolExecutor(len(shares)) as pool:

        def passes(batch_size):
            def one(share):
                return np.asarray(peers.jax_gradients(case.family.loglik, data, *share, batch_size))

            return list(pool.map(one, shares))

        return min(warm(functools.partial(passes, size), 4) for size in BATCH_SIZES) / len(weights)


def _statsmodels(case, fit, weights, gap):
    """The time for one replicate."""
    rows = [np.repeat(np.arange(len(case.y)), counts.astype(int)) for counts in weights]
    refits = functools.partial(
        peers.statsmodels_refits, case.family.statsmodels, case.x, case.y, fit.flat, rows
    )
    tol = _loosest(refits, [1e-2, 1e-3, 1e-4, 1e-5, 1e-6], gap, f"{case.name}, statsmodels")
    return warm(lambda: refits(tol), 2) / len(rows)
