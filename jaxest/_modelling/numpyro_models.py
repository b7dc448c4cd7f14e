"""A NumPyro model function in place of a log-likelihood."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._inputs.columns import Column
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.table import Table
from jaxest._inputs.wording import listing
from jaxest._modelling.numpyro_sites import Sites, is_parameter, log_terms, read_init, run
from jaxest._modelling.whole_data import whole_data

_MOST_CHECKED = 64


class Adapted(NamedTuple):
    loglik: Callable
    init: PyTree
    options: dict[str, Any]
    extra: Callable[[PyTree], Array] | None


def read_numpyro(
    model: Any, init: PyTree, data: Any, options: dict[str, Any], *, with_prior: bool
) -> Adapted | None:
    """None if it is not one: a function of columns by name, or of all the data, that has sample sites."""
    if not callable(model) or data is None or "numpyro" not in sys.modules:
        return None
    try:
        arguments = inspect.signature(model).parameters
    except ValueError:
        return None
    table = Table(data)
    named = tuple(name for name in arguments if name in table.raw)
    lacking = [
        n
        for n, p in arguments.items()
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and n not in named
    ]
    if len(lacking) > 1 or (lacking and named):
        if init is None:
            raise TypeError(
                f"With no init the model must be NumPyro's, but the data lack its {listing(lacking)}."
            )
        return None
    call = _Call(model, named, takes_all=bool(lacking))
    with jax.core.eval_context():
        whole, n = _complete_rows(table, named)
        try:
            first = run(lambda: call(whole), None)
        except Exception:
            if init is None:
                raise
            return None
        if not first:
            return None
        if options["response"] is not None or options["support"] is not None or options["group"] is not None:
            raise ValueError(
                "A NumPyro model's sites say what it describes. Drop response=, support= and group=."
            )
        shifted = run(lambda: call(whole), None, shift=0.3)
        reader = _Reader(call, table, n, _row_axes(first, n))
        per_row = options["per_row"] and reader.works_by_row(
            whole, {name: s["value"] for name, s in shifted.items() if is_parameter(s)}
        )
        response = reader.response(first, whole) if per_row else None

    def extra(params: PyTree) -> Array:
        sites = run(lambda: call(whole), params)
        own = (s for name, s in sites.items() if s["type"] == "sample" and name not in reader.axes)
        return sum(
            (log_terms(site).sum() for site in own if with_prior or not is_parameter(site)), jnp.zeros(())
        )

    has_extra = any(
        s["type"] == "sample" and n not in reader.axes and (with_prior or s["is_observed"])
        for n, s in first.items()
    )
    loglik = reader.distribution if response is not None else reader.term if per_row else reader.terms
    return Adapted(
        loglik,
        read_init(first, shifted, init),
        options | {"per_row": per_row, "response": response},
        extra if has_extra else None,
    )


class _Call(NamedTuple):
    model: Callable
    named: tuple[str, ...]
    takes_all: bool

    def __call__(self, data: Any) -> Any:
        return self.model(data) if self.takes_all else self.model(**{name: data[name] for name in self.named})


def _complete_rows(table: Table, named: tuple[str, ...]) -> tuple[PyTree, int]:
    """Concrete data on which to study the model. A gap takes a known value, and a traced column is ones."""

    def filled(column: Column) -> Column:
        if column.traced:
            return Column(column.name, np.ones(column.shape, column.raw.dtype))
        if not column.shape or not column.is_numeric or not (gaps := column.missing).any():
            return column
        return Column(
            column.name, np.where(gaps, column.floats[gaps.argmin()].T[..., None], column.floats.T).T
        )

    table = table.with_columns({name: filled(table.raw[name]) for name in named or table.raw})
    n = max(
        (
            column.shape[0]
            for name, column in table.raw.items()
            if column.shape and name in (named or table.raw)
        ),
        default=0,
    )
    return whole_data(table, Sampling(np.ones(n), (), None, n, None), jnp), n


def _row_axes(sites: Sites, n: int) -> dict[str, int]:
    """The observed sites that have the rows, each with that axis. Lags may leave all of them short."""
    shapes = {
        name: log_terms(site).shape
        for name, site in sites.items()
        if site["type"] == "sample" and site["is_observed"]
    }
    longest = max((size for shape in shapes.values() for size in shape if size <= n), default=0)
    if not longest:
        raise ValueError(
            "The NumPyro model observes no column. Name its arguments as the data's columns, and pass the "
            "response to numpyro.sample as obs=."
        )
    return {name: shape.index(longest) for name, shape in shapes.items() if longest in shape}


@dataclasses.dataclass(frozen=True)
class _Reader:
    call: _Call
    table: Table
    n: int
    axes: dict[str, int]

    def terms(self, params: PyTree, data: Any) -> Array:
        sites = self._sites(params, data, lambda column: column)
        by_row: Array = sum(
            jnp.moveaxis(own := log_terms(sites[name]), axis, 0).reshape(own.shape[axis], -1).sum(1)
            for name, axis in self.axes.items()
        )
        return jnp.pad(by_row, (self.n - len(by_row), 0))

    def term(self, params: PyTree, row: Any) -> Array:
        sites = self._sites(params, row, lambda value: value[None])
        return sum(log_terms(sites[name]).sum() for name in self.axes)

    def distribution(self, params: PyTree, row: Any) -> "_OneRow":
        return _OneRow(self._sites(params, row, lambda value: value[None])[next(iter(self.axes))]["fn"])

    def _sites(self, params: PyTree, given: Any, widen: Callable[[Array], Array]) -> Sites:
        if self.table.is_one_array:
            return run(lambda: self.call(widen(given)), params)
        return run(lambda: self.call(_Columns(self, given, widen)), params)

    def works_by_row(self, whole: PyTree, params: PyTree) -> bool:
        """Whether one row alone gives the term that it has among all. A fixed plate or a lag does not."""
        rows = np.unique(np.linspace(0, self.n - 1, _MOST_CHECKED).astype(int))

        def both(params: PyTree) -> tuple[Array, Array]:
            def one(i: Array) -> Array:
                return self.term(
                    params, whole[i] if self.table.is_one_array else _Columns(self, whole, lambda c: c[i])
                )

            return jax.vmap(one)(rows), self.terms(params, whole)[rows]

        try:
            alone, among_all = jax.jit(both)(params)
            return np.allclose(alone, among_all, rtol=1e-9, atol=1e-12)
        except Exception:
            return False

    def response(self, sites: Sites, whole: PyTree) -> Any:
        """The column whose distribution is all of a row's term, if there is one."""
        site = sites[next(iter(self.axes))]
        if (
            len(self.axes) > 1
            or site["scale"] is not None
            or log_terms(site).ndim != 1
            or not self.table.is_flat_mapping
        ):
            return None
        return next((name for name, values in dict.items(whole) if values is site["value"]), None)


class _Columns(Mapping):
    """The data as the model takes them. What lacks the rows is a setting, and stays as it was given."""

    def __init__(self, reader: _Reader, given: Any, widen: Callable[[Array], Array]) -> None:
        self._reader, self._given, self._widen = reader, given, widen

    def __getitem__(self, name: Any) -> Any:
        column = self._reader.table.raw.get(name)
        if column is not None and column.shape[:1] != (self._reader.n,):
            return column.source
        return self._widen(self._given[name])

    def __iter__(self) -> Any:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _OneRow:
    """A distribution whose batch is one row, without that axis."""

    batch: Any

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.batch.event_shape

    @property
    def support(self) -> Any:
        return self.batch.support

    def log_prob(self, value: Array) -> Array:
        return self.batch.log_prob(value[None]).reshape(())

    def sample(self, key: Array) -> Array:
        return self.batch.sample(key).reshape(self.event_shape)
