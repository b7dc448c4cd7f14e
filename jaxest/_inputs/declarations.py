"""What the user can say about a leaf of `init`: its range, its fixed entries and its labels."""

import dataclasses
from typing import Any

import narwhals as nw
import numpy as np

from jaxest._arrays import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Declared:
    """A starting value with everything declared about it. It is checked once its label is known."""

    value: Array
    low: Array = -np.inf
    high: Array = np.inf
    form: str | None = None
    fixed: Array = False
    labels: Any = None


def declared(x: Any) -> Declared:
    if isinstance(x, Declared):
        return x
    if nw.dependencies.is_pandas_series(x):
        return Declared(x.to_numpy(), labels=list(x.index))
    return Declared(x)


def positive(x: Any) -> Declared:
    """Keeps every entry at or above zero. Its interval is made on the log scale.

    >>> import jaxest as jx
    >>> from jax.scipy.stats import expon
    >>> fit = jx.mle(lambda mean, y: expon.logpdf(y, scale=mean), jx.positive(1.0), [1, 2, 3, 6])
    >>> fit.conf_int().round(3)
    array([[1.126, 7.993]])
    """
    return bounded(x, 0.0, np.inf)


def bounded(x: Any, low: Any = None, high: Any = None) -> Declared:
    """Keeps every entry between `low` and `high`, which broadcast against `x`.

    An end that is None or infinite is open. The estimate may reach a bound; the start must be inside.
    """
    inner = declared(x)
    low = inner.low if low is None else np.fmax(inner.low, _aligned(low, inner).astype(np.float64))
    high = inner.high if high is None else np.fmin(inner.high, _aligned(high, inner).astype(np.float64))
    return dataclasses.replace(inner, low=low, high=high)


def simplex(x: Any) -> Declared:
    """Keeps the entries along the last axis at or above zero, with a sum of one."""
    return _with_form(x, "simplex")


def ordered(x: Any) -> Declared:
    """Keeps the entries along the last axis in increasing order, as the cuts of an ordinal model are."""
    return _with_form(x, "ordered")


def positive_definite(m: Any) -> Declared:
    """Keeps a matrix symmetric and positive definite. Results list its lower triangle."""
    return _with_form(m, "positive_definite")


def fixed(x: Any, where: Any = True) -> Declared:
    """Holds the entries that `where` marks at their values. They are left out of flat results.

    >>> import jaxest as jx
    >>> init = {"beta": jx.fixed([1.0, 0.0], where=[True, False])}
    >>> jx.m_estimate(lambda p, y: (y - p["beta"].sum()) ** 2, init, [1, 2, 3, 6]).params
    {'beta': array([1., 2.])}
    """
    inner = declared(x)
    mask = _aligned(where, inner)
    if mask.dtype != bool:
        raise TypeError(f"jx.fixed takes where= as True and False for each entry, not {where!r}.")
    return dataclasses.replace(inner, fixed=inner.fixed | mask)


def named(x: Any, labels: Any) -> Declared:
    """Labels the entries, so that results say `beta[age]` in place of `beta[2]`.

    For a matrix, give one list for each axis, or one list for every axis of that length.
    """
    if isinstance(labels, str):
        raise TypeError(f"jx.named takes a list of labels, one for each entry, not the string {labels!r}.")
    return dataclasses.replace(declared(x), labels=list(labels))


def _aligned(values: Any, inner: Declared) -> Array:
    """A series is matched to labelled entries by label."""
    if not nw.dependencies.is_pandas_series(values) or inner.labels is None:
        return np.asarray(values)
    if sorted(map(str, values.index)) != sorted(map(str, inner.labels)):
        raise ValueError(
            f"The labels {list(values.index)} are not the parameter's, {inner.labels}. Match them."
        )
    return values.rename(str).loc[list(map(str, inner.labels))].to_numpy()


def _with_form(x: Any, form: str) -> Declared:
    inner = declared(x)
    if inner.form not in (None, form):
        raise ValueError(f"A parameter cannot be both jx.{inner.form} and jx.{form}. Keep one of them.")
    return dataclasses.replace(inner, form=form)
