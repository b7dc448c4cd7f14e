"""What the user's function may return, for each kind of estimator, and the arrays that are made of it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array
from jaxest._inference.laws import holds
from jaxest._inference.supports import Counts, Interval, Listed, Support
from jaxest._inputs.trees import flatten


class Given(NamedTuple):
    """What a result is read against."""

    response: Callable[[], Array]
    sigma: Array | None
    whole: bool
    """Whether the function had whole columns."""


class Returned(NamedTuple):
    """Notes on a returned distribution."""

    structure: Any
    leaves: tuple[Any, ...]
    support: Support | None
    """None if a row has several numbers."""


Kind = Callable[[Any, Given], tuple[list[Array], Any]]


def _number(result: Any, wanted: str = "a number") -> Array:
    if not isinstance(result, jax.Array | np.ndarray | np.number | float | int):
        raise TypeError(f"The model must return {wanted}, not {type(result).__name__}.")
    if jnp.iscomplexobj(result):
        raise TypeError("The model returns complex numbers. Take the real part with jnp.real.")
    return jnp.asarray(result, float)


def is_distribution(value: Any) -> bool:
    return hasattr(value, "log_prob")


def mean_if_distribution(result: Any) -> Any:
    return result.mean if is_distribution(result) else result


def loss(result: Any, given: Given) -> tuple[list[Array], None]:
    return [_number(result)], None


def squares(result: Any, given: Given) -> tuple[list[Array], None]:
    """Half the squared residual, and the residual."""
    mean, response = _number(result), given.response()
    if mean.shape not in ((), response.shape):
        raise ValueError(
            f"The mean has shape {mean.shape}, but the response has shape {response.shape}. Make them match; "
            "pass per_row=False if the function works on whole columns."
        )
    residual = response - mean if given.sigma is None else (response - mean) / given.sigma
    return [residual**2 / 2, residual], None


def moments(result: Any, given: Given) -> tuple[list[Array], None]:
    pieces = [_number(leaf, "an array or a list of moments") for _, leaf in flatten(result)[1]]
    lead = {piece.shape[: given.whole] for piece in pieces}
    if len(lead) != 1 or (given.whole and lead == {()}):
        raise ValueError(
            "The function must return moments. With per_row=False, put the rows on the first axis."
        )
    return [jnp.concatenate([piece.reshape(*piece.shape[: given.whole], -1) for piece in pieces], -1)], None


def mixture(result: Any, given: Given) -> tuple[list[Array], None]:
    """From each state's log density: the marginal one, and those."""
    if not isinstance(result, list):
        return [jax.nn.logsumexp(result, 0), result], None
    terms = [_number(term) for term in result]
    # State by state, since a CPU is slow to reduce a short last axis.
    top = jax.lax.stop_gradient(jnp.nan_to_num(functools.reduce(jnp.maximum, terms), neginf=0.0))
    return [top + jnp.log(sum(jnp.exp(term - top) for term in terms)), jnp.stack(terms)], None


def likelihood(result: Any, given: Given) -> tuple[list[Array], Returned | None]:
    """The term, and for a distribution also its arrays."""
    if not is_distribution(result):
        return [_number(result, "a number or a distribution")], None
    leaves, structure = jax.tree.flatten(result)
    arrays = {
        i: jnp.asarray(leaf)
        for i, leaf in enumerate(leaves)
        if not isinstance(leaf, str | bool) and leaf is not result
    }
    shapes = {
        i: jax.ShapeDtypeStruct(a.shape, float if a.dtype.kind == "f" else a.dtype) for i, a in arrays.items()
    }
    joined = jnp.concatenate([jnp.zeros(0), *(array.astype(float).ravel() for array in arrays.values())])
    response = given.response()
    if response.shape == () and result.event_shape:  # a stand-in for outcomes that do not exist yet
        response = jnp.broadcast_to(response, result.event_shape) + jnp.nan
    support = _support(result) if response.shape == () else None
    notes = Returned(structure, tuple(shapes.get(i, leaf) for i, leaf in enumerate(leaves)), support)
    return [_number(log_density(result, response)), joined], notes


def log_density(distribution: Any, response: Array) -> Array:
    """NumPyro checks the support only when validation is on, and its versions differ in that default."""
    from numpyro.distributions import MaskedDistribution, OrderedLogistic, constraints

    is_ordered = type(distribution) is OrderedLogistic
    density = _log_ordered(distribution, response) if is_ordered else distribution.log_prob(response)
    support = distribution.support
    if support is None or constraints.is_dependent(support) or not np.size(response):  # as for a factor
        return density
    inside = support(response)  # an end that varies may keep a batch axis of one
    if support is constraints.positive:  # NumPyro leaves out 0, where an exponential has its peak
        inside |= (response == 0) & jnp.isfinite(density)
    inside = inside.reshape(density.shape) if inside.size == density.size else inside
    if holds(distribution, MaskedDistribution):
        inside |= density == 0
    return jnp.where(inside, density, -jnp.inf)


def _log_ordered(distribution: Any, response: Array) -> Array:
    """NumPyro subtracts two probabilities, which leaves nothing of a row far below its category."""
    gaps = distribution.cutpoints - distribution.predictor[..., None]
    none = jnp.zeros_like(gaps[..., :1])
    below = jnp.concatenate([jax.nn.log_sigmoid(gaps), none], -1)
    above = jnp.concatenate([none, jax.nn.log_sigmoid(-gaps)], -1)
    is_chosen = response[..., None] == jnp.arange(below.shape[-1])
    widths = jnp.where(is_chosen[..., 1:-1], jnp.diff(distribution.cutpoints), 1.0)  # others may be 0
    between = jnp.pad(jnp.log(-jnp.expm1(-widths)), [(0, 0)] * (widths.ndim - 1) + [(1, 1)])
    return jnp.where(is_chosen, below + above + between, 0.0).sum(-1)


def _support(distribution: Any) -> Support:
    """A set that holds the support. An end that varies with the row is left open."""
    from numpyro.distributions import constraints

    support = distribution.support
    if support is None or constraints.is_dependent(support):
        return Interval()
    if isinstance(support, type(constraints.boolean)):
        return Listed((0.0, 1.0))
    ends = (getattr(support, name, None) for name in ("lower_bound", "upper_bound"))
    low, high = (
        float(end) if isinstance(end, int | float | np.number) else far
        for end, far in zip(ends, (-np.inf, np.inf))
    )
    if not support.is_discrete:
        return Interval(low, high)
    return Listed(tuple(np.arange(low, high + 1).tolist())) if high - low < 64 else Counts()
