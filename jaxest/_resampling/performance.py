"""How a method did over a study's replicates, with Monte Carlo errors (Morris, White and Crowther, 2019).

Arrays have the replicates on their first axis. Each figure comes as a pair with its error.
"""

import numpy as np

from jaxest._arrays import Array
from jaxest._resampling.intervals import moments

Figure = tuple[Array, Array]


def mean(values: Array) -> Figure:
    """Over the finite values."""
    centre, spread = moments(values)
    return centre, spread / np.isfinite(values).sum(0) ** 0.5


def share(happened: Array, applies: Array) -> Figure:
    """Over all the replicates."""
    rate = np.where(applies, happened.mean(0), np.nan)
    return rate, (rate * (1 - rate) / len(happened)) ** 0.5


def spread(values: Array) -> Figure:
    """The error allows for heavy tails."""
    centre, sd = moments(values)
    return sd, _root_error(sd, mean((values - centre) ** 2)[1])


def root_mean_square(values: Array) -> Figure:
    square, error = mean(values**2)
    return square**0.5, _root_error(square**0.5, error)


def _root_error(root: Array, error: Array) -> Array:
    return error / (2 * root + (root == 0))
