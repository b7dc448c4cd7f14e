"""A function of a row and its random effects, as one of the row alone."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._inputs.layout import split
from jaxest._inputs.trees import flatten
from jaxest._modelling.effects import ByFactor
from jaxest._modelling.signatures import takes_argument
from jaxest._modelling.terms import mean_if_distribution

_NODES = {1: 200, 2: 80, 3: 32}
_SOBOL_POINTS = 2**15


def reads_effects(fn: Any) -> bool:
    return takes_argument(fn, 2, ["z"])


def integrated(fn: Callable, shapes: Mapping[Any, tuple[int, ...]], *, at_zero: bool) -> Callable:
    """The mean of `fn(params, row, z)` over standard normal effects, or its value at zero."""

    def of_row(params: PyTree, row: Any) -> PyTree:
        read: dict[Any, Array] = {}
        zeros = ByFactor(tuple(shapes), lambda name: read.setdefault(name, jnp.zeros(shapes[name])))
        first = mean_if_distribution(fn(params, row, zeros))
        if at_zero or not read:
            return first
        (structure, items), sizes = flatten(first), [math.prod(shapes[name]) for name in read]

        def add(totals: list[Array], node: tuple[Array, Array]) -> tuple[list[Array], None]:
            z = {name: own.reshape(shapes[name]) for name, own in zip(read, split(node[0], sizes))}
            values = flatten(mean_if_distribution(fn(params, row, ByFactor(tuple(shapes), z.get))))[1]
            return [total + node[1] * value for total, (_, value) in zip(totals, values)], None

        blank = [jnp.zeros(np.shape(value)) for _, value in items]
        return structure.build(iter(jax.lax.scan(add, blank, _rule(sum(sizes)))[0]))

    return of_row


def _rule(size: int) -> tuple[Array, Array]:
    """Points and weights: Gauss-Hermite in up to three dimensions, and Sobol's beyond."""
    if size not in _NODES:
        from scipy.stats import norm, qmc

        points = norm.ppf(qmc.Sobol(size, seed=0).random(_SOBOL_POINTS))
        return points, np.full(_SOBOL_POINTS, 1 / _SOBOL_POINTS)
    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES[size])
    grid = np.array(list(itertools.product(range(len(nodes)), repeat=size)))
    return nodes[grid], (weights / weights.sum())[grid].prod(1)
