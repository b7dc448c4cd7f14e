"""Tests of a fit against a smaller one, from which the restrictions have to be worked out."""

import dataclasses

import jax
import numpy as np

from jaxest._arrays import Array, is_traced, namespace, norm, to_host
from jaxest._inference.covariances import trusts_the_model
from jaxest._inference.linearisation import Linearisation
from jaxest._inputs.layout import Layout, Leaf
from jaxest._inputs.trees import Structure, flatten
from jaxest._results.hypotheses import Null, Tester, wald_test
from jaxest._results.state import State
from jaxest._results.test import Test
from jaxest._solving.passes import evaluate
from jaxest._solving.steps import generic_vector
from jaxest._solving.verdict import CONVERGED
from jaxest._sources.optimum import Optimum
from jaxest._sources.origin import Origin

SMALLER_HOLDS = "the smaller model holds"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Pinned:
    entries: Array
    values: Array

    def __call__(self, flat: Array) -> Array:
        return flat[self.entries] - self.values


def nested_null(tester: Tester, larger: State, smaller: State) -> tuple[Null | None, int, Array]:
    """The restrictions if the labels show them, how many they are, and the smaller fit's objective."""
    assert smaller.origin is not None and isinstance(smaller.origin.source, Optimum)
    own, other = tester.source, smaller.origin.source
    count = len(own.solution.x) - len(other.solution.x)
    _check_comparable(tester.origin, smaller.origin, count)
    check_same_data(tester.origin, smaller.origin)
    value = namespace(other.solution).where(other.status == CONVERGED, other.solution.value, np.nan)
    null = _null_by_label(tester, larger, smaller, value)
    if null is None and own.added_term:
        raise ValueError(
            "The fits have different priors or penalties, so their objectives cannot be compared. Pass the "
            "restrictions as a function, or use jx.compare."
        )
    return null, count, value


def nested_test(tester: Tester, larger: State, smaller: State, method: str) -> Test:
    assert smaller.origin is not None and isinstance(smaller.origin.source, Optimum)
    null, count, value = nested_null(tester, larger, smaller)
    if tester.source.states != smaller.origin.source.states:
        raise ValueError(
            "The fits differ in their number of states, so their ratio is not chi-square. Use "
            ".bootstrap_test(), or compare their BIC."
        )
    if null is not None:
        entries = tuple(larger.layout.names[i] for i in null.fn.entries)  # type: ignore[attr-defined]
        state = larger.mapped(
            null.fn, Layout(Structure(), (Leaf("value", (len(entries),), (entries,)),)), None, ""
        )
        return (
            wald_test(state, SMALLER_HOLDS)
            if method == "wald"
            else tester.restricted(null, state.linear, method, SMALLER_HOLDS)
        )
    if method != "lr":
        raise ValueError(
            f"method={method!r} needs the restrictions, but the smaller fit is not this one with some labels "
            'fixed, or left out for 0. Pass them as a function, or use method="lr".'
        )
    linear = (
        larger.linear
        if trusts_the_model(tester.origin.covariance)
        else _lost_directions(tester.origin, smaller.origin, larger.linear)
    )
    note = "The fits are taken to be nested, with the null on no bound. On one, the p-value is too large."
    return tester.ratio(value, np.int64(count), linear, np.int64(0), SMALLER_HOLDS, [note])


def _check_comparable(larger: Origin, smaller: Origin, count: int) -> None:
    own, other = larger.source, smaller.source
    assert isinstance(own, Optimum) and isinstance(other, Optimum)
    own.require_comparable(other)
    if count < 1:
        raise ValueError(
            f"The other fit has {len(other.solution.x)} free parameters and this one {len(own.solution.x)}. "
            "Call .test() on the larger fit, and pass the smaller."
        )
    if not is_traced(other.status) and other.status != CONVERGED:
        raise ValueError("The smaller fit failed, so it has no optimum to compare with. Mend it first.")


