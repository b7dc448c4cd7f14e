"""What a regression's family and its link are made of."""

import dataclasses
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr, ndtr
from scipy import special

from jaxest._arrays import Array
from jaxest._inputs.columns import Column
from jaxest._inputs.table import Table


class Link(NamedTuple):
    """From the predictor to the mean, to its log and to the log of one less it, which a tail would round."""

    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]
    log: Callable[[Array], Array]
    log_complement: Callable[[Array], Array]


def _plain(forward: Callable, inverse: Callable) -> Link:
    return Link(forward, inverse, lambda eta: jnp.log(inverse(eta)), lambda eta: jnp.log1p(-inverse(eta)))


LINKS = {
    "identity": _plain(np.positive, jnp.positive),
    "log": _plain(np.log, jnp.exp)._replace(log=jnp.positive),
    "inverse": _plain(np.reciprocal, jnp.reciprocal),
    # In this form the two logs share their one softplus.
    "logit": Link(
        special.logit,
        jax.nn.sigmoid,
        lambda eta: eta - jax.nn.softplus(eta),
        lambda eta: -jax.nn.softplus(eta),
    ),
    "probit": Link(special.ndtri, ndtr, log_ndtr, lambda eta: log_ndtr(-eta)),
    "cloglog": Link(
        lambda mean: np.log(-np.log1p(-mean)),
        lambda eta: -jnp.expm1(-jnp.exp(eta)),
        lambda eta: jnp.log(-jnp.expm1(-jnp.exp(eta))),
        lambda eta: -jnp.exp(eta),
    ),
}


class Terms(dict):
    """What a family's functions get for one row: its other parameters by name, and these attributes."""

    def __init__(self, extras: Mapping[str, Array], eta: Array, link: Link, row: Any) -> None:
        super().__init__(extras)
        self.eta, self.link, self.row = eta, link, row

    @property
    def mean(self) -> Array:
        return self.link.inverse(self.eta)

    @property
    def log_mean(self) -> Array:
        return self.link.log(self.eta)


@dataclasses.dataclass(frozen=True)
class Family:
    """A distribution for `regress`. `jx.models.families` has examples to copy.

    Its functions take `t`, with the linear predictor `t.eta`, `t.mean` through the link, `t.log_mean`, the
    data's `t.row`, and each of the other parameters as `t[name]`.
    """

    log_prob: Callable[[Array, Terms], Array]
    """Of the response and `t`."""
    links: tuple[str, ...] = ("identity",)
    """The first is the default."""
    support: Any = None
    """As for `jx.mle`."""
    scale: str | None = None
    """The name of a positive parameter, which `scale=` may give a formula."""
    first_scale: Callable[[float], float] | None = None
    """Its start, from the sd of least squares on the link's scale, which then starts the slopes too. Leave it
    out if outliers can make a second optimum, as for Student's t."""
    extras: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The starts of any further parameters."""
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """By option, the other columns that it reads: each a name, or an array that arrives as "option="."""
    mean: Callable[[Terms], Array] = lambda t: t.mean
    """What is predicted."""
    variance: Callable[[Terms], Array] | None = None
    """For Pearson's residuals."""
    check: Callable[[Column, Table], None] = lambda y, table: None
    """Raises if the response, or another column, has values that the family cannot take."""
    is_censored: bool = False
    classes: str | None = None
    """"two", "many" or "ordered", if the response is a class, which then arrives as a code from 0."""

    @property
    def parameters(self) -> list[str]:
        """The names of those that are not coefficients of the mean."""
        return [*filter(None, [self.scale]), *self.extras, *["cuts"] * (self.classes == "ordered")]


def column_name(option: str, given: Any) -> str:
    """Of the column that an option names, or that its array becomes."""
    return given if isinstance(given, str) else f"{option}="


def require_known(name: str, columns: Container[str]) -> None:
    if name.endswith("=") and name not in columns:
        raise ValueError(
            f"{name} was an array for the fit's own rows, so it is not known for other data. Put it in a "
            "column, and fit with that name."
        )
