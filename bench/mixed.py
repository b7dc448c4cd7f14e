"""A Poisson model with a random intercept, against glmmTMB and lme4."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd

import jaxest as jx
from bench.timing import COSTS, chosen, cost_of, heading, ratio, require_agreement, row

_CASES = {"2,000 rows in 100 groups": (2000, 100), "100,000 rows in 5,000 groups": (100_000, 5000)}
_PACKAGES = ("glmmTMB", "lme4")


def simulated(n, groups):
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=(n, 3)), rng.integers(groups, size=n)
    y = rng.poisson(np.exp(0.5 + x @ [0.3, -0.2, 0.1] + 0.6 * rng.normal(size=groups)[g]))
    return {"x": x, "y": y, "g": g}


def _counts(p, row, z):
    return dist.Poisson(jnp.exp(p["const"] + row["x"] @ p["beta"] + p["sd"] * z["g"]))


def fitted(data):
    init = {"const": 0.0, "beta": np.zeros(3), "sd": jx.positive(1.0)}
    return jx.mixed(_counts, init, data, random={"g": ()}, response="y")


def _in_r(package, data):
    """The log-likelihood and three times, or None without that package."""
    if not shutil.which("Rscript"):
        return None
    if subprocess.run(["Rscript", "-e", f"library({package})"], capture_output=True).returncode:
        return None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        pd.DataFrame(data["x"]).add_prefix("x").assign(y=data["y"], g=data["g"]).to_csv(path, index=False)
        command = ["Rscript", Path(__file__).with_suffix(".R"), package, path]
        return np.array(subprocess.run(command, capture_output=True, check=True).stdout.split(), float)


def run(options):
    columns = [f"vs {package} warm" for package in _PACKAGES]
    heading("Poisson mixed model", "data", "job", *COSTS, *columns)
    for name, size in chosen(options, _CASES).items():
        data = simulated(*size)
        peers = [_in_r(package, data) for package in _PACKAGES]
        fit = fitted(data)
        for peer in peers:
            if peer is not None:
                require_agreement(name, abs(fit.loglik - peer[0]), 0.01, "in the log-likelihood")
        jobs = {"one fit": (1, functools.partial(fitted, data))}
        for scheme in ("pairs", "parametric"):
            jobs[f"200 {scheme} replicates"] = (
                200,
                functools.partial(fit.bootstrap, 200, scheme, progress=False),
            )
        for i, (job, (count, call)) in enumerate(jobs.items(), 1):
            cost = cost_of(call, 3 if count == 1 else 1)[0]
            ratios = ["skipped" if peer is None else ratio(count * peer[i] / cost.warm) for peer in peers]
            row(name, job, *cost.cells, *ratios)
