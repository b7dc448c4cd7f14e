"""The families of `jx.models.regress`. Each is a few lines, to copy and change."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.special import betaln, gammaln, log_ndtr, ndtr

from jaxest._arrays import Array
from jaxest._inputs.columns import Column
from jaxest._inputs.declarations import positive
from jaxest._inputs.table import Table
from jaxest._inputs.vectors import require_rows
from jaxest._inputs.wording import check_size
from jaxest.models._family import Family, Terms, column_name, require_known

_FOR_ANY = ("identity", "log", "inverse")
_FOR_POSITIVE = ("log", "identity", "inverse")
_FOR_SHARES = ("logit", "probit", "cloglog")


def _require(
    column: Column, is_valid: Array, fault: str, remedy: str = "Correct those rows, or choose another family."
) -> None:
    require_rows(column, is_valid | column.missing, fault, remedy)


def _column(table: Table, option: str, given: Any) -> Column:
    require_known(name := column_name(option, given), table.raw)
    return table.columns[table.position(name, f"{option}=")]


def _cell(t: Terms, option: str, given: Any) -> Array:
    require_known(name := column_name(option, given), t.row)
    return t.row[name]


def _check_positive(y: Column, table: Table) -> None:
    _require(y, y.floats > 0, "a value that is not positive")


def gaussian() -> Family:
    return Family(
        lambda y, t: stats.norm.logpdf(y, t.mean, t["sigma"]),
        _FOR_ANY,
        "real",
        "sigma",
        first_scale=float,
        variance=lambda t: t["sigma"] ** 2,
    )


def binomial(trials: Any = None) -> Family:
    """With `trials`, a column's name or an array, the response counts the successes among that many."""

    def size(t: Terms) -> Array:
        return 1.0 if trials is None else _cell(t, "trials", trials)

    def log_prob(y: Array, t: Terms) -> Array:
        n = size(t)
        ways = 0.0 if trials is None else gammaln(n + 1) - gammaln(y + 1) - gammaln(n - y + 1)
        return ways + y * t.log_mean + (n - y) * t.link.log_complement(t.eta)

    def check(y: Column, table: Table) -> None:
        if trials is not None:
            n = _column(table, "trials", trials)
            _require(n, n.floats % 1 == 0, "a value that is not whole")
            _require(y, ~(y.floats > n.floats), "more successes than trials")

    return Family(
        log_prob,
        (*_FOR_SHARES, "log", "identity"),
        [0, 1] if trials is None else "count",
        columns={} if trials is None else {"trials": trials},
        mean=lambda t: size(t) * t.mean,
        variance=lambda t: size(t) * t.mean * (1 - t.mean),
        check=check,
        classes="two" if trials is None else None,
    )


def poisson() -> Family:
    return Family(
        lambda y, t: y * t.log_mean - t.mean - gammaln(y + 1),
        _FOR_POSITIVE,
        "count",
        variance=lambda t: t.mean,
    )


def negbin() -> Family:
    """The variance is mean + alpha mean². R's theta is 1 / alpha."""

    def log_prob(y: Array, t: Terms) -> Array:
        alpha = t["alpha"]
        ways = -betaln(1 / alpha, y + 1) - jnp.log(1 / alpha + y)
        return ways + y * (t.log_mean + jnp.log(alpha)) - (y + 1 / alpha) * jnp.log1p(alpha * t.mean)

    return Family(
        log_prob,
        _FOR_POSITIVE,
        "count",
        "alpha",
        first_scale=float,
        variance=lambda t: t.mean + t["alpha"] * t.mean**2,
    )


