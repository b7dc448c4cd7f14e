"""White's test of a fit's model, by whichever of its two forms the fit allows."""

from jaxest._inference.covariances import ClusterSandwich, Sandwich, reference_df
from jaxest._inference.hac import HAC
from jaxest._inference.information_test import MOST_PARAMETERS, entry_test, trace_test
from jaxest._inference.laws import Density
from jaxest._results.test import Test
from jaxest._solving.verdict import CONVERGED
from jaxest._sources.optimum import Optimum
from jaxest._sources.origin import Origin


def information_test(origin: Origin, source: Optimum) -> Test:
    origin.sampling.require_units("The information-matrix test")
    if "likelihood" not in source.offers or source.status != CONVERGED or source.at_kink.any():
        raise ValueError("The information-matrix test needs a regular fit from jx.mle, with no extra term.")
    evidence, sampling, covariance = source.evidence(origin.sampling), origin.sampling, origin.covariance
    is_dependent = bool(sampling.clusters) or isinstance(covariance, HAC)
    if (
        isinstance(source.law, Density)
        and evidence.size <= MOST_PARAMETERS
        and not is_dependent
        and sampling.weighting != "prob"
    ):
        outcome, note = entry_test(evidence), "Of every entry, with their covariance under the fitted model."
    else:
        kind = (
            ClusterSandwich("CR1") if sampling.clusters else covariance if is_dependent else Sandwich("HC0")
        )
        outcome = trace_test(evidence, kind, reference_df(sampling, evidence))
        note = "Of the trace of the outer product times the inverse information, on the log scale."
    if outcome.df == 0:
        raise ValueError(
            "The two matrices are equal whatever the data, as in a saturated model: there is nothing to test."
        )
    return Test(outcome, "Information-matrix", "the model is correctly specified", (note,))
