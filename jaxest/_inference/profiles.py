"""Where the objective, minimised over everything else, has risen by a given amount."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxest._arrays import Array, norm, to_host
from jaxest._solving.newton import Limits
from jaxest._solving.nonsmooth import bfgs_update
from jaxest._solving.problem import Problem
from jaxest._solving.restrictions import Pulled, Spring, Surroundings, linearised, pull, whitening
from jaxest._solving.verdict import CONVERGED, Solution
from jaxest._tracing.blocks import WIDE_VECTORS
from jaxest._tracing.fast_math import with_fast_math

_MOST_PASSES = 40
_MOST_SOLVES = 200
_MOST_AT_ONCE = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Picked:
    """Some entries of a function of the flat parameters, or of those parameters themselves."""

    fn: Callable[[Array], Array] | None
    entries: Array

    def __call__(self, flat: Array) -> Array:
        return (flat if self.fn is None else self.fn(flat))[self.entries]


class NoProfile(Exception):
    """The search failed. The arguments are the end of a sentence, and the entries concerned."""


@dataclasses.dataclass(frozen=True)
class Profiler:
    problem: Problem
    solution: Solution
    limits: Limits
    fn: Callable[[Array], Array] | None

    @functools.cached_property
    def _around(self) -> Surroundings:
        return Surroundings.of(self.problem, self.solution)

    def ends(self, entries: Array, sides: Array, rises: Array) -> Array:
        """For each entry, its value on that side (-1 or 1) at which the objective is up by that much."""
        solution, ends = self.solution, np.full(len(entries), np.nan)
        regular = solution.status == CONVERGED and not (solution.at_bound | solution.at_kink).any()
        size = min(len(entries), _MOST_AT_ONCE)
        for first in range(0, len(entries) if regular else 0, size):
            picks = np.minimum(np.arange(first, first + size), len(entries) - 1)
            targets = entries[picks], sides[picks], np.nan_to_num(rises[picks])
            ends[picks] = to_host(
                _quick_ends(self.problem, self.fn, solution.x, solution.root, solution.value, targets)
            )
        for i in np.flatnonzero(np.isnan(ends) & (rises > 0)):
            ends[i] = self.along(entries[i : i + 1], sides[i : i + 1], rises[i])[0]
        return np.where(rises > 0, ends, np.nan)

    def along(self, entries: Array, heading: Array, rise: float) -> Array:
        """The entries' values at that rise, on a ray whose heading is in their standard errors or so."""
        fn, around = Picked(self.fn, entries), self._around
        origin = linearised(self.problem, fn, self.solution.x, around.axes)[0]
        slopes = linearised(self.problem, fn, around.start, around.axes)[1]
        if not whitening(slopes)[1].all():
            raise NoProfile("it does not change with the free parameters, or repeats another entry", entries)
        root = np.linalg.cholesky(slopes @ slopes.T)
        return _Ray(self, fn, origin, root @ heading, np.linalg.inv(root), rise).end()


class _Stop(NamedTuple):
    distance: float
    height: float
    """The square root of the rise, as a share of the one wanted."""
    climb: float
    """The height's derivative in the distance."""
    found: Pulled | None


