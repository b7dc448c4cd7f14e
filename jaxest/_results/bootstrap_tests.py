"""Tests whose reference distribution comes from replicates that are drawn under the null."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jaxest._arrays import Array, is_traced, namespace, to_host
from jaxest._inference.covariances import trusts_the_model
from jaxest._inference.evidence import Evidence
from jaxest._inference.hac import HAC
from jaxest._inference.wald import Outcome
from jaxest._inputs.limits import check_room
from jaxest._inputs.wording import check_choice, check_count, counted
from jaxest._modelling.functions import Map
from jaxest._resampling import simulations
from jaxest._resampling.refits import by_token, failures
from jaxest._resampling.runs import run_or_part
from jaxest._resampling.schemes import Wild
from jaxest._resampling.seeds import key_of
from jaxest._resampling.wild_test import WildStatistic
from jaxest._results.hypotheses import IS_ZERO, Null, Tester
from jaxest._results.nesting import SMALLER_HOLDS, nested_null
from jaxest._results.plans import scheme_words
from jaxest._results.resample import draws_data, read_units
from jaxest._results.simulation import TRUSTS_THE_MODEL, responses, with_responses
from jaxest._results.state import State
from jaxest._results.test import Test
from jaxest._solving.restrictions import Surroundings, linearised, restricted_optimum, whitening
from jaxest._solving.verdict import CONVERGED, NONFINITE, STALLED, Solution, through_chart
from jaxest._sources.optimum import Optimum
from jaxest._sources.origin import Origin
from jaxest._sources.posterior import Posterior


class _Drawn(NamedTuple):
    name: str
    statistic: Array
    replicates: Array
    sentence: str
    notes: list[str]


def bootstrap_test(
    tester: Tester,
    state: State,
    null: State | Map,
    count: int,
    scheme: str | None,
    cluster: Any,
    key: Array,
    progress: bool,
) -> Test:
    """`null` is a smaller fit's state, or the restrictions."""
    check_count("replicates", count, least=2)
    check_room(4 * count, f"{count:,} replicates", "Ask for fewer.")
    if scheme is None:
        scheme = "parametric" if cluster is None and _can_be_trusted_to_draw(tester) else "wild"
    check_choice("scheme", scheme, ["wild", "parametric"])
    if isinstance(null, State):
        (found, df, _), hypothesis = nested_null(tester, state, null), SMALLER_HOLDS
    else:
        found, hypothesis = tester.null(null), IS_ZERO
        df = whitening(linearised(tester.source.problem, null, found.near, tester.around.axes)[1])[1].sum()

    def run(replicator: Any) -> Any:
        shared = () if is_traced(key, state.linear.flat) else [*key, *state.linear.flat[:32]]
        return run_or_part(replicator, range(count), "Bootstrap test" * progress, shared)

    if draws_data(scheme, cluster, None):
        drawn = _parametric(tester, null if isinstance(null, State) else found, key, count, run)  # type: ignore[arg-type]
    elif found is None:
        raise ValueError(
            'scheme="wild" needs the restrictions, but the smaller fit is not this one with some labels '
            "fixed, or left out for 0. Pass them as a function."
        )
    else:
        drawn = _wild(tester, found, df, cluster, key, run)

    # A failed replicate counts against rejection, as does a tie.
    statistic, total = drawn.statistic, len(drawn.replicates)
    xp = namespace(statistic, drawn.replicates)
    p_value = (1 + (~(drawn.replicates < statistic - 1e-6 * (1 + statistic))).sum()) / (1 + total)
    outcome = Outcome(statistic, df, xp.where(xp.isnan(statistic), np.nan, p_value)[()], np.float64(np.inf))
    reference = f"{total:,} replicates under the null, {drawn.sentence}"
    return Test(outcome, drawn.name, hypothesis, tuple(drawn.notes), reference, drawn.replicates)


def _can_be_trusted_to_draw(tester: Tester) -> bool:
    origin = tester.origin
    return (
        tester.source.rowwise[1] is not None
        and trusts_the_model(origin.covariance)
        and not origin.sampling.rowwise.repeats_rows
    )


