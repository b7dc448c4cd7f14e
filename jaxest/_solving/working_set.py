"""The few coordinates of a wide l1 problem that may move, so that no Hessian has to cover the rest."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxest._arrays import Array, is_traced
from jaxest._solving.problem import Axes, Problem
from jaxest._solving.verdict import Solution, through_chart
from jaxest._tracing.capture import Captured

MOST_DENSE = 64
"""Up to this many coordinates all of them are in the set, as they are under a transformation."""


def pulls(problem: Problem, gradient: Array) -> Array:
    """How fast the smooth part falls as each coordinate leaves zero, in a direction that its bounds allow."""
    return np.where(problem.lower >= 0, -gradient, np.where(problem.upper <= 0, gradient, abs(gradient)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WorkingSet(Axes):
    @classmethod
    def of(cls, problem: Problem, l1: Array, x: Array, gradient: Array) -> "WorkingSet":
        """Those that are free, and the zeros that are pulled hardest. Its sizes are few, and compile once."""
        if len(x) <= MOST_DENSE or is_traced(x):
            return cls()
        is_free = (x != 0) | (l1 == 0)
        size = max(MOST_DENSE, 1 << int(1.1 * is_free.sum() + 8).bit_length())
        if size >= len(x):
            return cls()
        urgency = np.where(is_free, np.inf, pulls(problem, gradient) / np.where(is_free, 1.0, l1))
        return cls(np.sort(np.argsort(-urgency)[:size]))

    def placed(self, own: Array, others: Array) -> Array:
        """`others`, with `own` in the set's rows."""
        if self.places is None:
            return own
        if is_traced(own, others, self):
            return jnp.asarray(others).at[self.places].set(own)
        values = np.array(others)
        values[self.places] = own
        return values

    def misses(self, problem: Problem, l1: Array, gradient: Array) -> Array:
        """Whether a coordinate outside the set would leave zero."""
        if self.places is None:
            return np.False_
        return np.delete(pulls(problem, gradient) > l1 * (1 + 1e-8), self.places).any()

    def restricted(self, problem: Problem) -> Problem:
        """In the set's coordinates, with the others at zero."""
        if self.places is None:
            return problem
        chart: Any = Partial(_embedded, problem.chart, self, np.zeros(len(problem.lower)))
        return dataclasses.replace(
            problem, chart=chart, lower=self.own(problem.lower), upper=self.own(problem.upper)
        )

    def widened(self, problem: Problem, found: Solution) -> Solution:
        """From a solution of the restricted problem."""
        if self.places is None:
            return found
        size, margin = len(problem.lower), ((0, 0), (0, len(problem.lower) - len(self.places)))
        vectors = {
            name: self.placed(own := getattr(found, name), np.zeros(size, own.dtype))
            for name in ("x", "near", "at_bound", "at_kink")
        }
        root = self.placed(np.pad(found.root, margin), np.zeros((size, size)))
        jacobian = through_chart(problem, vectors["x"])[1]
        return found._replace(root=root, jacobian=jacobian, void=np.pad(found.void, margin), **vectors)


def _embedded(chart: Captured | None, working: WorkingSet, zeros: Array, own: Array) -> Array:
    x = working.placed(own, zeros)
    return x if chart is None else chart(x)
