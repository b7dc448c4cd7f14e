"""What `prior=` may be: a log density, distributions for the leaves, or Jeffreys' rule."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._inference.covariances import NO_LAW
from jaxest._inference.jeffreys import log_jeffreys
from jaxest._inputs.parameters import Parameters
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.trees import flatten
from jaxest._inputs.wording import quoted
from jaxest._modelling.setup import Setup
from jaxest._modelling.terms import log_density
from jaxest._solving.problem import Problem
from jaxest._tracing.capture import capture
from jaxest._tracing.fresh import trace

JEFFREYS = ("jeffreys", "jeffreys_observed")


def read_prior(prior: Any) -> Callable[[PyTree], Array]:
    if callable(prior) and not _is_distribution(prior):
        return prior
    given = dict(flatten(prior, _is_distribution)[1])
    if not given or not all(map(_is_distribution, given.values())):
        raise TypeError(
            'prior= takes a function of the parameters that returns their log density, "jeffreys", or a '
            "NumPyro distribution for each leaf of init."
        )

    def log_prior(params: PyTree) -> Array:
        values = dict(flatten(params)[1])
        if odd := sorted(values.keys() ^ given.keys()):
            raise ValueError(
                f"prior= and init differ in {quoted(odd)}. Give each leaf one distribution, or write the "
                "prior as a function."
            )
        return sum(log_density(own, values[path]).sum() for path, own in given.items())

    return log_prior


def _is_distribution(value: Any) -> bool:
    return hasattr(value, "log_prob")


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
