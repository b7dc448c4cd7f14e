"""The sites of a NumPyro model: their terms, and the parameters that they declare."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._inputs.declarations import Declared, declared
from jaxest._inputs.wording import suggestion
from jaxest._modelling.terms import log_density

Sites = dict[str, dict[str, Any]]

_FORMS = {
    "_Simplex": "simplex",
    "_OrderedVector": "ordered",
    "_PositiveOrderedVector": "ordered",
    "_PositiveDefinite": "positive_definite",
    "_CorrMatrix": "positive_definite",
}


def is_parameter(site: dict[str, Any]) -> bool:
    return site["type"] == "param" or (site["type"] == "sample" and not site["is_observed"])


def observed(sites: Sites) -> Sites:
    return {name: site for name, site in sites.items() if site["type"] == "sample" and site["is_observed"]}


def run(model: Callable[[], Any], params: Mapping[str, Array] | None, shift: float = 0.0) -> Sites:
    """A site that `params` lack takes the middle of its support, or a point beside it."""
    from numpyro import handlers, validation_enabled
    from numpyro.distributions import biject_to

    def value(site: dict[str, Any]) -> Array | None:
        if not is_parameter(site):
            return None
        if params is not None and site["name"] in params:
            return params[site["name"]]
        if site["type"] == "param":
            given = site["args"][0] if site["args"] else None
            if not shift or given is None or callable(given):
                return None
            chart = biject_to(_support(site))
            return chart(chart.inv(jnp.asarray(given, float)) + shift)
        if site["fn"].is_discrete:
            raise ValueError(
                f"The site {site['name']!r} is discrete and not observed. If it is the response, name the "
                "model's argument as its column; if it is a latent state, use jx.mixture."
            )
        chart = biject_to(site["fn"].support)
        shape = chart.inverse_shape(site["fn"].shape(site["kwargs"].get("sample_shape", ())))
        return chart(jnp.asarray(shift * np.random.default_rng(0).uniform(0.5, 1.5, shape)))

    with validation_enabled(False):
        return handlers.trace(handlers.substitute(handlers.seed(model, 0), substitute_fn=value)).get_trace()


def log_terms(site: dict[str, Any]) -> Array:
    terms = log_density(site["fn"], site["value"])
    return terms if site["scale"] is None else site["scale"] * terms


def read_init(sites: Sites, shifted: Sites, init: PyTree) -> dict[str, Declared]:
    """The declarations, from runs at two points. `init` may give a site a start, or declare more about it."""
    names = [name for name, site in sites.items() if is_parameter(site)]
    if not isinstance(init, Mapping | None):
        raise TypeError("For a NumPyro model, init is None or a dict with starts for some of its sites.")
    for name in (init or {}).keys() - set(names):
        raise ValueError(
            f"init names {name!r}, which is not a latent site of the model. {suggestion(name, names)}"
        )
    given = {name: declared((init or {}).get(name, sites[name]["value"])) for name in names}
    return {
        name: within(
            own, _support(sites[name]), _support(shifted[name]), np.shape(sites[name]["value"]), name
        )
        for name, own in given.items()
    }


def within(given: Declared, support: Any, other: Any, shape: tuple[int, ...], name: str) -> Declared:
    """Also declared to lie in the support, which is `other` at other values of the parameters."""
    own = _declaration(support, other, shape, name)
    return dataclasses.replace(
        given,
        value=given.value + np.zeros(shape) if np.ndim(given.value) == 0 else given.value,
        low=np.maximum(own.low, given.low),
        high=np.minimum(own.high, given.high),
        form=own.form or given.form,
        fixed=own.fixed | given.fixed,
    )


def _support(site: dict[str, Any]) -> Any:
    from numpyro.distributions import constraints

    return (
        site["fn"].support if site["type"] == "sample" else site["kwargs"].get("constraint", constraints.real)
    )


def _declaration(support: Any, other: Any, shape: tuple[int, ...], name: str) -> Declared:
    """An end that moves with other parameters is no bound. The density beyond it is zero."""
    value = np.zeros(shape)
    while hasattr(support, "base_constraint"):
        support, other = support.base_constraint, other.base_constraint
    kind = type(support).__name__
    if kind in _FORMS:
        fixed = np.eye(value.shape[-1], dtype=bool) if kind == "_CorrMatrix" else False
        return Declared(
            value, 0.0 if kind == "_PositiveOrderedVector" else -np.inf, form=_FORMS[kind], fixed=fixed
        )
    if kind == "_LowerCholesky":
        eye = np.eye(value.shape[-1])
        return Declared(value, np.where(eye, 0.0, -np.inf), fixed=np.tri(len(eye)) == 0)
    if support.event_dim:
        raise ValueError(
            f"The prior of {name!r} has the support {support}, which no declaration matches. Sample a "
            "correlation matrix with LKJ in place of its Cholesky factor, or write the log-likelihood."
        )

    def steady(end: str, far: float) -> Array:
        here, there = getattr(support, end, far), getattr(other, end, far)
        return np.where(np.equal(here, there), here, far)

    return Declared(value, steady("lower_bound", -np.inf), steady("upper_bound", np.inf))
