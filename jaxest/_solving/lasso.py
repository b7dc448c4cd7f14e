"""Finds which parameters an l1 penalty sets to zero, by proximal Newton steps (Lee, Sun and Saunders, 2014).

With the zeros held and the signs known the objective is smooth, so the usual solver finishes and judges it.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import numpy as np

from jaxest._arrays import Array, choose, cond, is_traced, namespace, stopped, while_loop
from jaxest._solving.active_set import model_optimum
from jaxest._solving.newton import Limits
from jaxest._solving.opening import usable_start
from jaxest._solving.passes import gradient_pass, summed
from jaxest._solving.problem import Problem
from jaxest._solving.verdict import CONVERGED, STALLED, Solution
from jaxest._solving.working_set import MOST_DENSE, WorkingSet
from jaxest._tracing.fast_math import with_fast_math

_MOST_STEPS = 300
_STIFFNESS = 1e14


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Penalty:
    """Called on the flat parameters, it is minus the smooth part of the penalty."""

    l1: Array
    """For each coordinate. None if there is none."""
    l2: Array
    slopes: Array
    """The l1 part, once the signs are known."""
    places: Array
    """Each flat parameter's coordinate, where it is one."""

    def __call__(self, flat: Array) -> Array:
        return -(self.slopes + self.l2 * flat / 2) @ flat

    @property
    def strength(self) -> Array:
        return (self.l2 if self.l1 is None else self.l1).max(-1)

    def times(self, strength: Array) -> "Penalty":
        return dataclasses.replace(
            self, l1=None if self.l1 is None else strength * self.l1, l2=strength * self.l2
        )


class Local(NamedTuple):
    """The smooth part of the objective around a point. The Hessian may be from an earlier one."""

    x: Array
    working: WorkingSet
    value: Array
    gradient: Array
    hessian: Array
    """Over the working set, as is the next."""
    spread: Array
    """The scores' sums of squares."""

    @classmethod
    def at(cls, problem: Problem, x: Array, working: WorkingSet) -> "Local":
        return cls(x, working, *summed(_curvature_pass, problem, x, working))

    @classmethod
    def first(cls, problem: Problem, l1: Array, x: Array) -> "Local":
        is_wide = len(x) > MOST_DENSE and not is_traced(x)
        working = WorkingSet.of(problem, l1, x, gradient_pass(problem, x)[1]) if is_wide else WorkingSet()
        return cls.at(problem, x, working)


@jax.jit
def _curvature_pass(problem: Problem, x: Array, working: WorkingSet) -> tuple[Array, ...]:
    found = with_fast_math(problem.evaluated)(x, working)
    return found.value, found.gradient, found.hessian, found.outer.diagonal()


class _Descent(NamedTuple):
    here: Local
    is_fresh: Array
    needs_hessian: Array
    damping: Array
    fraction: Array
    gain: Array
    steps: Array
    settled: Array


