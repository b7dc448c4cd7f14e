"""The optima of a penalised problem as the penalty weakens, each from the one before."""

import dataclasses
from typing import NamedTuple, cast

import jax
import numpy as np

from jaxest._arrays import Array, choose, cond, is_traced, namespace, to_host
from jaxest._solving.lasso import Local, Penalty, descend
from jaxest._solving.problem import Problem, along
from jaxest._solving.working_set import MOST_DENSE, WorkingSet
from jaxest._tracing.blocks import WIDE_VECTORS


class Points(NamedTuple):
    """One for each strength, with NaN where there is no optimum."""

    x: Array
    flat: Array
    loglik: Array
    edf: Array


def follow(problem: Problem, start: Array, strengths: Array) -> Points:
    """The optimum at each multiple of the problem's penalty."""
    # With many parameters, NumPy's solves over the few free ones beat JAX's over all.
    is_small = len(start) <= MOST_DENSE and problem.stream is None
    return to_host((_follow_compiled if is_small else _follow)(problem, start, strengths))


def _follow(problem: Problem, start: Array, strengths: Array) -> Points:
    penalty, xp = cast(Penalty, problem.extra), namespace(start)
    unpenalized = dataclasses.replace(problem, extra=None)
    l1 = (0 * start if penalty.l1 is None else penalty.l1) * problem.total_weight

    def advance(last: Local, strength: Array) -> tuple[Local, Points]:
        own = dataclasses.replace(problem, extra=penalty.times(strength))
        here, settled = descend(own, strength * l1, _with_ridge(own, last))
        room = here.working.own(xp.minimum(here.x - problem.lower, problem.upper - here.x))
        free = here.working.own((here.x != 0) | (l1 == 0)) & ~(room**2 * abs(here.hessian.diagonal()) < 1e-7)

        def shrunk() -> tuple[Local, Array]:
            fresh = Local.at(unpenalized, here.x, here.working)
            stiff = _with_ridge(own, fresh).hessian
            inverse = xp.linalg.inv(xp.where(free & free[:, None], stiff, np.eye(len(free))))
            return fresh, (inverse * fresh.hessian).sum(1) @ free

        bare, edf = cond(penalty.l2.any(), shrunk, lambda: (here, 1.0 * free.sum()))
        found = Points(here.x, to_host(problem.flat(here.x)), -bare.value, edf)
        return choose(settled, bare, last), Points(*(xp.where(settled, part, np.nan) for part in found))

    here, points = Local.first(unpenalized, l1, start), []
    if is_traced(start):
        return jax.lax.scan(advance, here, strengths)[1]
    for strength in strengths:
        here, found = advance(here, strength)
        points.append(found)
    return Points(*map(np.stack, zip(*points)))


_follow_compiled = jax.jit(_follow, compiler_options=WIDE_VECTORS)


def _with_ridge(problem: Problem, here: Local) -> Local:
    if not is_traced(here) and not cast(Penalty, problem.extra).l2.any():
        return here
    value, gradient, hessian = to_host(_added(problem, here.x, here.working))
    return here._replace(
        value=here.value + value, gradient=here.gradient + gradient, hessian=here.hessian + hessian
    )


@jax.jit
def _added(problem: Problem, x: Array, working: WorkingSet) -> tuple[Array, Array, Array]:
    (value, gradient), (_, bends) = along(jax.value_and_grad(problem.added), x, working.basis(len(x)))
    return value, gradient, working.own(bends)
