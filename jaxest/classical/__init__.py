"""The textbook intervals, and estimates of a distribution that need no model. SciPy does what it can."""

from jaxest.classical._curves import Curve, ecdf, kde
from jaxest.classical._normal import mean, mean_difference, variance, variance_ratio
from jaxest.classical._proportions import proportion, proportion_difference
from jaxest.classical._quantiles import quantile

__all__ = [
    "Curve",
    "ecdf",
    "kde",
    "mean",
    "mean_difference",
    "proportion",
    "proportion_difference",
    "quantile",
    "variance",
    "variance_ratio",
]
