"""One fit with its errors, and a whole small script."""

import itertools
import subprocess
import sys

import jax
import numpy as np

from bench import peers
from bench.cases import real_cases, simulated_cases
from bench.timing import COSTS, cost_of, heading, ratio, require_agreement, row, seconds, timed, warm


def run_fits(options):
    heading(
        "One fit with errors, from zeros",
        *("model", "rows by parameters", *COSTS, "vs JAX first", "vs JAX warm"),
        *("vs statsmodels first", "vs statsmodels warm"),
    )
    for case in itertools.chain(real_cases(options.data), simulated_cases(options.data)):

        def ours(case=case):
            fit = case.fit()
            return fit.flat, fit.se

        def by_hand(case=case):
            return jax.device_get(peers.jax_fit(case.family.loglik, case.start, {"x": case.x, "y": case.y}))

        def built_in(case=case):
            fit = peers.statsmodels_fit(case.family.statsmodels, case.x, case.y)
            return fit.params, fit.bse

        cells, repeats = [], 2 if len(case.y) > 100_000 else 10
        cost, (estimate, se) = cost_of(ours, repeats)
        for peer in (by_hand, built_in):
            jax.clear_caches()
            peer_first, answer = timed(peer)
            if peer is by_hand and not np.isfinite(answer).all():
                cells += ["fails"] * 2  # undamped Newton cannot start from zeros
                continue
            require_agreement(case.name, (abs(np.array(answer) - [estimate, se]) / se).max(), 1e-4)
            cells += [ratio(peer_first / cost.first), ratio(warm(peer, repeats) / cost.warm)]
        row(case.name, case.size, *cost.cells, *cells)


_DATA = """
import numpy as np
rng = np.random.default_rng(0)
x = rng.normal(size=(1000, 8))
y = (rng.logistic(size=1000) < x.sum(1) / 3).astype(float)
"""
_OURS = """
import jax, jaxest as jx
def loglik(beta, row):
    eta = row["x"] @ beta
    return row["y"] * eta - jax.nn.softplus(eta)
print(jx.mle(loglik, np.zeros(8), {"x": x, "y": y}))
"""
_STATSMODELS = """
import statsmodels.api as sm
print(sm.Logit(y, x).fit(disp=0).summary())
"""


def run_scripts(options):
    heading("A whole script: import, fit a logit to 1,000 rows, print", "jaxest", "statsmodels", "ratio")
    ours, theirs = (
        warm(
            lambda code=code: subprocess.run(
                [sys.executable, "-c", _DATA + code], check=True, capture_output=True
            ),
            4,
        )
        for code in (_OURS, _STATSMODELS)
    )
    row(seconds(ours), seconds(theirs), ratio(theirs / ours))
