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
    per: Any = None
    """The column whose terms or levels give the entries."""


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
    low = inner.low if low is None else np.fmax(inner.low, matched_by_label(low, inner).astype(np.float64))
    high = (
        inner.high if high is None else np.fmin(inner.high, matched_by_label(high, inner).astype(np.float64))
    )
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
    mask = matched_by_label(where, inner)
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


def per(column: Any, init: Any = 0.0) -> Declared:
    """One labelled entry for each term of a matrix from `jx.design`, or for each level of a column.

    A column with levels reaches the model as codes from 0, in sorted order or that of its categories.
    `init` is one number, or an array with the entries on its first axis.

    >>> import jaxest as jx
    >>> data = {"y": [1, 2, 3, 6], "school": ["b", "b", "a", "a"]}
    >>> fit = jx.nls(lambda p, row: p["mean"][row["school"]], {"mean": jx.per("school")}, data, response="y")
    >>> fit.names, fit.flat.round(6)
    (['mean[a]', 'mean[b]'], array([4.5, 1.5]))
    """
    if not isinstance(column, str):
        raise TypeError(f"jx.per takes the name of a column, not {type(column).__name__}.")
    return dataclasses.replace(declared(init), per=column)


def with_entries(given: Declared, labels: list[Any]) -> Declared:
    """A `jx.per` leaf, once the data have said what its entries are."""
    shape, value = np.shape(given.value), given.value
    if shape[:1] not in ((), (len(labels),)):
        raise ValueError(
            f"jx.per({given.per!r}) has {len(labels)} entries, but its init has shape {shape}. Give one "
            "number, or an array with the entries on its first axis."
        )
    if given.labels is not None:
        if list(map(str, given.labels)) != list(map(str, labels)):
            raise ValueError(
                f"jx.per({given.per!r}) has the labels {labels}, not {given.labels}. Match them."
            )
        return given
    value = value if shape else value + np.zeros(len(labels))
    return dataclasses.replace(
        given, value=value, labels=[labels, *[None] * len(shape[1:])] if shape[1:] else labels
    )


def matched_by_label(values: Any, inner: Declared) -> Array:
    """As an array. A series is put in the order of the entries' labels, if they have any."""
    if nw.dependencies.is_pandas_series(values) and inner.per is not None:
        raise TypeError("A series cannot be matched to jx.per before the data are read. Pass an array.")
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
