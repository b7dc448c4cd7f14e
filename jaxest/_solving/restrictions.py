"""The optimum under a restriction, by the same solver with a stiff spring added.

The optimum with a spring is the exact restricted optimum at the value that the function then takes, and the
spring's pull is the slope of the profile there. Moving the spring's anchor makes that value zero.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxest._arrays import Array, choose, is_traced, namespace, norm, to_host, transformed, while_loop
from jaxest._solving.hurried import solve_hurried
from jaxest._solving.newton import Limits
from jaxest._solving.passes import evaluate
from jaxest._solving.problem import Problem, along
from jaxest._solving.quadratic import first_frame
from jaxest._solving.solve import solve, solve_compiled
from jaxest._solving.steps import locate
from jaxest._solving.verdict import CONVERGED, Solution


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spring:
    """|root @ (fn(flat) - anchor)|^2 / 2."""

    fn: Callable[[Array], Array]
    anchor: Array
    root: Array

    def __call__(self, flat: Array) -> Array:
        return ((self.root @ (self.fn(flat) - self.anchor)) ** 2).sum() / 2


class Surroundings(NamedTuple):
    """Rough scales around an optimum, which exist on a bound too."""

    start: Array
    axes: Array
    """Steps of about one standard error in the solver's coordinates."""
    unit: Array
    """Twice the rise in the objective over one such step."""

    @classmethod
    def of(cls, problem: Problem, solution: Solution) -> "Surroundings":
        xp, x = namespace(solution), solution.near
        frame = first_frame(problem, x, evaluate(problem, x, np.eye(len(x))))
        point = locate(problem, frame)
        unit = xp.maximum(point.unit, 1e-12 * point.span**2)
        axes = frame.basis * unit**0.5
        # A hair from a bound, a library's derivatives can be all rounding.
        inset = xp.minimum(1e-3 * norm(axes, axis=1), (problem.upper - problem.lower) / 4) * solution.at_bound
        # Where a chart folds back, the parameters have no slope.
        x = x + 0.1 * norm(axes, axis=1) * (
            solution.at_bound & xp.isinf(problem.lower) & xp.isinf(problem.upper)
        )
        return cls(xp.clip(x, problem.lower + inset, problem.upper - inset), axes, unit)


class Pulled(NamedTuple):
    solution: Solution
    """Its value leaves the spring out."""
    values: Array
    slopes: Array
    """Of the restricted optimum's value, in the function's values."""

    @property
    def is_sound(self) -> Array:
        """Whether the value is a minimum, or an infimum that other parameters approach as they run off."""
        return namespace(self).isfinite(self.solution.root.sum() + self.solution.value + self.values.sum())


@jax.jit
def _linearised(problem: Problem, fn: Callable[[Array], Array], x: Array, axes: Array) -> tuple[Array, Array]:
    values, slopes = along(lambda x: fn(problem.flat(x)), x, axes)
    return values, slopes.T


def linearised(problem: Problem, fn: Callable[[Array], Array], x: Array, axes: Array) -> tuple[Array, Array]:
    """A function of the flat parameters at `x`, and its derivatives along the axes."""
    return to_host(_linearised(problem, fn, x, axes))


def pull(problem: Problem, spring: Spring, start: Array, limits: Limits, *, hurries: bool = False) -> Pulled:
    """If it `hurries`, the result is sound only at a clearly regular optimum."""
    solver = solve_hurried if hurries else solve_compiled if is_traced(start) else solve
    found = solver(dataclasses.replace(problem, spring=spring), start, limits)
    if hurries and found.status != CONVERGED:
        found = found._replace(value=np.nan * found.value)
    values = linearised(problem, spring.fn, found.x, np.eye(len(start)))[0]
    stretch = spring.root @ (values - spring.anchor)
    return Pulled(found._replace(value=found.value - stretch @ stretch / 2), values, -stretch @ spring.root)


def whitening(slopes: Array) -> tuple[Array, Array]:
    """A matrix that makes the rows of `slopes` orthonormal, and which of its rows are independent ones."""
    xp, lengths = namespace(slopes), norm(slopes, axis=1)
    lengths = xp.where(lengths > 0, lengths, 1.0)
    left, sizes, _ = xp.linalg.svd(xp.nan_to_num(slopes / lengths[:, None]), full_matrices=False)
    independent = sizes > 1e-11
    return (left * independent / xp.where(independent, sizes, 1.0)).T / lengths, independent


class _Tightening(NamedTuple):
    last: Pulled
    anchor: Array
    stiffness: Array
    gap: Array
    rounds: Array


def restricted_optimum(
    problem: Problem, fn: Callable[[Array], Array], solution: Solution, around: Surroundings, limits: Limits
) -> tuple[Solution, Array]:
    """The optimum subject to `fn(flat)` = 0 by the method of multipliers, and whether it was found."""
    search = functools.partial(_tightened, problem, fn, solution, around, limits)
    if problem.is_plain and not transformed() and not solution.at_bound.any():
        found, is_met = search(hurries=True)
        if is_met:
            return found, is_met
    return search(hurries=False)


def _tightened(
    problem: Problem,
    fn: Callable[[Array], Array],
    solution: Solution,
    around: Surroundings,
    limits: Limits,
    *,
    hurries: bool,
) -> tuple[Solution, Array]:
    """A soft spring first leads the full solver along a curved restriction. Plain steps need no lead."""
    values, slopes = linearised(problem, fn, around.start, around.axes)
    xp, ruler = namespace(values, around), whitening(slopes)[0]

    def tighten(state: _Tightening) -> _Tightening:
        spring = Spring(fn, state.anchor, ruler * (state.stiffness * around.unit) ** 0.5)
        found = pull(problem, spring, state.last.solution.near, limits, hurries=hurries)
        gap = norm(ruler @ found.values)
        stiffer = xp.where(gap > 1e-3 * state.gap, 100.0, 1.0)
        anchor = (state.anchor - found.values) / stiffer
        return _Tightening(found, anchor, state.stiffness * stiffer, gap, state.rounds + 1)

    def is_open(state: _Tightening) -> Array:
        # Far out on a plateau a standard error is huge, so the gap must be small for the spring too.
        wide = state.gap * xp.maximum(state.stiffness / 1e5, 1.0) ** 0.5 > 1e-8
        return (state.rounds == 0) | (
            wide & state.last.is_sound & (state.rounds < 30) & (state.stiffness < 1e24)
        )

    begun = Pulled(solution._replace(near=around.start), values, 0 * values)
    first = _Tightening(
        begun, 0 * values, (3e4 if hurries else 10) * xp.ones(()), norm(ruler @ values), xp.zeros((), int)
    )
    last = while_loop(is_open, tighten, first)
    found = last.last
    # What is left is rounding, unless the restrictions contradict each other or lie out of range.
    met = (abs(found.values) <= 1e-6 * (norm(slopes, axis=1) + abs(values))).all()
    met &= abs(found.slopes @ found.values) < 1e-4 * around.unit
    value = found.solution.value - found.slopes @ found.values
    return found.solution._replace(value=choose(met, value, np.nan * value)), met & found.is_sound
