"""Clocks and tables."""

import time

import numpy as np


def timed(fn):
    start = time.perf_counter()
    result = fn()
    return time.perf_counter() - start, result


def warm(fn, repeats=3):
    """The best of a few calls. The caller has already made the first."""
    return min(timed(fn)[0] for _ in range(repeats))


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


def require_agreement(what, gap, limit):
    if not gap <= limit:
        raise SystemExit(
            f"{what}: the answers differ by {gap:.1e} standard errors, over the limit of {limit:.0e}."
        )
