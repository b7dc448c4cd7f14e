"""How good a classifier's probabilities are."""

from typing import Any

import jax
import numpy as np
from scipy import special

from jaxest._arrays import Array
from jaxest._estimators.mle import mle
from jaxest._inference.covariances import Cluster
from jaxest._inference.proportions import wilson
from jaxest._inference.reference import critical_value
from jaxest._inputs.declarations import positive
from jaxest._inputs.limits import check_room
from jaxest._inputs.vectors import numbers, require_rows
from jaxest._inputs.wording import check_count, check_level, rows_phrase
from jaxest._report import plots
from jaxest._results.estimate import Estimate
from jaxest._results.exact import Exact, Method, state_of
from jaxest._results.fit import Fit
from jaxest._tracing.scope import float64
from jaxest.evaluate._questions import Questions, clustered_covariance
from jaxest.evaluate._scores import means

_DRAWS = 20_000


def _read(
    labels: Any, probabilities: Any, logits: Any, cluster: Any = None
) -> tuple[Array, Array, Questions]:
    """The labels, and the log probabilities with a column for each class."""
    if (probabilities is None) == (logits is None):
        raise TypeError("Give either probabilities or logits=.")
    name, given = ("probabilities", probabilities) if logits is None else ("logits", logits)
    rows = Questions.of("labels", labels, lambda column: column, cluster=cluster, **{name: given})
    column, truth = rows.beside[name], *rows.values.values()
    values, codes = numbers(column, is_vector=False), numbers(truth)
    if values.ndim > 2:
        raise ValueError(f"The {name} have shape {values.shape}. Reshape them to one row for each label.")
    if values.size == len(values):
        values = np.column_stack([1 - values if logits is None else np.zeros(len(values)), values])
    if logits is None:
        is_valid = (values >= 0).all(1) & (abs(values.sum(1) - 1) < 0.01)
        require_rows(
            column,
            is_valid,
            "values that are negative or do not sum to 1",
            "If they are logits, pass them as logits=.",
        )
    else:
        require_rows(column, np.isfinite(values.max(1)), "no finite largest logit", "Drop those rows.")
    count = values.shape[1]
    require_rows(
        truth,
        np.isin(codes, range(count)),
        f"a label that is not one of 0 to {count - 1}",
        "Number the classes as the columns are.",
    )
    return codes.astype(int), special.log_softmax(np.log(values) if logits is None else values, 1), rows


@float64
def cross_entropy(
    labels: Any, probabilities: Any = None, *, logits: Any = None, smoothing: float = 0.0, cluster: Any = None
) -> Estimate:
    """The mean of -log p(label), in nats. `smoothing` spreads that share of each label over all classes.

    Labels count from 0. Probabilities or logits have a column for each class, or are a vector for class 1 of
    two.

    >>> import jaxest as jx
    >>> print(f"{jx.evaluate.cross_entropy([1, 0], [0.5, 0.75]).params:.4f}")
    1.0397
    """
    if not 0 <= smoothing <= 1:
        raise ValueError(f"smoothing= is between 0 and 1, such as 0.1, not {smoothing!r}.")
    codes, log_p, rows = _read(labels, probabilities, logits, cluster)
    targets = (1 - smoothing) * (codes[:, None] == np.arange(log_p.shape[1])) + smoothing / log_p.shape[1]
    losses = -np.where(targets > 0, targets * log_p, 0).sum(1)
    if (lost := np.flatnonzero(np.isinf(losses))).size:
        raise ValueError(
            f"The loss is infinite in {rows_phrase(lost)}, where a target has probability 0. "
            "Pass logits=, which do not round to it."
        )
    return Estimate._of(
        means(rows._replace(values={"The loss": losses}), "Cross-entropy, in nats", "cross-entropy")
    )


@jax.tree_util.register_pytree_node_class
class Calibration(Exact):
    """The expected calibration error. Its plot is the reliability diagram."""

    _bins: tuple[Array, Array, Array]

    def plot(self, level: float = 0.95, *, ax: Any = None) -> Any:
        """Each bin's accuracy against its mean confidence, with Wilson's interval."""
        check_level(level)
        confidence, share, count = self._bins
        return plots.reliability(
            ax,
            confidence,
            share,
            np.column_stack(wilson(share, count, level)),
            f"accuracy and {100 * level:g}% interval",
        )


