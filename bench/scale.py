"""Peak memory on many rows, and the throughput of whatever devices there are."""

import functools
import subprocess
import sys

import jax
import numpy as np

from bench import peers
from bench.cases import simulated_logit
from bench.timing import COSTS, chosen, cost_of, heading, ratio, require_agreement, row, seconds, warm

_SCRIPT = """
import resource, sys, time
import jax, numpy as np, jaxest as jx
rng = np.random.default_rng(0)
x = rng.standard_normal(({n}, {k}))
data = dict(x=x, y=1.0 * (rng.logistic(size={n}) < x @ np.full({k}, {k} ** -0.5)))
start = time.perf_counter()
fit = jx.mle(lambda b, row: row["y"] * (row["x"] @ b) - jax.nn.softplus(row["x"] @ b), np.zeros({k}), data)
str({result})
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - start, x.nbytes + data["y"].nbytes, peak)
"""


def run_memory(options):
    heading("Peak memory of a whole script", "job", "rows by parameters", "time", "data", "peak")
    for job, n, k, result in [
        ("2,000 replicates", 10**6, 10, "fit.bootstrap(2000, progress=False)"),
        ("one fit", 10**7, 20, "fit"),
    ]:
        time, *sizes = _figures(_SCRIPT.format(n=n, k=k, result=result))
        row(job, f"{n:,} by {k}", seconds(time), *(f"{size / 2**30:.2f} GiB" for size in sizes))


_GROWTH = """
import resource, sys, time
import jax, jax.numpy as jnp, numpy as np, jaxest as jx
from jax.scipy.stats import norm
rng = np.random.default_rng(0)
x, g = rng.standard_normal(({n}, 5)), np.arange({n}) // 10
data = dict(x=x, g=g, y=x[:, 0] + rng.standard_normal({n}) + rng.standard_normal({n})[g])
mean, zeros = lambda b, row: row["x"] @ b, np.zeros(5)
loglik = lambda b, row, shift=0: norm.logpdf(row["y"], mean(b, row) + shift)
for _ in range(2):
    start = time.perf_counter()
    ({job}).summary()
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - start, peak)
"""
_JOBS = {
    "clustered fit": 'jx.mle(loglik, zeros, data, cov=jx.Cluster("g"))',
    "predictions": "jx.mle(loglik, zeros, data).predict(mean)",
    "profiles": "jx.mle(loglik, zeros, data).profile()",
    "200 refits": "jx.mle(loglik, zeros, data).bootstrap(200, progress=False)",
    "GMM": 'jx.gmm(lambda b, row: row["x"] * (row["y"] - mean(b, row)), zeros, data)',
    "random effects": 'jx.mixed(lambda b, row, z: loglik(b, row, z["g"]), zeros, data, random={"g": ()})',
    "mixture": "jx.mixture(lambda b, row, z: loglik(b, row, 2 * z - 1), zeros, data, states=2)",
    "pipeline": "jx.estimate(lambda d, w: jx.mle(loglik, zeros, d, freq_weights=w).params, data)",
}


def run_growth(options):
    heading("Ten times the rows", "job", "100,000 rows, warm", "a million", "growth", "peak memory")
    for name, job in chosen(options, _JOBS).items():
        (small, low), (large, high) = (_figures(_GROWTH.format(n=n, job=job)) for n in (10**5, 10**6))
        peaks = f"{low / 2**30:.2f}, {high / 2**30:.2f} GiB"
        row(name, seconds(small), seconds(large), ratio(large / small), peaks)


def _figures(script):
    return map(
        float,
        subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout.split(),
    )


def run_devices(options):
    """The peer runs on one device, gets its weights for free, and is timed on the first replicates."""
    count, case = options.replicates, simulated_logit(10_000, 10)
    heading(
        f"Throughput, {count:,} replicates",
        "devices",
        "rows by parameters",
        *COSTS,
        "vs vmap warm",
    )
    fit = case.fit()
    cost, boot = cost_of(functools.partial(fit.bootstrap, count, progress=False))
    sample = min(count, 256 if jax.default_backend() == "cpu" else 4096)
    weights, data = jax.device_put(
        (np.stack([boot.weights(i) for i in range(sample)]), {"x": case.x, "y": case.y})
    )

    def refits(batch_size):
        return np.asarray(peers.jax_refits(case.family.loglik, fit.flat, data, weights, 0.03, batch_size))

    timings = []
    for batch_size in sorted({max(sample // share, 1) for share in (1, 4, 16, 64)}):
        require_agreement("vmap", (abs(refits(batch_size) - boot.replicates[:sample]) / fit.se).max(), 2e-4)
        timings.append(warm(functools.partial(refits, batch_size)) * count / sample)
    devices = f"{jax.device_count()} {jax.devices()[0].device_kind}"
    row(devices, case.size, *cost.cells, ratio(min(timings) / cost.warm))
