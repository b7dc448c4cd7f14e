"""Classifiers that take each class to be normal."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from jaxest._arrays import Array, equilibrated
from jaxest._inputs.columns import Column
from jaxest._inputs.vectors import aligned, codes_of, numbers, require_rows
from jaxest._inputs.wording import check_choice, listing
from jaxest._report.report import Report
from jaxest._results.result import Result

if TYPE_CHECKING:
    import pandas as pd

_KINDS = {
    "quadratic": "one for each class",
    "linear": "shared",
    "diagonal": "shared and diagonal",
    "nearest_mean": "one variance for every feature and class",
}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Discriminant(Result):
    """See `discriminant`. The classes are on the first axis of each array."""

    classes: list[Any]
    priors: Array
    means: Array
    covariances: Array
    _features: list[Any]
    _kind: str

    def probabilities(self, x: Any) -> "pd.DataFrame":
        """A column for each class. A frame's features are matched by name, if those of the fit had names."""
        import pandas as pd

        x = pd.DataFrame(x) if isinstance(x, dict) else x
        if self._features and (given := Column("x", x).headings):
            if absent := [name for name in self._features if name not in given]:
                raise ValueError(f"The data lack the features {listing(absent)}. Add them.")
            x = x[self._features]
        values = _matrix(Column("x", x))
        if values.shape[1] != self.means.shape[1]:
            raise ValueError(
                f"x has {values.shape[1]} features, but the classifier has {self.means.shape[1]}."
            )
        scores = []
        for prior, mean, root in zip(self.priors, self.means, np.linalg.cholesky(self.covariances)):
            white = (values - mean) @ np.linalg.inv(root).T
            scores.append(
                np.log(prior) - np.log(root.diagonal()).sum() - np.einsum("ij,ij->i", white, white) / 2
            )
        index = x.index if isinstance(x, pd.DataFrame | pd.Series) else None
        return pd.DataFrame(special.softmax(scores, 0).T, index, self.classes)

    def classify(self, x: Any) -> Array:
        """Each row's most probable class."""
        return self.probabilities(x).idxmax(axis=1).to_numpy()

    def summary(self) -> "pd.DataFrame":
        """Each class's prior and means."""
        import pandas as pd

        features = self._features or range(self.means.shape[1])
        return pd.DataFrame(np.column_stack([self.priors, self.means]), self.classes, ["prior", *features])

    def _marker(self) -> int:
        return 0

    def _report(self) -> Report:
        columns = {str(name): [f"{value:.4g}" for value in values] for name, values in self.summary().items()}
        return Report(
            "Gaussian discriminant",
            [("Covariance", _KINDS[self._kind])],
            list(map(str, self.classes)),
            columns,
        )


def discriminant(x: Any, labels: Any, kind: str = "linear") -> Discriminant:
    """Class probabilities from a normal distribution of the features `x` in each class.

    `kind` is "quadratic", with a covariance for each class; "linear", with one for all; "diagonal", without
    its correlations; or "nearest_mean", with one variance and equal priors.

    >>> import jaxest as jx
    >>> jx.models.discriminant([0, 2, 4, 6], ["a", "a", "b", "b"]).probabilities([3]).round(2)
         a    b
    0  0.5  0.5
    """
    check_choice("kind", kind, _KINDS)
    features, named = aligned({"x": x, "labels": labels})
    values, ((codes,), classes) = _matrix(features), codes_of(named)
    if len(classes) < 2:
        raise ValueError(f"There is only the class {classes[0]!r}. A discriminant needs two or more.")
    groups, identity = [values[codes == code] for code in range(len(classes))], np.eye(values.shape[1])
    priors, means = np.bincount(codes) / len(codes), np.array([group.mean(0) for group in groups])
    covariances = np.array([own.T @ own / len(own) for own in map(np.subtract, groups, means)])
    if kind != "quadratic":
        pooled = np.tensordot(priors, covariances, 1)
        shared = {
            "linear": pooled,
            "diagonal": pooled * identity,
            "nearest_mean": pooled.diagonal().mean() * identity,
        }
        covariances = np.broadcast_to(shared[kind], covariances.shape)
    for name, own, mean in zip(classes, covariances, means):
        if (own.diagonal() <= (1e-14 * mean) ** 2).any() or np.linalg.eigvalsh(equilibrated(own)[0])[
            0
        ] < 1e-12:
            where = f"of class {name!r}" if kind == "quadratic" else "within the classes"
            raise ValueError(
                f"The covariance {where} is singular: a feature is constant or follows from the others, or "
                "there are too few rows. Drop features, or use a simpler kind=."
            )
    priors = np.full(len(classes), 1 / len(classes)) if kind == "nearest_mean" else priors
    return Discriminant(classes, priors, means, covariances, features.headings, kind)


def _matrix(column: Column) -> Array:
    values = numbers(column, is_vector=False)
    require_rows(column, np.isfinite(values), "an infinite value", "Drop those rows.")
    return values.reshape(len(values), -1)