def check_same_data(larger: Origin, smaller: Origin) -> None:
    """As far as the two fits read the same columns."""
    samplings = [origin.sampling for origin in (larger, smaller)]
    if all(sampling.weighting != "prob" for sampling in samplings):
        samplings = [sampling.rowwise for sampling in samplings]
    if not samplings[0].has_units_of(samplings[1]):
        sizes = [len(sampling.weights) for sampling in samplings]
        raise ValueError(
            f"The fits use different rows or weights ({sizes[0]:,} and {sizes[1]:,} rows), as happens "
            "when missing values are dropped. Fit the smaller model with .refit(fix=...), or on the same "
            "rows."
        )
    own, other = larger.source, smaller.source
    assert isinstance(own, Optimum) and isinstance(other, Optimum)
    if is_traced(own.problem, other.problem):
        return
    first, second = (
        dict(zip(o.inputs.read, to_host(s.rowwise[0].columns))) for o, s in ((larger, own), (smaller, other))
    )
    groups = [origin.sampling.rowwise.groups for origin in (larger, smaller)]
    coded = larger.inputs.coding.levels.keys() | smaller.inputs.coding.levels.keys()
    pairs = {
        f"column {name!r}": (first[name], second[name])
        for name in first
        if name in second.keys() - coded and first[name].ndim == second[name].ndim == 1 + bool(groups[0])
    }
    if groups[0] is not None and groups[1] is not None:
        pairs = {"their groups' rows": (groups[0].sizes, groups[1].sizes)} | pairs
    if larger.inputs.response is not None and smaller.inputs.response is not None:
        pairs["the response"] = first[larger.inputs.response], second[smaller.inputs.response]
    pairs |= {
        title: (a, other.settings[title]) for title, a in own.settings.items() if title in other.settings
    }
    for title, (a, b) in pairs.items():
        if not np.array_equal(np.asarray(a, float), np.asarray(b, float), equal_nan=True):
            raise ValueError(
                f"The two fits differ in {title}, so they cannot be compared. Fit both to the same data."
            )


def _null_by_label(tester: Tester, larger: State, smaller: State, value: Array) -> Null | None:
    """If the smaller model is the larger, with the labels that it lacks at 0 or at their fixed values."""
    names, parameters, problem = larger.layout.names, tester.origin.inputs.parameters, tester.source.problem
    leaves = [dataclasses.replace(leaf, fixed=None) for leaf in smaller.layout.leaves]
    arrays = [array for _, array in flatten(to_host(smaller.layout).tree(smaller.linear.flat))[1]]
    known = {
        label: v for leaf, a in zip(leaves, arrays) for label, v in zip(leaf.labels(), leaf.listed_entries(a))
    }
    free = set(smaller.layout.names)
    if parameters is None or not free <= set(names) or (is_traced(value) and not known.keys() >= set(names)):
        return None
    xp = namespace(value, known)
    flat, entries = (
        xp.stack([known.get(name, 0.0) for name in names]),
        np.flatnonzero([n not in free for n in names]),
    )
    x, reach = parameters.coordinates(flat), norm(tester.around.axes, axis=1)
    near = xp.clip(
        x + 1e-10 * reach * generic_vector(len(x)), problem.lower + 1e-9 * reach, problem.upper - 1e-9 * reach
    )
    if not is_traced(value, near):
        found = evaluate(problem, near, tester.around.axes).value
        if not abs(found - value) < 1e-4 * tester.around.unit + 1e-11 * abs(value):
            return None
    return Null(_Pinned(entries, flat[entries]), x, near, value)


def _lost_directions(larger: Origin, smaller: Origin, linear: Linearisation) -> Linearisation:
    """Under the null the smaller model's scores are combinations of the larger's. These are the others."""
    if not larger.sampling.has_units_of(smaller.sampling):
        raise ValueError(
            "The fits' units differ, so no sandwich serves both. Pass the restrictions as a function."
        )
    own, other, root = (
        larger.evidence().scores,
        smaller.evidence().scores,
        larger.sampling.weights[:, None] ** 0.5,
    )
    xp = namespace(own, other)
    lost = xp.linalg.svd(xp.linalg.lstsq(own * root, other * root)[0])[0][:, other.shape[1] :].T
    barred = xp.broadcast_to(linear.barred.any(), len(lost))
    return dataclasses.replace(linear, flat=0 * lost[:, 0], factor=lost, barred=barred).under(
        linear.meat, linear.df
    )
