"""A NumPyro model function in place of a log-likelihood."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._inputs.columns import Column
from jaxest._inputs.sampling import Sampling, missing_policy
from jaxest._inputs.table import Table
from jaxest._inputs.wording import listing, suggestion
from jaxest._modelling.numpyro_rows import Rows
from jaxest._modelling.numpyro_sites import Sites, is_parameter, log_terms, observed, read_init, run
from jaxest._modelling.whole_data import whole_data

_NO_UNITS = (
    "this NumPyro model does not have: its sites are not one term for each row of traceable columns. Put the "
    "observations in one frame, and observe whole columns; or write the log-likelihood, in parts if need be."
)


class Adapted(NamedTuple):
    loglik: Callable
    init: PyTree
    data: Any
    options: dict[str, Any]
    extra: Callable[[PyTree], Array] | None


@dataclasses.dataclass(frozen=True)
class _Call:
    model: Callable
    named: tuple[str, ...]
    takes_all: bool
    absent: tuple[str, ...]
    """The arguments that are left at None."""

    @classmethod
    def of(cls, model: Callable, table: Table, *, is_sure: bool) -> "_Call | None":
        """If it is a function of columns by name, or of all the data."""
        try:
            arguments = inspect.signature(model).parameters
        except ValueError:
            return None
        bound = getattr(model, "keywords", {})  # by functools.partial
        free = {
            n: p
            for n, p in arguments.items()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and n not in bound
        }
        named = tuple(name for name in free if name in table.raw)
        lacking = [n for n, p in free.items() if p.default is p.empty and n not in named]
        if len(lacking) > 1 or (lacking and named):
            if is_sure:
                raise TypeError(
                    f"With no init the model must be NumPyro's, but the data lack its {listing(lacking)}."
                )
            return None
        absent = tuple(n for n, p in free.items() if p.default is None and n not in named)
        return cls(model, named, bool(lacking), absent)

    def __call__(self, data: Any) -> Any:
        return self.model(data) if self.takes_all else self.model(**{name: data[name] for name in self.named})


def read_numpyro(
    model: Any, init: PyTree, table: Table | None, options: dict[str, Any], *, with_prior: bool
) -> Adapted | None:
    """None if it is not one: a function of the data that has sample sites."""
    if not callable(model) or table is None or "numpyro" not in sys.modules:
        return None
    if (call := _Call.of(model, table, is_sure=init is None)) is None:
        return None
    from numpyro import handlers

    with jax.core.eval_context():
        whole, n = _complete_rows(table, call.named, 1)
        try:
            with handlers.trace() as begun:
                first = run(lambda: call(whole), None)
        except Exception:
            if init is None or begun:
                raise
            return None
        if not first:
            return None
        _check(first, options)
        _refuse_absent_responses(call, table, first, whole, n)
        read = set(getattr(whole, "read", table.raw))
        has_tracers = any(column.traced for column in table.columns)
        other = _complete_rows(table, call.named, 2)[0] if has_tracers else whole
        shifted = run(lambda: call(other), None, shift=0.3)
        point = {name: site["value"] for name, site in shifted.items() if is_parameter(site)}
        rows = Rows.of(call, table, n, first, whole, point)
        may_check = options["per_row"] and not has_tracers
        per_row = rows is not None and may_check and rows.works_by_row(whole, point)
        response = rows.response(first, whole) if rows and per_row else None

    def terms_of(names: Collection[str], params: PyTree) -> Array:
        sites = run(lambda: call(kept), params)
        return jnp.concatenate([log_terms(sites[name]).ravel() for name in names])

    in_terms = list(rows.axes if rows else observed(first))
    others = [name for name in observed(first) if name not in in_terms]
    others += [name for name in point if with_prior and first[name]["type"] == "sample"]
    kept = _kept_rows(table, n, read, options["missing"]) if others or not rows else None
    extra = (lambda params: terms_of(others, params).sum()) if others else None
    init, options = read_init(first, shifted, init), options | {"per_row": per_row, "response": response}
    if rows:
        loglik = rows.distribution if response is not None else rows.term if per_row else rows.terms
        return Adapted(loglik, init, table, options, extra)

    # The model keeps the data as its own. The rows that stand in for them only count the observations.
    values = [first[name]["value"] for name in in_terms]
    count = max(n, sum(len(value) for value in values if np.size(value) > 1), 1)

    def total(params: PyTree, _: Any) -> Array:
        with jax.ensure_compile_time_eval():
            terms = terms_of(in_terms, params)
        return jnp.pad(terms.sum(keepdims=True), (0, count - 1))

    return Adapted(total, init, {"observation": np.arange(count)}, options | {"no_units": _NO_UNITS}, extra)


def _check(sites: Sites, options: Mapping[str, Any]) -> None:
    if any(options[name] is not None for name in ("response", "support", "group")):
        raise ValueError(
            "A NumPyro model's sites say what it describes. Drop response=, support= and group=."
        )
    if not observed(sites):
        raise ValueError(
            "The NumPyro model observes no column. Name its arguments as the data's columns, and pass the "
            "response to numpyro.sample as obs=."
        )
    for name, site in sites.items():
        if site["type"] == "plate" and len(site["value"]) < site["args"][0]:
            raise ValueError(
                f"The plate {name!r} takes a subsample, but a fit needs all the rows. Drop subsample_size=."
            )


def _refuse_absent_responses(call: _Call, table: Table, sites: Sites, whole: PyTree, n: int) -> None:
    """A misspelt response is None, which makes its site a parameter for each row."""
    latent = [name for name, site in sites.items() if is_parameter(site) and n in np.shape(site["value"])]
    for name in call.absent if latent else ():
        marker = np.ones(n)
        probe = dataclasses.replace(call, model=functools.partial(call.model, **{name: marker}))
        try:
            values = [site["value"] for site in observed(run(functools.partial(probe, whole), None)).values()]
        except Exception:  # it is a setting
            continue
        if any(value is marker for value in values):
            raise ValueError(
                f"The data lack {name!r}, which the model observes. {suggestion(name, table.raw)} To leave "
                "it latent, bind it to None with functools.partial."
            )


def _complete_rows(table: Table, named: tuple[str, ...], stand_in: int) -> tuple[PyTree, int]:
    """Concrete data on which to study the model. A gap takes a known value, and a traced one `stand_in`."""

    def filled(column: Column) -> Column:
        if column.traced:
            return Column(column.name, np.full(column.shape, stand_in, column.raw.dtype))
        if not column.shape or not column.is_numeric or not (gaps := column.missing).any():
            return column
        return Column(
            column.name, np.where(gaps, column.floats[gaps.argmin()].T[..., None], column.floats.T).T
        )

    columns = {name: filled(table.raw[name]) for name in named or table.raw}
    n = max((column.shape[0] for column in columns.values() if column.shape), default=0)
    return whole_data(table.with_columns(columns), Sampling.plain(n), jnp), n


def _kept_rows(table: Table, n: int, read: Collection[Any], missing: Any) -> PyTree:
    """The data for what is not a row's term, such as a prior that is scaled by them."""
    policy, columns = missing_policy(table, missing), [table.raw[name] for name in read if name in table.raw]
    gaps = [c.gaps.missing for c in columns if policy(c) == "drop" and c.shape[:1] == (n,) and not c.traced]
    kept = np.flatnonzero(~np.any(gaps, 0)) if gaps else None
    return whole_data(table, Sampling(np.ones(n if kept is None else len(kept)), (), kept, n, None), jnp)