def descend(problem: Problem, l1: Array, here: Local) -> tuple[Local, Array]:
    """Minimises the objective plus l1 @ abs(x) to 1e-4 standard errors, and says whether that worked.

    One Hessian serves for as long as the steps shrink quickly.
    """
    xp = namespace(here)

    def renewed(here: Local) -> Local:
        return Local.at(problem, here.x, WorkingSet.of(problem, l1, here.x, here.gradient))

    def advance(last: _Descent) -> _Descent:
        here = cond(last.needs_hessian, lambda: renewed(last.here), lambda: last.here)
        own = here.working.own
        x, bends, is_fresh = here.x, abs(here.hessian.diagonal()), last.is_fresh | last.needs_hessian
        unit = xp.minimum(xp.where(bends > 0, here.spread / xp.where(bends > 0, bends, 1.0), 0.0).mean(), 1.0)
        hessian = here.hessian + xp.diag(last.damping * (bends + xp.minimum(here.spread, 1e3 * bends + 1)))
        # A model may not be finite on a bound, so a step covers most of the way, unless a zero lies there.
        ends = [
            xp.where((end == 0) & (l1 > 0), 0.0, 0.1 * x + 0.9 * end)
            for end in (problem.lower, problem.upper)
        ]
        target = here.working.placed(model_optimum(hessian, *map(own, (x, here.gradient, l1, *ends))), x)
        move = target - x
        gain = -here.gradient @ move - l1 @ (abs(target) - abs(x))
        is_convex, blur = xp.isfinite(gain), 1e-13 * abs(here.value)
        # This step is still taken, and leaves about the share that the last one left.
        share = xp.where(
            xp.isfinite(last.gain) & (last.fraction == 1), xp.clip(gain / last.gain, 1e-2, 1), 1.0
        )
        is_near = share * gain < 1e-8 * unit + 1e-2 * blur * (last.gain < 10 * gain)

        trial = xp.where(is_convex, xp.where(last.fraction == 1, target, x + last.fraction * move), x)
        change = here.working.placed(here.hessian @ own(trial - x), 0 * x)
        value, gradient = cond(
            is_near | ~is_convex,
            lambda: (here.value + (here.gradient + change / 2) @ (trial - x), here.gradient + change),
            lambda: gradient_pass(problem, trial),
        )
        misses = here.working.misses(problem, l1, gradient)
        fall = here.value - value + l1 @ (abs(x) - abs(trial))
        fell = is_near | ((fall >= 0.05 * last.fraction * gain - blur) & xp.isfinite(gradient).all())
        is_slow = (gain > 0.03 * last.gain) | (last.fraction < 1)
        return _Descent(
            here=choose(fell, here._replace(x=trial, value=value, gradient=gradient), here),
            is_fresh=is_fresh & ~fell,
            needs_hessian=xp.where(fell, is_slow | misses, ~is_fresh),
            damping=xp.where(
                is_convex, last.damping / xp.where(fell, 4, 1), xp.maximum(10 * last.damping, 1e-4)
            ),
            fraction=xp.where(
                fell, xp.minimum(8 * last.fraction, 1.0), last.fraction / xp.where(is_convex & is_fresh, 4, 1)
            ),
            gain=xp.where(fell, gain, last.gain),
            steps=last.steps + 1,
            settled=is_near & ~misses,
        )

    no, number = np.False_, np.float64
    first = _Descent(here, no, no, number(0), number(1), number(np.inf), np.int64(0), no)
    last = while_loop(lambda state: ~state.settled & (state.steps < _MOST_STEPS), advance, first)
    return last.here, last.settled


def selects(problem: Problem) -> bool:
    return isinstance(problem.extra, Penalty) and problem.extra.l1 is not None


def with_selection(
    solver: Callable[..., Solution], problem: Problem, start: Array, limits: Limits
) -> Solution:
    """`solver`, after the zeros and signs of an l1 penalty, if there is one, have been found."""
    if not selects(problem):
        return solver(problem, start, limits)
    penalty = cast(Penalty, problem.extra)
    frozen, start, l1 = stopped((problem, start, penalty.l1 * problem.total_weight))
    here, settled = (_selected_compiled if is_traced(start) else _selected)(frozen, l1, start)

    xp, x, working = namespace(here), here.x, here.working
    bends = working.placed(abs(here.hessian.diagonal()), 0 * x)
    held, bends = (l1 > 0) & (x == 0), xp.where(bends > 0, bends, 1.0)
    smooth = dataclasses.replace(
        penalty,
        l2=penalty.l2 + (_STIFFNESS * held * bends / frozen.total_weight)[penalty.places],
        slopes=(penalty.l1 * xp.where(x == 0, 1.0 * (problem.lower == 0) - (problem.upper == 0), xp.sign(x)))[
            penalty.places
        ],
    )
    inset = 1e-9 * bends**-0.5
    inside = xp.where(x <= problem.lower, x + inset, xp.where(x >= problem.upper, x - inset, x))
    found = solver(
        working.restricted(dataclasses.replace(problem, extra=smooth)), working.own(inside), limits
    )
    found = working.widened(problem, found)
    xp, is_lost = namespace(found), (found.status == CONVERGED) & ~settled
    return found._replace(
        x=xp.where(held, 0.0, found.x),
        flat=xp.where(held[penalty.places], 0.0, found.flat),
        at_bound=found.at_bound & ~held,
        at_kink=found.at_kink | held,
        status=xp.where(is_lost, STALLED, found.status),
        undetermined=found.undetermined | is_lost,
    )


def _selected(problem: Problem, l1: Array, start: Array) -> tuple[Local, Array]:
    working = WorkingSet.of(problem, l1, start, 0 * start)
    mended = working.placed(usable_start(working.restricted(problem), working.own(start))[0], start)
    return descend(
        problem, l1, Local.first(problem, l1, namespace(start).where((start == 0) & (l1 > 0), 0.0, mended))
    )


_selected_compiled = jax.jit(_selected)
