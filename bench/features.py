"""Times the features that have no table of their own, each on a small input and on a large one."""

import contextlib
import warnings

import numpy as np

from bench import fit_features, other_features
from bench.timing import COSTS, chosen, cost_of, heading, ratio, require_agreement, row, timed, warm


def run(options):
    heading("Other features", "feature", "rows", *COSTS, "peer", "vs peer warm")
    for name, (sizes, build) in chosen(options, fit_features.JOBS | other_features.JOBS).items():
        for n in sizes:
            job = build(n)
            cost, answer = cost_of(job.ours, 10 if n == sizes[0] and job.scale == 1 else 2)
            if job.theirs is None:
                row(name, f"{n:,}", *cost.cells, "", "")
                continue
            with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
                took, theirs = timed(job.theirs)
                took = took if took > 3 and not job.compiles else warm(job.theirs, 10 if took < 0.05 else 2)
            gap = abs(np.asarray(answer) - theirs).max() / abs(np.asarray(theirs)).max()
            require_agreement(name, gap, job.limit, "of the largest value")
            row(name, f"{n:,}", *cost.cells, job.peer, ratio(took * job.scale / cost.warm))
