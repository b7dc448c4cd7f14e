"""The area under the ROC curve."""

from typing import Any

import numpy as np
from scipy import optimize, stats

from jaxest._arrays import Array
from jaxest._inference.reference import critical_value
from jaxest._inputs.vectors import flags, numbers
from jaxest._results.estimate import Estimate
from jaxest._results.exact import Exact, Method, state_of
from jaxest._tracing.scope import float64
from jaxest.evaluate._questions import Questions, clustered_covariance


@float64
def auc(labels: Any, scores: Any, *, cluster: Any = None) -> Estimate:
    """The chance that a positive outscores a negative, with ties as a half, and DeLong's errors.

    `scores` may be a dict or a frame of several models' on the same rows. `.delta(lambda auc: auc["a"] -
    auc["b"])` is then DeLong's paired test. With `cluster`, as for `mean`, each row's influence is summed
    within its cluster, and the errors are CR1.

    >>> import jaxest as jx
    >>> found = jx.evaluate.auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    >>> print(f"{found.params:.2f} {found.se:.3f}")
    0.75 0.354
    """
    questions = Questions.of("scores", scores, numbers, labels=labels, cluster=cluster)
    is_positive, values = flags(questions.beside["labels"]) == 1, questions.matrix
    m, n = int(is_positive.sum()), int((~is_positive).sum())
    if min(m, n) < 2:
        raise ValueError(
            f"The error of an AUC needs two positives and two negatives, but the labels have {m:,} and {n:,}."
        )
    positives, negatives = (
        np.column_stack([_placements(own[rows], own[~rows]) for own in values.T])
        for rows in (is_positive, ~is_positive)
    )
    areas, cov = positives.mean(0), np.atleast_2d(np.cov(positives.T) / m + np.cov(negatives.T) / n)
    df, method = np.inf, "by DeLong's method"
    if (clusters := questions.clusters) is not None:
        influence = np.empty(values.shape)
        influence[is_positive], influence[~is_positive] = (positives - areas) / m, (1 - negatives - areas) / n
        cov, df, method = clustered_covariance(influence, clusters)
        # Where the classes are apart, the rows of a cluster may be as one.
        m, n = (len(np.unique(clusters[rows])) for rows in (is_positive, ~is_positive))
    errors, is_perfect = np.sqrt(cov.diagonal()), np.isin(areas, [0, 1])

    def limits(level: float) -> tuple[Array, Array]:
        z = critical_value(level, df)
        reach = optimize.brentq(lambda gap: gap - z * _model_error(1 - gap, m, n), 1e-15, 1)
        margins = np.where(is_perfect, reach, z * errors)
        return (areas - margins).clip(0, 1), (areas + margins).clip(0, 1)

    def test(null: Array) -> tuple[Array, Array]:
        statistic = (areas - null) / np.where(is_perfect, _model_error(null, m, n), errors)
        return statistic, 2 * stats.t.sf(abs(statistic), df)

    reference = "normal" if clusters is None else f"t with {df:,} degrees of freedom"
    intervals = reference + "; where the classes are apart, by Hanley and McNeil's variance" * bool(
        is_perfect.any()
    )
    state = state_of(questions.shaped(areas), cov, "Area under the ROC curve", method, 0.5, df, "auc")
    return Exact(state, Method(intervals, limits, f"against the {reference}", test))


def _placements(scores: Array, others: Array) -> Array:
    """The share of the others that each score beats, with a tie as a half."""
    order, others, places = np.argsort(scores), np.sort(others), np.empty(len(scores))
    places[order] = others.searchsorted(scores[order], "left") + others.searchsorted(scores[order], "right")
    return places / (2 * len(others))


def _model_error(area: Array, m: int, n: int) -> Array:
    """Hanley and McNeil's, made symmetric in the classes. It needs no overlap between them."""
    shape = (1 - area) / (2 - area) + area / (1 + area)
    return np.sqrt(area * (1 - area) * (1 + ((m + n) / 2 - 1) * shape) / (m * n))
