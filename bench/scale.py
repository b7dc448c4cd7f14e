"""Peak memory on many rows, and the throughput of whatever devices there are."""

import functools
import subprocess
import sys

import jax
import numpy as np

from bench import peers
from bench.cases import simulated_logit
from bench.timing import heading, ratio, require_agreement, row, seconds, timed, warm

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
        command = [sys.executable, "-c", _SCRIPT.format(n=n, k=k, result=result)]
        time, *sizes = map(float, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split())
        row(job, f"{n:,} by {k}", seconds(time), *(f"{size / 2**30:.2f} GiB" for size in sizes))


def run_devices(options):
    """The peer runs on one device, gets its weights for free, and is timed on the first replicates."""
    count, case = options.replicates, simulated_logit(10_000, 10)
    heading(
        f"Throughput, {count:,} replicates",
        "devices",
        "rows by parameters",
        "jaxest first",
        "jaxest warm",
        "vs vmap warm",
    )
    fit = case.fit()
    ours = functools.partial(fit.bootstrap, count, progress=False)
    first, boot = timed(ours)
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
    best, devices = warm(ours), f"{jax.device_count()} {jax.devices()[0].device_kind}"
    row(devices, case.size, seconds(first), seconds(best), ratio(min(timings) / best))