def zero_inflated(counts: Family) -> Family:
    """A further zero comes with probability sigmoid(inflation), which is linear in its own formula."""

    def log_prob(y: Array, t: Terms) -> Array:
        counted = counts.log_prob(y, t)
        return jnp.where(y == 0, jnp.logaddexp(t["inflation"], counted), counted) - jax.nn.softplus(
            t["inflation"]
        )

    def mean(t: Terms) -> Array:
        return jax.nn.sigmoid(-t["inflation"]) * counts.mean(t)

    def variance(t: Terms) -> Array:
        assert counts.variance is not None
        return jax.nn.sigmoid(-t["inflation"]) * (counts.variance(t) + counts.mean(t) ** 2) - mean(t) ** 2

    extras = {**counts.extras, "inflation": -1.0}
    return dataclasses.replace(counts, log_prob=log_prob, extras=extras, mean=mean, variance=variance)


def zero_inflated_poisson() -> Family:
    return zero_inflated(poisson())


def zero_inflated_negbin() -> Family:
    return zero_inflated(negbin())


def gamma() -> Family:
    """The variance is dispersion times mean², so the shape is 1 / dispersion."""

    def log_prob(y: Array, t: Terms) -> Array:
        shape = 1 / t["dispersion"]
        return shape * (jnp.log(shape * y) - t.log_mean - y / t.mean) - jnp.log(y) - gammaln(shape)

    return Family(
        log_prob,
        _FOR_POSITIVE,
        "positive",
        "dispersion",
        first_scale=lambda sd: sd**2 / (1 + sd / 2),
        variance=lambda t: t["dispersion"] * t.mean**2,
        check=_check_positive,
    )


def beta() -> Family:
    """The variance is mean (1 - mean) / (1 + precision)."""

    def log_prob(y: Array, t: Terms) -> Array:
        a, b = t["precision"] * t.mean, t["precision"] * (1 - t.mean)
        return (
            (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y) + gammaln(t["precision"]) - gammaln(a) - gammaln(b)
        )

    return Family(
        log_prob,
        _FOR_SHARES,
        (0, 1),
        "precision",
        first_scale=lambda sd: 4 / sd**2,
        variance=lambda t: t.mean * (1 - t.mean) / (1 + t["precision"]),
        check=lambda y, _: _require(
            y, (y.floats > 0) & (y.floats < 1), "a value that is not strictly between 0 and 1"
        ),
    )


def student_t(df: float | None = None) -> Family:
    """The degrees of freedom are estimated unless they are given."""
    if df is not None:
        check_size("df", df, may_be_zero=False)
    extras = {"df": positive(5.0)} if df is None else {}
    return Family(
        lambda y, t: stats.t.logpdf(y, df or t["df"], t.mean, t["sigma"]),
        _FOR_ANY,
        "real",
        "sigma",
        extras=extras,
    )


def laplace() -> Family:
    """Least absolute deviations. The optimum is at a kink, so errors come from `.bootstrap()`."""
    return Family(
        lambda y, t: stats.laplace.logpdf(y, t.mean, t["sigma"]), _FOR_ANY, scale="sigma", first_scale=float
    )


def quantile(q: float = 0.5) -> Family:
    """The asymmetric Laplace distribution, whose location is quantile q. Errors come from `.bootstrap()`."""
    if not 0 < q < 1:
        raise ValueError(f"q= is a probability between 0 and 1, such as 0.9, not {q!r}.")

    def log_prob(y: Array, t: Terms) -> Array:
        z = (y - t.mean) / t["sigma"]
        return jnp.log(q * (1 - q) / t["sigma"]) - jnp.maximum(q * z, (q - 1) * z)

    return Family(log_prob, _FOR_ANY, scale="sigma", first_scale=float)


def multinomial() -> Family:
    """Each class but the first has its own predictor, which is its log odds against the first."""
    return Family(
        lambda y, t: jax.nn.log_softmax(jnp.append(0.0, t.eta)) @ (jnp.arange(len(t.eta) + 1) == y),
        ("logit",),
        mean=lambda t: jax.nn.softmax(jnp.append(0.0, t.eta)),
        classes="many",
    )