def _wild(tester: Tester, null: Null, df: Array, cluster: Any, key: Array, run: Callable) -> _Drawn:
    origin, source = tester.origin, tester.source
    units = read_units(origin.sampling, origin.inputs.table, cluster)
    units.require_single("The wild test")
    if units.groups is None and (units.strata is not None or isinstance(origin.covariance, HAC)):
        raise ValueError(
            "The wild test needs independent units from one population. Pass cluster=, such as long "
            "periods of a series."
        )
    if source.problem.extra is not None or isinstance(source, Posterior):
        raise ValueError(
            "The wild test perturbs the units' scores, so it cannot allow for a prior, a penalty or extra=. "
            "Use .test()."
        )
    pinned, held, _ = tester.bounds(null)
    if not is_traced(pinned) and pinned.any():
        raise ValueError('The null is on a bound, which the wild bootstrap ignores. Use scheme="parametric".')
    if not is_traced(df) and df >= units.count:
        raise ValueError(
            f"{df} restrictions cannot be tested on {units.count} {units.noun}. Test fewer at once."
        )
    scores, evidence, factor = _linearised_at(tester, null, held)
    statistic = WildStatistic.of(scores, evidence if "leverage" in source.offers else None, factor, units)
    observed, scheme = to_host(_at_multipliers(statistic, np.ones(units.count))), Wild(units, key)
    observed = namespace(pinned, observed).where(pinned.any(), np.nan, observed)[()]
    if not is_traced(observed) and not np.isfinite(observed):
        raise ValueError(
            "There is no wild test, since the information or the scores' variance is singular under the "
            "null. Test fewer at once."
        )
    replicates = run(by_token(Partial(WildStatistic.__call__, statistic), scheme))
    return _Drawn("Wild bootstrap", observed, replicates, *scheme_words(scheme)[1:])


_at_multipliers = jax.jit(WildStatistic.at)


def _linearised_at(tester: Tester, null: Null, held: Array) -> tuple[Array, Evidence, Array]:
    """The scores under the null, evidence of the units' information, and the restrictions' derivatives."""
    origin, source = tester.origin, tester.source
    if source.law is not None:
        evidence, factor, _ = tester.at_null(null, held)
        return evidence.scores, evidence, factor
    # The observed information can be singular at a distant null, so it is the estimate's.
    flat, basis = through_chart(source.problem, null.near)[0], source.solution.jacobian @ source.root
    scores = source.uncharted.evidence_at(flat, basis, origin.sampling).scores
    return scores, origin.evidence(), linearised(source.uncharted.problem, null.fn, flat, basis)[1]


def _parametric(tester: Tester, null: State | Null, key: Array, count: int, run: Callable) -> _Drawn:
    """Of the likelihood ratio."""
    origin, source = tester.origin, tester.source
    if isinstance(null, State):
        assert null.origin is not None
        model, truth = null.origin, null.origin.source
    else:
        at_null = source.solution._replace(x=null.x, near=null.near, value=null.value)
        model, truth = origin, dataclasses.replace(source, solution=at_null)
    draw = responses(model, truth, 'scheme="parametric"')
    if source.rowwise[1] is None:
        origin = dataclasses.replace(
            origin, inputs=dataclasses.replace(origin.inputs, response=model.inputs.response)
        )

    def remade(origin: Origin, drawn: Array) -> Any:
        return origin.recipe(".bootstrap_test()").remake(origin, with_responses(origin, drawn)).origin

    def analyse(drawn: Array) -> simulations.Outcome:
        larger = remade(origin, drawn)
        smaller = (
            remade(model, drawn).source.solution
            if isinstance(null, State)
            else _restricted(larger.source, null.fn)
        )
        ratio = _ratio(larger, smaller)
        status = namespace(ratio).where(ratio < np.inf, CONVERGED, STALLED)
        return simulations.Outcome(ratio[None], status, ())

    simulation = simulations.Simulation(
        lambda i: draw(jax.random.key_data(key_of(key, i))), analyse, key, hurry=False
    )
    found = run(simulation.replicator(count))
    simulation.explain_total_failure(found)
    notes = simulation.notes()
    if not is_traced(found) and (failed := failures(found.status)):
        notes.append(f"Replicates that failed count against rejection: {counted(failed)}.")
    if not trusts_the_model(origin.covariance):
        notes.append(TRUSTS_THE_MODEL)
    assert isinstance(truth, Optimum)
    sentence = "each on responses drawn from the restricted fit"
    observed = _ratio(origin, truth.solution)
    return _Drawn("Bootstrap likelihood-ratio", observed, found.flat[:, 0], sentence, notes)


def _restricted(source: Optimum, fn: Map) -> Solution:
    around = Surroundings.of(source.problem, source.solution)
    return restricted_optimum(source.problem, fn, source.solution, around, source.limits)[0]


def _ratio(larger: Origin, smaller: Solution) -> Array:
    """A fit that diverges, or is not identified, still has the best value of its objective."""
    assert isinstance(larger.source, Optimum)
    own, xp = larger.source.solution, namespace(larger.source.solution, smaller)
    failed = sum((found.status == NONFINITE) | (found.status == STALLED) for found in (own, smaller)) > 0
    ratio = 2 * xp.maximum(smaller.value - own.value, 0) / larger.evidence().dispersion
    return xp.where(failed, np.nan, ratio)[()]
