"""Clocks and tables."""

import threading
import time
from typing import NamedTuple

import jax
import numpy as np
import psutil

COSTS = ("jaxest first", "jaxest warm", "memory")


def timed(fn):
    start = time.perf_counter()
    result = fn()
    return time.perf_counter() - start, result


def warm(fn, repeats=3):
    """The best of a few calls. The caller has already made the first."""
    return min(timed(fn)[0] for _ in range(repeats))


class Cost(NamedTuple):
    first: float
    warm: float
    memory: int
    """How far the first call raised the process's resident memory, at its peak."""

    @property
    def cells(self):
        return seconds(self.first), seconds(self.warm), f"{self.memory / 2**20:,.0f} MiB"


def cost_of(fn, repeats=3):
    """From empty caches. Also gives the result."""
    jax.clear_caches()
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    first, result = timed(fn)
    done.set()
    watcher.join()
    return Cost(first, warm(fn, repeats), max(*sizes, process.memory_info().rss) - sizes[0]), result


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def seconds(value):
    return (
        f"{value * 1e3:.3g} ms"
        if value < 0.9995
        else f"{value:.3g} s"
        if value < 999.5
        else f"{value:,.0f} s"
    )


def ratio(value):
    return f"{value:.2g}x" if value < 0.995 else f"{value:.1f}x"


def heading(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def require_agreement(what, gap, limit, unit="standard errors"):
    if not gap <= limit:
        raise SystemExit(f"{what}: the answers differ by {gap:.1e} {unit}, over the limit of {limit:.0e}.")


def loosest(fn, tolerances, limit):
    """The time at the first tolerance for which `fn` gives a gap within the limit, or None."""
    for tolerance in tolerances:
        took, gap = timed(lambda tolerance=tolerance: fn(tolerance))
        if gap <= limit:
            return took if took > 10 else min(took, warm(lambda tolerance=tolerance: fn(tolerance), 2))
    return None


def is_wanted(name, wanted):
    return not wanted or any(part in name for part in wanted)


def chosen(options, cases):
    return {name: case for name, case in cases.items() if is_wanted(name, options.data)}
