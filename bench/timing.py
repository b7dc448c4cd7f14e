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
