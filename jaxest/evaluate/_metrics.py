"""F1 and any other metric, by the bootstrap."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._estimators.bootstrap import bootstrap
from jaxest._inputs.vectors import codes_of
from jaxest._inputs.wording import check_choice, listing
from jaxest._results.bootstrap import Bootstrap
from jaxest.evaluate._questions import Questions


def metric(
    fn: Callable[[Array, Array], PyTree],
    labels: Any,
    predictions: Any,
    *,
    cluster: Any = None,
    **options: Any,
) -> Bootstrap:
    """The bootstrap of `fn(labels, predictions)`, which may be any of scikit-learn's metrics.

    With a dict of several models' predictions, all get the same resamples, so `.delta` gives paired
    differences. `options` are those of `jx.bootstrap`.

    >>> import numpy as np, jaxest as jx
    >>> found = jx.evaluate.metric(lambda y, guess: np.max(abs(y - guess)), [1, 2, 3, 6], [1, 2, 2, 4])
    >>> found.conf_int(method="percentile")
    array([[0., 2.]])
    """
    questions = Questions.of(
        "predictions", predictions, lambda column: column.raw, labels=labels, cluster=cluster
    )
    truth = questions.beside["labels"].raw

    def statistic(rows: Array) -> PyTree:
        rows = np.asarray(rows).astype(int)
        return questions.shaped([fn(truth[rows], own[rows]) for own in questions.values.values()])

    return bootstrap(statistic, np.arange(len(truth)), cluster=questions.clusters, **options)


def f1(
    labels: Any,
    predictions: Any,
    *,
    average: str = "binary",
    positive: Any = 1,
    cluster: Any = None,
    **options: Any,
) -> Bootstrap:
    """The bootstrap of F1: for the `positive` class, or with "macro" the mean over the classes that occur.

    The predictions are classes. The rest is as for `metric`.

    >>> import jaxest as jx
    >>> print(f"{jx.evaluate.f1([1, 1, 0, 1, 0] * 9, [1, 0, 0, 1, 1] * 9).params:.3f}")
    0.667
    """
    check_choice("average", average, ["binary", "macro"])
    questions = Questions.of(
        "predictions", predictions, lambda column: column, labels=labels, cluster=cluster
    )
    (truth, *guesses), classes = codes_of(questions.beside["labels"], *questions.values.values())
    if average == "binary" and (len(classes) > 2 or positive not in classes):
        raise ValueError(
            f"The classes are {listing(list(map(repr, classes)))}, and a binary F1 needs two, of "
            f"which one is positive={positive!r}. Pass classes and not probabilities, and set positive= or "
            'average="macro".'
        )
    if average == "macro" and not all(np.isin(guess, truth).any() for guess in guesses):
        raise ValueError(
            "The predictions share no class with the labels. Pass classes, coded as the labels are."
        )
    if average == "macro" and positive != 1:
        raise ValueError('positive= applies only to average="binary".')

    def statistic(data: Any, w: Array) -> PyTree:
        def count(codes: Array, weights: Array) -> Array:
            return jnp.bincount(codes, weights, length=len(classes))

        def score(guess: Array) -> Array:
            hits, both = count(guess, w * (guess == data["truth"])), count(guess, w) + count(data["truth"], w)
            each = 2 * hits / both
            return jnp.nanmean(each) if average == "macro" else each[classes.index(positive)]

        return questions.shaped([score(guess) for guess in data["guesses"].T])

    data = {"truth": truth, "guesses": np.column_stack(guesses)}
    return bootstrap(statistic, data, cluster=questions.clusters, **options)
