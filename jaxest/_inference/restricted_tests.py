"""Likelihood-ratio and score tests, which compare a fit with its optimum under restrictions."""

import numpy as np

from jaxest._arrays import Array, namespace, norm
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.reference import wald_tail
from jaxest._inference.wald import Outcome, Restrictions, joint_test
from jaxest._solving.problem import Problem
from jaxest._solving.restrictions import whitening


def design_effects(linear: Linearisation) -> tuple[Array, Array]:
    """The mean eigenvalue of the restrictions' covariance over the objective's, and 1 + their CV^2."""
    restrictions = Restrictions.of(linear)
    spread, q = restrictions.spread(linear), restrictions.independent.sum()
    return spread.trace() / q, q * (spread**2).sum() / spread.trace() ** 2


def ratio_test(
    gain: Array, q: Array, scale: Array, unevenness: Array, reference: tuple, bounds: Array
) -> Outcome:
    """Twice the gain over the scale, with Rao and Scott's (1981, 1984) second-order degrees of freedom."""
    denominator_df, shrinkage = reference
    statistic = 2 * namespace(gain).maximum(gain, 0) / scale
    p_value = _tail(statistic * shrinkage / unevenness, q / unevenness, denominator_df, bounds)
    return Outcome(statistic, q, p_value, denominator_df)


def score_test(linear: Linearisation, inwards: Array, bounds: Array) -> Outcome:
    """The Wald test of the step that the score proposes (Boos, 1992).

    `inwards` is the combination of the restrictions that leads off the bound that the null lies on, if it
    does. A step out of the range does not count (Silvapulle and Silvapulle, 1995).
    """
    xp, outcome, direction = namespace(linear), joint_test(linear), inwards @ linear.factor
    outwards = xp.minimum(inwards @ linear.flat, 0) ** 2 / (direction @ linear.meat.matrix @ direction)
    statistic = xp.maximum(outcome.statistic - xp.where(bounds > 0, outwards, 0.0), 0.0)
    statistic = xp.where(statistic < 1e-12 * outcome.statistic, 0.0, statistic)[()]
    p_value = xp.where(
        bounds > 0, _tail(statistic, outcome.df, outcome.denominator_df, bounds), outcome.p_value
    )
    return outcome._replace(statistic=statistic, p_value=p_value[()])


def _tail(statistic: Array, q: Array, denominator_df: Array, bounds: Array) -> Array:
    """With the null on one bound, an even mixture of q and q - 1 df (Self and Liang, 1987)."""
    xp, whole = namespace(statistic, q, bounds), wald_tail(statistic, 1.0 * q, denominator_df)
    fewer = xp.where(
        q > 1, wald_tail(statistic, xp.maximum(q - 1.0, 1e-9), denominator_df), statistic < 1e-10
    )
    mixed = xp.where(statistic < 1e-10, 1.0, (whole + fewer) / 2)
    return xp.where(bounds == 0, whole, xp.where(bounds == 1, mixed, np.nan))[()]


def bounds_under_null(problem: Problem, x: Array, axes: Array, slopes: Array) -> tuple[Array, Array, Array]:
    """Which coordinates the null puts on a bound, and which others are on one.

    Also gives the combination of the restrictions that leads inwards from the first kind.
    """
    xp, reach = namespace(x, axes, slopes), norm(axes, axis=1)
    above, below = x - problem.lower, problem.upper - x
    on_bound = xp.minimum(above, below) < 1e-6 * reach
    ruler = whitening(slopes)[0]
    loadings = (axes / reach[:, None]) @ (ruler @ slopes).T
    pinned = on_bound & (norm(loadings, axis=1) > 1 - 1e-9)
    return pinned, on_bound & ~pinned, (xp.where(above < below, 1.0, -1.0) * pinned) @ loadings @ ruler
