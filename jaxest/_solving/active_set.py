"""The exact minimum of a quadratic plus an l1 norm over a box, by an active set (Lawson and Hanson, 1974)."""

from typing import NamedTuple

import jax
import numpy as np

from jaxest._arrays import Array, is_traced, namespace, while_loop


class _Set(NamedTuple):
    z: Array
    free: Array
    signs: Array
    steps: Array
    proceed: Array


def model_optimum(hessian: Array, x: Array, gradient: Array, l1: Array, low: Array, high: Array) -> Array:
    """Of gradient @ d + d @ hessian @ d / 2 + l1 @ abs(z), for z = x + d. NaN where it is not convex."""
    xp, places = namespace(x, gradient, hessian, l1), np.arange(len(x))
    scale = xp.where(hessian.diagonal() > 0, hessian.diagonal(), 1.0) ** 0.5

    def advance(last: _Set) -> _Set:
        z, free, signs = last.z, last.free, last.signs
        step = -_solved(hessian, scale, free, gradient + hessian @ (z - x) + l1 * signs)
        ends = xp.where(step > 0, high, low)
        ends = xp.where((l1 > 0) & (step * signs < 0) & (ends * signs < 0), 0.0, ends)
        room = xp.where(step != 0, (ends - z) / xp.where(step != 0, step, 1.0), np.inf)
        is_blocked = room.min() < 1
        stops = is_blocked & (places == room.argmin())
        z = xp.where(stops, ends, z + xp.minimum(room.min(), 1.0) * step)

        # At the optimum over the free coordinates, the one that gains most by moving is set free. The margin
        # keeps out a column that only repeats a free one.
        slope = gradient + hessian @ (z - x)
        up = xp.where(z < high, -slope - xp.where(z >= 0, l1, -l1), 0.0)
        down = xp.where(z > low, slope + xp.where(z > 0, l1, -l1), 0.0)
        pull = xp.where(free, 0.0, (xp.maximum(up, down) - 1e-8 * l1 - 1e-11 * abs(gradient)) / scale)
        enters = ~is_blocked & (places == pull.argmax()) & (pull > 0)
        signs = xp.where(enters & (z == 0), xp.where(up > down, 1.0, -1.0), signs)
        is_stuck = is_blocked & (room.min() <= 0)
        proceed = ((is_blocked & ~is_stuck) | enters.any()) & (last.steps < 10 * len(x) + 20)
        return _Set(z, (free & ~stops) | enters, signs, last.steps + 1, proceed)

    first = _Set(x, (x != 0) | (l1 == 0), xp.sign(x), np.int64(0), np.True_)
    return while_loop(lambda state: state.proceed, advance, first).z


def _solved(hessian: Array, scale: Array, free: Array, slope: Array) -> Array:
    """Over the free coordinates. A slight ridge lets a step follow a flat direction to its first zero."""
    if is_traced(hessian, free, slope):
        xp = namespace(free, hessian, slope)
        scaled = xp.where(free & free[:, None], hessian / scale / scale[:, None], 0.0)
        root = xp.linalg.cholesky(scaled + xp.diag(xp.where(free, 1e-13, 1.0)))
        return jax.scipy.linalg.cho_solve((root, True), free * slope / scale) / scale
    from scipy.linalg.lapack import dposv

    step, own = np.zeros(len(free)), np.flatnonzero(free)
    if own.size:
        block = hessian.take(own, 0).take(own, 1)
        block.flat[:: own.size + 1] += 1e-13 * scale[own] ** 2
        _, found, failed = dposv(block.T, slope[own], lower=True, overwrite_a=True)
        step[own] = np.nan if failed else found
    return step
