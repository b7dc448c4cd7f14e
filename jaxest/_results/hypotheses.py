"""Tests of restrictions: Wald's, and on a fit the likelihood ratio and the score."""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jaxest._arrays import Array, choose, is_traced, namespace, norm
from jaxest._inference import wald
from jaxest._inference.covariances import Meat, reference_df, trusts_the_model
from jaxest._inference.evidence import ModelEvidence
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.restricted_tests import bounds_under_null, design_effects, ratio_test, score_test
from jaxest._inference.weighting import inverse_root
from jaxest._inputs.wording import quoted
from jaxest._modelling.functions import Map
from jaxest._results.state import State
from jaxest._results.test import Test
from jaxest._solving.restrictions import Surroundings, linearised, restricted_optimum, whitening
from jaxest._solving.verdict import CONVERGED, through_chart
from jaxest._sources.optimum import Optimum
from jaxest._sources.origin import Origin

IS_ZERO = "the function is zero"
_NOTHING = "The function does not change with the free parameters here, so there is nothing to test."


def wald_test(restrictions: State, hypothesis: str = IS_ZERO) -> Test:
    linear = restrictions.linear
    outcome = wald.joint_test(linear)
    if (
        is_traced(outcome, restrictions.code)
        or restrictions.code != CONVERGED
        or not np.isnan(outcome.statistic)
    ):
        return Test(outcome, "Wald", hypothesis)
    if linear.barred.any():
        raise ValueError(
            "There is no Wald test of "
            f"{quoted(restrictions.layout.names, linear.barred)}, which depends on a "
            'parameter on a bound or at a kink. Use method="lr", or the bootstrap.'
        )
    raise ValueError(_NOTHING if outcome.df == 0 else _singular(outcome.df))


def _singular(count: int) -> str:
    return (
        f"The {count} restrictions cannot be tested together: they contradict each other, or their "
        "covariance is singular, as it is when there are no more clusters than restrictions. Test fewer at "
        "once."
    )


class Null(NamedTuple):
    """The optimum under the restrictions `fn` = 0, in the solver's coordinates."""

    fn: Map
    x: Array
    near: Array
    value: Array


