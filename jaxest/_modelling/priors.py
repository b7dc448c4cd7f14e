"""What `prior=` may be: a log density, distributions for the leaves, or Jeffreys' rule."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._inference.covariances import NO_LAW
from jaxest._inference.jeffreys import log_jeffreys
from jaxest._inputs.declarations import Declared, declared
from jaxest._inputs.layout import Leaf
from jaxest._inputs.parameters import Parameters
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.trees import flatten
from jaxest._inputs.wording import quoted
from jaxest._modelling.numpyro_sites import within
from jaxest._modelling.setup import Setup
from jaxest._modelling.terms import is_distribution, log_density
from jaxest._solving.problem import Problem
from jaxest._tracing.capture import capture
from jaxest._tracing.fresh import trace

JEFFREYS = ("jeffreys", "jeffreys_observed")


def read_prior(prior: Any, init: PyTree) -> tuple[Callable[[PyTree], Array], PyTree]:
    """The log density, and `init` with the supports of any distributions declared."""
    if callable(prior) and not is_distribution(prior):
        return prior, init
    given = dict(flatten(prior, is_distribution)[1])
    if not given or not all(map(is_distribution, given.values())):
        raise TypeError(
            'prior= takes a function of the parameters that returns their log density, "jeffreys", or a '
            "NumPyro distribution for each leaf of init."
        )
    structure, items = flatten(init)
    leaves = {path: declared(item) for path, item in items}
    free = {path for path, leaf in leaves.items() if not np.all(leaf.fixed)}
    if odd := sorted((given.keys() - leaves.keys()) | (free - given.keys())):
        raise ValueError(
            f"prior= and init differ in {quoted(odd)}. Give each leaf one distribution, or write the prior "
            "as a function."
        )
    for path in free:
        own, leaf = given[path], leaves[path]
        leaves[path] = within(leaf, own.support, own.support, np.shape(leaf.value), path)

    def log_prior(params: PyTree) -> Array:
        values = dict(flatten(params)[1])
        return sum(
            _log_density(given[path], values[path], leaves[path], path) for path in given if path in free
        )

    return log_prior, structure.build(iter(leaves.values()))


def _log_density(distribution: Any, value: Array, leaf: Declared, path: str) -> Array:
    """Of the free entries. A joint density of fixed ones too is right up to a constant."""
    own, shape = distribution.shape(), np.shape(value)
    if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1])):
        raise ValueError(
            f"The prior of {quoted(Leaf(path, ()).labels())} has shape {own}, but that leaf has shape "
            f"{shape}. Match them."
        )
    terms = log_density(distribution, value)
    return terms.sum() if distribution.event_shape else jnp.where(leaf.fixed, 0.0, terms).sum()


def with_jeffreys(kind: str, setup: Setup) -> tuple[Problem, Sampling]:
    """A model of the total at any weights, so that a replicate has the prior of its own rows."""
    if kind == "jeffreys" and setup.law is None:
        raise ValueError(
            f'prior="jeffreys" {NO_LAW} For a canonical link, as in a logit, or for a Cox model, '
            'prior="jeffreys_observed" takes the observed information instead.'
        )
    plain, law = setup.plain, setup.law if kind == "jeffreys" else None
    inner = dataclasses.replace(plain, chart=None, columns=(), weights=None, may_skip_rows=True, stream=None)
    basis = _tangents(setup.parameters)

    def total(flat: Array, *arguments: Array) -> Array:
        columns, weights = arguments[:-1], arguments[-1]
        own = -inner.total_and_terms(flat, columns, weights, weights != 0)[0]
        return own + log_jeffreys(inner, law, basis, flat, columns, weights)

    shapes = [
        jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (setup.parameters.flat, *plain.columns, plain.weights)
    ]
    whole = {
        "per_row": False,
        "takes_weights": True,
        "breadth": len(plain.weights) * len(basis),
        "stream": None,
    }
    return dataclasses.replace(plain, model=capture(trace(total, *shapes)), **whole), setup.sampling  # type: ignore[arg-type]


def _tangents(parameters: Parameters) -> Array:
    """One direction for each independent entry. The last of a simplex takes up the others' moves."""
    basis, ends = np.eye(parameters.layout.size), np.cumsum([size for _, size in parameters.charts])
    for (_, size), end in zip(parameters.charts, ends):
        if not parameters.independent[end - 1]:
            basis[end - 1, end - size : end] = -1
    return basis[:, parameters.independent]
