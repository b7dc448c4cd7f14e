"""An eager fit from the user's start: the cheap searches first, and the full solver if they are in doubt."""

from jaxest._arrays import Array
from jaxest._solving.gauss_newton import approach
from jaxest._solving.hurried import solve_hurried
from jaxest._solving.newton import Limits
from jaxest._solving.problem import Problem
from jaxest._solving.solve import solve_with_retries
from jaxest._solving.verdict import CONVERGED, Solution


def solve_from_afar(problem: Problem, start: Array, limits: Limits, closer: Array | None = None) -> Solution:
    if closer is None:
        closer = approach(problem, start)
    if problem.is_plain and (found := solve_hurried(problem, closer, limits)).status == CONVERGED:
        return found
    return solve_with_retries(problem, start, closer, limits)