def ordered() -> Family:
    """P(y <= j) is the inverse link of cuts[j] - predictor. The cuts take the intercept's place."""

    def shares(t: Terms) -> Array:
        below = t.link.inverse(t["cuts"] - t.eta)
        return jnp.append(jnp.diff(below, prepend=0.0), jnp.exp(t.link.log_complement(t["cuts"][-1] - t.eta)))

    def log_prob(y: Array, t: Terms) -> Array:
        return jnp.log(shares(t) @ (jnp.arange(len(t["cuts"]) + 1) == y))

    return Family(log_prob, _FOR_SHARES, mean=shares, classes="ordered")


def tobit(left: float | None = 0.0, right: float | None = None) -> Family:
    """A normal response that is recorded as a limit where it passes one. The recorded mean is predicted."""
    low, high = -np.inf if left is None else left, np.inf if right is None else right
    if not low < high:
        raise ValueError(f"left= must be below right=, but they are {left} and {right}.")
    ends = [(end, side) for end, side in ((low, 1), (high, -1)) if np.isfinite(end)]

    def log_prob(y: Array, t: Terms) -> Array:
        term = stats.norm.logpdf(y, t.mean, t["sigma"])
        for end, side in ends:
            term = jnp.where(side * (end - y) >= 0, log_ndtr(side * (end - t.mean) / t["sigma"]), term)
        return term

    def mean(t: Terms) -> Array:
        gaps = [(side, side * (end - t.mean) / t["sigma"]) for end, side in ends]
        return t.mean + t["sigma"] * sum(side * (z * ndtr(z) + stats.norm.pdf(z)) for side, z in gaps)

    def check(y: Column, table: Table) -> None:
        remedy = "Clip the response to them, or set left= and right=, with None for no limit."
        _require(
            y,
            (y.floats >= low) & (y.floats <= high),
            f"a value beyond the limits {low:g} and {high:g}",
            remedy,
        )

    return Family(log_prob, scale="sigma", first_scale=float, mean=mean, check=check)


def weibull(event: Any = None) -> Family:
    """log(time) is the predictor plus sigma times an extreme-value error, so the shape is 1 / sigma.

    `event`, a column's name or an array, is 1 where the time was seen, and 0 where it is censored.
    """
    return _survival(event, lambda z: z - jnp.exp(z), lambda z: -jnp.exp(z), lambda sigma: gammaln(1 + sigma))


def lognormal(event: Any = None) -> Family:
    """As `weibull`, with a normal error."""
    return _survival(event, stats.norm.logpdf, lambda z: log_ndtr(-z), lambda sigma: sigma**2 / 2)


def _survival(event: Any, log_density: Any, log_tail: Any, log_excess: Any) -> Family:
    def log_prob(y: Array, t: Terms) -> Array:
        z = (jnp.log(y) - t.eta) / t["sigma"]
        seen = log_density(z) - jnp.log(t["sigma"] * y)
        return seen if event is None else jnp.where(_cell(t, "event", event) == 1, seen, log_tail(z))

    def check(y: Column, table: Table) -> None:
        _check_positive(y, table)
        if event is not None:
            seen, remedy = _column(table, "event", event), "Make it 1 for an event, and 0 where censored."
            _require(seen, np.isin(seen.floats, [0, 1]), "a value other than 0 or 1", remedy)

    support = "positive" if event is None else None
    return Family(
        log_prob,
        ("log",),
        support,
        "sigma",
        first_scale=float,
        columns={} if event is None else {"event": event},
        mean=lambda t: jnp.exp(t.eta + log_excess(t["sigma"])),
        check=check,
        is_censored=event is not None,
    )


BY_NAME = {
    family.__name__: family
    for family in (
        *(gaussian, binomial, poisson, negbin, zero_inflated_poisson, zero_inflated_negbin, gamma, beta),
        *(student_t, laplace, quantile, multinomial, ordered, tobit, weibull, lognormal),
    )
}