@dataclasses.dataclass
class _Ray:
    """Newton's method on the height, kept inside a bracket, with one restricted fit for each point."""

    profiler: Profiler
    fn: Picked
    origin: Array
    step: Array
    ruler: Array
    rise: float

    def end(self) -> Array:
        inside, outside, last = _Stop(0.0, 0.0, 0.0, None), _Stop(np.inf, np.inf, 0.0, None), None
        wanted = (2 * self.rise / self.profiler._around.unit) ** 0.5
        for _ in range(_MOST_SOLVES):
            stop = self._visit(wanted, inside, min(wanted, outside.distance - inside.distance))
            if stop.found is not None and abs(stop.height - 1) < 1e-7 and stop.climb > 0:
                return stop.found.values + self.step * (1 - stop.height) / stop.climb
            if stop.found is None or stop.height > 1:
                outside = min(outside, stop, key=lambda stop: stop.distance)
            elif wanted - stop.distance > 0.5 * (wanted - inside.distance) and self._is_blocked(stop):
                return stop.found.values
            elif np.isinf(outside.distance) and self._has_levelled(inside, stop):
                return np.where(self.step == 0, self.origin, self.step * np.inf)
            else:
                inside = max(inside, stop, key=lambda stop: stop.distance)
            if outside.distance - inside.distance < 1e-11 * inside.distance:
                if outside.found is None:
                    break
                return self.origin + self.step * outside.distance  # a jump, as at an edge of the support
            wanted, last = self._next(inside, outside, stop, last), stop
        raise NoProfile(
            "the restricted fit fails on the way to a limit. Declare the parameters' ranges", self.fn.entries
        )

    def _visit(self, wanted: float, inside: _Stop, width: float) -> _Stop:
        profiler, heading = self.profiler, self.ruler @ self.step
        spring = Spring(
            self.fn, self.origin + self.step * wanted, self.ruler * (1e4 * self.rise) ** 0.5 / width
        )
        if inside.found is not None:  # the profile pulls the spring short by about this much
            lead = 2e-4 * inside.climb * width**2
            spring = dataclasses.replace(spring, anchor=spring.anchor + self.step * min(lead, width / 100))
        start = profiler._around.start if inside.found is None else inside.found.solution.near
        found = pull(profiler.problem, spring, start, profiler.limits)
        if not found.is_sound:
            return _Stop(wanted, np.inf, 0.0, None)
        share = (found.solution.value - profiler.solution.value) / self.rise
        if share < -1e-4:
            raise NoProfile(
                f"a restricted fit is better than the fit itself, by {-share * self.rise:.3g}, so the fit is "
                "only a local optimum. Fit again with starts=",
                self.fn.entries,
            )
        height = max(share, 1e-300) ** 0.5
        distance = heading @ self.ruler @ (found.values - self.origin) / (heading @ heading)
        return _Stop(distance, height, found.slopes @ self.step / (2 * height * self.rise), found)

    @staticmethod
    def _is_blocked(stop: _Stop) -> bool:
        """Whether a bound, or the end of the function's range, held the spring back."""
        assert stop.found is not None
        solution = stop.found.solution
        return bool((solution.at_bound | solution.at_kink).any() or solution.status != CONVERGED)

    def _has_levelled(self, before: _Stop, stop: _Stop) -> bool:
        far = stop.distance > 1e3 * (1 + norm(self.ruler @ self.origin))
        gain = stop.height - before.height
        fading = stop.climb * stop.distance <= before.climb * before.distance + 1e-9 or stop.height < 1e-3
        return stop.distance > 1e30 or (far and fading and 100 * gain < 1 - stop.height)

    @staticmethod
    def _next(inside: _Stop, outside: _Stop, stop: _Stop, last: _Stop | None) -> float:
        newton = stop.distance + (1 - stop.height) / stop.climb if stop.climb > 0 else np.inf
        if np.isinf(outside.distance):
            return min(max(newton, inside.distance * (1 + 1e-12)), 10 * inside.distance + 1)
        gaining = last is None or abs(stop.height - 1) < 0.7 * abs(last.height - 1)
        if gaining and inside.distance < newton < outside.distance:
            return newton
        return (inside.distance + outside.distance) / 2


class _Climb(NamedTuple):
    z: Array
    step: Array
    pull: Array
    """With `slope`, the gradients of the objective and of the function before the last step."""
    slope: Array
    inverse: Array
    end: Array
    active: Array


@functools.partial(jax.jit, compiler_options=WIDE_VECTORS)
def _quick_ends(
    problem: Problem, fn: Callable | None, x: Array, root: Array, value: Array, targets: tuple
) -> Array:
    """All the ends of a regular optimum at once, from passes that take only gradients. NaN if in doubt.

    An end is the extreme of its function on a level set of the objective. Each step solves that problem on a
    quadratic model (Venzon and Moolgavkar, 1988), whose curvature starts as the fit's and follows BFGS.
    """
    count, k = len(targets[0]), len(x)

    def climb(old: _Climb, target: tuple, excess: Array, pull: Array, is_first: Array) -> _Climb:
        entry, side, rise = target
        here, slope = jax.value_and_grad(lambda z: side * Picked(fn, entry)(problem.flat(x + root @ z)))(
            old.z
        )
        change = pull - old.pull - (slope - old.slope) * (pull @ slope / (slope @ slope))
        learns = ~is_first & (change @ old.step > 0.05 * old.step @ old.step)
        inverse = jnp.where(learns, bfgs_update(old.inverse, old.step, change), old.inverse)
        room = 2 * (rise - excess) + pull @ inverse @ pull
        step = inverse @ (jnp.sqrt(jnp.maximum(room, 0) / (slope @ inverse @ slope)) * slope - pull)
        z, radius = old.z + step, jnp.sqrt(2 * rise)
        inside = ((x + root @ z > problem.lower) & (x + root @ z < problem.upper)).all()
        sound = inside & (norm(z) < 6 * radius) & (is_first | (excess > 0))
        arrived = sound & ~is_first & (norm(step) < 2e-5 * radius) & (room > 0)
        end = jnp.where(arrived, side * (here + slope @ step), jnp.nan)
        new = _Climb(z, step, pull, slope, inverse, end, sound & ~arrived)
        return jax.tree.map(lambda a, b: jnp.where(old.active, a, b), new, old)

    def advance(state: tuple[_Climb, Array]) -> tuple[_Climb, Array]:
        old, passes = state
        values, gradients = lax.cond(
            passes == 0,
            lambda: (jnp.full(count, value), jnp.zeros((count, k))),
            lambda: with_fast_math(problem.slopes)(x + old.z @ root.T),
        )
        return jax.vmap(climb, (0, 0, 0, 0, None))(
            old, targets, values - value, gradients @ root, passes == 0
        ), passes + 1

    zeros, eyes = jnp.zeros((count, k)), jnp.broadcast_to(jnp.eye(k), (count, k, k))
    first = _Climb(zeros, zeros, zeros, zeros, eyes, jnp.full(count, jnp.nan), jnp.ones(count, bool))
    return lax.while_loop(
        lambda state: state[0].active.any() & (state[1] < _MOST_PASSES), advance, (first, 0)
    )[0].end