@dataclasses.dataclass(frozen=True)
class Tester:
    origin: Origin
    source: Optimum
    around: Surroundings

    @classmethod
    def of(cls, origin: Origin, source: Optimum) -> "Tester":
        source.require_ratios()
        if not is_traced(source.solution) and source.at_kink.any():
            raise ValueError(
                "The fit is at a kink or an edge of the support, where likelihood-ratio and score "
                "statistics are not chi-square. Use the bootstrap."
            )
        return cls(origin, source, Surroundings.of(source.problem, source.solution))

    def null(self, fn: Map) -> Null:
        source, around = self.source, self.around
        values, slopes = linearised(source.problem, fn, around.start, around.axes)
        if not is_traced(slopes) and not (np.isfinite(values).all() and whitening(slopes)[1].any()):
            raise ValueError(
                _NOTHING if np.isfinite(values).all() else "The function is not finite at the estimate."
            )
        found, is_met = restricted_optimum(source.problem, fn, source.solution, around, source.limits)
        if not is_traced(is_met) and not is_met:
            raise ValueError(
                "No optimum was found at which the function is zero. Check that the restrictions agree "
                "with each other and with the bounds, or fit the smaller model and pass that Fit."
            )
        return Null(fn, found.x, found.near, found.value)

    def bounds(self, null: Null) -> tuple[Array, Array, Array]:
        """`bounds_under_null`. A null that makes a matrix singular pins all of it."""
        problem, parameters = self.source.problem, self.origin.inputs.parameters
        start, axes = self.around.start, self.around.axes
        slopes = linearised(problem, null.fn, null.near, axes)[1]
        pinned, held, inwards = bounds_under_null(problem, null.x, axes, slopes)
        if parameters is None or not parameters.pivots.any():
            return pinned, held, inwards
        singular = parameters.is_singular(null.x, norm(axes, axis=1))
        by_coordinate = linearised(problem, null.fn, start, np.eye(len(start)))[1]
        is_concerned = (by_coordinate * parameters.in_matrices).any()
        return pinned | (parameters.in_matrices & (is_concerned & singular.any())), held | singular, inwards

    def restricted(
        self, null: Null, at_estimate: Linearisation, method: str, hypothesis: str = IS_ZERO
    ) -> Test:
        """`at_estimate` is the restrictions' linearisation at the fit."""
        problem, axes = self.source.problem, self.around.axes
        slopes = linearised(problem, null.fn, null.near, axes)[1]
        pinned, held, inwards = self.bounds(null)
        bounds, notes = pinned.sum(), []
        if not is_traced(bounds) and bounds > 1:
            raise ValueError(
                f"The null puts {bounds} parameters on bounds, where the statistic has no standard "
                "distribution. Test one at a time, or use the parametric bootstrap: .bootstrap_test()."
            )
        if not is_traced(bounds) and bounds:
            notes.append("The null is on a bound, so the reference is an even mixture with one df fewer.")
        if method == "lr":
            return self.ratio(null.value, whitening(slopes)[1].sum(), at_estimate, bounds, hypothesis, notes)
        outcome = score_test(self._step(null, held), inwards, bounds)
        if not is_traced(outcome) and self.source.status == CONVERGED and np.isnan(outcome.statistic):
            raise ValueError(
                "There is no score test, since the information or the score's variance is singular under the "
                'null. Use method="lr", or test fewer restrictions at once.'
            )
        if not trusts_the_model(self.origin.covariance):
            notes.append("The score's variance is the fit's kind of sandwich, taken under the null.")
        elif self.source.law is None and self.origin.covariance.needs == "scale":
            notes.append(
                "It uses the observed information. With response= and support=, it uses the expected."
            )
        return Test(outcome, "Score", hypothesis, tuple(notes))

    def ratio(
        self,
        value: Array,
        count: Array,
        linear: Linearisation,
        bounds: Array,
        hypothesis: str,
        notes: list[str],
    ) -> Test:
        gain, reference = value - self.source.solution.value, (linear.df, 1.0)
        eager = not is_traced(gain, linear)
        if eager and gain < -1e-6 * self.around.unit - 1e-11 * abs(value):
            raise ValueError(
                f"The restricted model fits better, by {-gain:.3g}. Either it is not nested in this one, or "
                "this fit is only a local optimum: fit again with starts=."
            )
        if trusts_the_model(self.origin.covariance):
            scale, unevenness = self.origin.evidence().dispersion, 1.0
        else:
            if eager and linear.barred.any():
                raise ValueError(
                    "The restriction concerns a parameter with no error, so the ratio cannot be rescaled "
                    'by the sandwich. Use method="score".'
                )
            scale, unevenness = design_effects(linear)
            reference = wald.Restrictions.of(linear).reference(linear)
            if not eager or abs(scale - 1) + abs(unevenness - 1) > 1e-6:
                factor = f": the statistic is the ratio over {scale:.4g}" if eager else ""
                notes = [*notes, f"Rescaled by the sandwich (Rao-Scott){factor}."]
            if eager and unevenness > 1 + 1e-6:
                notes.append(f"For the p-value, it and its df are also divided by {unevenness:.4g}.")
        name = "Likelihood-ratio" if self.source.problem.is_likelihood else "Ratio"
        outcome = ratio_test(gain, count, scale, unevenness, reference, bounds)
        return Test(outcome, name, hypothesis, tuple(notes))

    def at_null(self, null: Null, held: Array) -> "AtNull":
        """In coordinates where the information is the identity. `held` coordinates stay on their bounds."""
        xp, axes = namespace(null.near, self.around), self.around.axes
        stuck = whitening(axes * held[:, None])[0] @ (axes * held[:, None])
        # Away from an optimum, a chart's own curvature would enter the observed information.
        flat, jacobian = through_chart(self.source.problem, null.near)
        source = self.source.uncharted
        basis, filler = jacobian @ (axes - axes @ stuck.T @ stuck), self.around.unit * stuck.T @ stuck

        gradient, observed, outer = source.curvature_at(flat, basis)
        kinds = [outer]
        if self.origin.covariance.needs != "likelihood":
            kinds = [observed, outer] if source.problem.is_likelihood else [observed]
            if source.law is not None:
                with contextlib.suppress(ValueError):  # the distribution has no expected information
                    kinds.insert(0, source.evidence_at(flat, basis, self.origin.sampling).expected)
        roots = [inverse_root(information + filler) for information in kinds]
        root = functools.reduce(lambda first, spare: choose(xp.isfinite(first).all(), first, spare), roots)
        factor = linearised(source.problem, null.fn, flat, basis @ root.T)[1]
        return AtNull(source.evidence_at(flat, basis @ root.T, self.origin.sampling), factor, root @ gradient)

    def _step(self, null: Null, held: Array) -> Linearisation:
        """How far a scoring step from the null would move the restrictions."""
        evidence, factor, gradient = self.at_null(null, held)
        sampling, covariance = self.origin.sampling, self.origin.covariance
        if trusts_the_model(covariance):
            meat = Meat(evidence.dispersion * np.eye(len(gradient)))
        else:
            meat = covariance.meat(evidence, sampling)
        step = Linearisation.regular(-factor @ gradient, factor, meat)
        return step.under(meat, reference_df(sampling, evidence))


class AtNull(NamedTuple):
    evidence: ModelEvidence
    factor: Array
    """The restrictions' derivatives."""
    gradient: Array