@float64
def calibration(
    labels: Any, probabilities: Any = None, *, logits: Any = None, bins: int = 15, cluster: Any = None
) -> Calibration:
    """The mean gap between confidence and accuracy, over equal bins of the top class's probability.

    Chance alone makes that gap positive. So the lower limit takes off as much as chance could add, and the
    test is of perfect calibration. The arguments are as for `cross_entropy`. With `cluster`, the bins' gaps
    have their CR1 covariance, with no less variance than independent, calibrated questions would give.

    >>> import jaxest as jx
    >>> print(f"{jx.evaluate.calibration([1, 0, 1, 0], [0.9, 0.9, 0.9, 0.9]).params:.2f}")
    0.40
    """
    check_count("bins", bins)
    codes, log_p, rows = _read(labels, probabilities, logits, cluster)
    confidence, is_right, n = np.exp(log_p.max(1)), log_p.argmax(1) == codes, len(codes)
    # A confidence on an edge, such as 0.8, must not move with the rounding of its logarithm.
    place = np.unique(np.ceil(confidence * bins - 1e-9), return_inverse=True)[1]
    count, misses = np.bincount(place), is_right - confidence
    gaps, ideal = np.bincount(place, misses), np.bincount(place, confidence * (1 - confidence))
    error, signs, errors = abs(gaps).sum() / n, np.where(gaps < 0, -1, 1), "with each bin's sign held"
    if (clusters := rows.clusters) is None:
        variance, df, sizes = np.var(signs[place] * misses) / n, np.inf, count
        cov = np.diag(np.maximum(np.bincount(place, misses**2) - gaps**2 / count, ideal))
        null_cov = np.diag(ideal)
    else:
        check_room(n * len(count), f"The influences on {len(count):,} bins", "Use fewer bins=.")
        influence = np.where(place[:, None] == np.arange(len(count)), misses[:, None], 0) - gaps / n
        cov, df, method = clustered_covariance(influence, clusters)
        variance, errors = signs @ cov @ signs / n**2, f"{method}, {errors}"
        cov = null_cov = cov + np.diag((ideal - cov.diagonal()).clip(0))
        # For the diagram: the independent questions that would give each bin's variance, or one a cluster.
        least = np.bincount(np.unique(clusters * len(count) + place) % len(count))
        sizes = np.maximum(count * ideal / cov.diagonal().clip(1e-300), least)

    def limits(level: float) -> tuple[Array, Array]:
        chance = np.quantile(_chance_gaps(cov, df), (1 + level) / 2) / n
        reach = critical_value(level, df) * abs(cov).sum() ** 0.5 / n  # whatever the gaps' true signs
        unseen = wilson(0.0, n if clusters is None else df + 1, level)[1] if not cov.any() else 0.0
        return max(error - chance, 0), min(error + max(reach, unseen), 1)

    def test(null: Array) -> tuple[Array, Array]:
        if null.any():
            raise ValueError("Only an error of 0 is tested. See whether .conf_int() holds any other.")
        return np.nan, (1 + (_chance_gaps(null_cov, df) / n >= error).sum()) / (1 + _DRAWS)

    state = state_of(error, variance, f"Expected calibration error, in {bins} bins", errors, 0.0, df, "error")
    found = Calibration(
        state,
        Method(
            "conservative, allowing for the estimate's upward bias",
            limits,
            "against the gaps that chance gives",
            test,
        ),
    )
    found._bins = np.bincount(place, confidence) / count, np.bincount(place, is_right) / count, sizes
    return found


def _chance_gaps(cov: Array, df: float) -> Array:
    """Draws of the summed sizes of gaps that have mean 0, and are normal or t."""
    rng, (values, vectors) = np.random.default_rng(0), np.linalg.eigh(cov)
    # With the symmetric root, the draws do not jump with the eigenvectors' signs or order.
    gaps = rng.standard_normal((_DRAWS, len(cov))) @ ((vectors * values.clip(0) ** 0.5) @ vectors.T)
    return abs(gaps).sum(1) / (1 if df == np.inf else np.sqrt(rng.chisquare(df, _DRAWS) / df))


@float64
def temperature(labels: Any, probabilities: Any = None, *, logits: Any = None, cluster: Any = None) -> Fit:
    """The fit of T in softmax(logits / T), with sandwich errors. Above 1, the classifier is overconfident.

    Fit it on held-out rows. The arguments are as for `cross_entropy`.

    >>> import jaxest as jx
    >>> print(f"{jx.evaluate.temperature([1, 1, 1, 0], [0.9] * 4).params['temperature']:.2f}")
    2.00
    """
    codes, log_p, rows = _read(labels, probabilities, logits, cluster)

    def loglik(p: dict[str, Array], row: Any) -> Array:
        is_possible = row["log_p"] > -np.inf
        scaled = jax.numpy.where(is_possible, row["log_p"], 0) / p["temperature"]
        return jax.nn.log_softmax(scaled, where=is_possible)[row["label"]]

    data = {"label": codes, "log_p": log_p, "cluster": codes if cluster is None else rows.clusters}
    return mle(
        loglik, {"temperature": positive(1.0)}, data, cov="HC0" if cluster is None else Cluster("cluster")
    )
