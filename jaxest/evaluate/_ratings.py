"""Ratings from contests between pairs."""

import dataclasses
from typing import Any

import jax
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jaxest._arrays import Array
from jaxest._estimators.mle import mle
from jaxest._inference.covariances import Cluster
from jaxest._inputs.declarations import fixed, named
from jaxest._inputs.vectors import codes_of, numbers, require_rows
from jaxest._inputs.wording import quoted
from jaxest._results.estimate import Estimate
from jaxest.evaluate._questions import Questions


def bradley_terry(first: Any, second: Any, outcome: Any = None, *, cluster: Any = None) -> Estimate:
    """Ratings r with mean 0, such that i beats j with probability sigmoid(r[i] - r[j]).

    Each row is a contest between two names. `outcome` is 1 where the first won, 0 where the second did, and
    0.5 for a tie; without it, the first won. With ties or clusters the errors are sandwiches. Elo points are
    400 / log(10) times a rating.

    >>> import jaxest as jx
    >>> ratings = jx.evaluate.bradley_terry(["a", "a", "a", "b"], ["b", "b", "b", "a"])
    >>> print(f"{ratings.params['a']:.4f}")
    0.5493
    """
    rows = Questions.of(
        "first", first, lambda column: column, second=second, outcome=outcome, cluster=cluster
    )
    (i, j), names = codes_of(*rows.values.values(), rows.beside["second"])
    require_rows(rows.beside["second"], i != j, "the first's own name", "Drop those rows.")
    won = np.ones(len(i)) if outcome is None else numbers(rows.beside["outcome"])
    if outcome is not None:
        require_rows(
            rows.beside["outcome"],
            (won >= 0) & (won <= 1),
            "a value outside 0 to 1",
            "Use 1, 0.5 and 0 for a win, a tie and a loss.",
        )
    labels = list(map(str, names))
    _require_comparable(labels, i, j, won)

    def loglik(ratings: Array, row: Any) -> Array:
        lead = ratings[row["first"]] - ratings[row["second"]]
        return row["won"] * lead - jax.nn.softplus(lead)

    data = {"first": i, "second": j, "won": won, "cluster": 0 * i if cluster is None else rows.clusters}
    cov = Cluster("cluster") if cluster is not None else "HC0" if (won % 1).any() else "observed"
    fit = mle(loglik, named(fixed(np.zeros(len(names)), np.arange(len(names)) == 0), labels), data, cov=cov)
    order = np.argsort(-fit.params, kind="stable")
    centred = fit.delta(
        lambda ratings: dict(zip(np.take(labels, order).tolist(), (ratings - ratings.mean())[order]))
    )
    return Estimate._of(dataclasses.replace(centred._state, title="Bradley-Terry ratings"))


def _require_comparable(names: list[str], i: Array, j: Array, won: Array) -> None:
    """Ratings exist only if a chain of wins leads from each to every other."""
    edges = np.concatenate([np.stack([i, j])[:, won > 0], np.stack([j, i])[:, won < 1]], 1)
    count, groups = connected_components(
        coo_array((np.ones(edges.shape[1]), edges), (len(names),) * 2), connection="strong"
    )
    if count > 1:
        apart = groups == np.bincount(groups).argmin()
        raise ValueError(
            f"There is no finite rating for {quoted(names, apart)}, which never lost to the others, "
            "never beat them, or never met them. Add contests, or leave those out."
        )
