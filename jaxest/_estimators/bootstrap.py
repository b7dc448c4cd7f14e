"""The bootstrap of any statistic."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, transformed
from jaxest._inference.covariances import Cluster
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.wald import Ranges
from jaxest._inputs.layout import Layout
from jaxest._inputs.sampling import read_sampling
from jaxest._inputs.table import Table
from jaxest._inputs.wording import quoted
from jaxest._modelling.statistics import Reader, takes_weights
from jaxest._resampling.samples import Samples, require_large_strata
from jaxest._resampling.schemes import Jackknife, Poisson, Scheme, Wild
from jaxest._resampling.seeds import key_of, read_seed
from jaxest._results.bootstrap import Bootstrap
from jaxest._results.estimate import Estimate
from jaxest._results.plain_statistics import Plain, read_values
from jaxest._results.regeneration import bound_scheme, require_columns
from jaxest._results.resample import draws_data, read_count, read_scheme, read_units
from jaxest._results.state import State
from jaxest._tracing.replicate import enclosing
from jaxest._tracing.scope import float64


@float64
def bootstrap(
    statistic: Callable[..., PyTree],
    data: Any,
    replicates: int | None = None,
    scheme: Any = "pairs",
    cluster: Any = None,
    strata: Any = None,
    seed: Any = 0,
    *,
    freq_weights: Any = None,
    prob_weights: Any = None,
    missing: str | Mapping[Any, str] = "raise",
    progress: bool = True,
) -> Bootstrap:
    """The `Bootstrap` of `statistic(data)`, or of `statistic(data, w)` with `w` as frequency weights.

    The statistic returns any pytree of numbers, or an `Estimate`. It is compiled if JAX can trace it, and
    otherwise runs on threads. The options are those of `Estimate.bootstrap` and `jx.mle`; a scheme of the
    user's own gets the statistic's value as `params`.

    >>> import jax.numpy as jnp
    >>> import jaxest as jx
    >>> jx.bootstrap(jnp.median, [1, 2, 2, 3, 5, 8, 13]).conf_int(method="percentile")
    array([[2., 8.]])
    """
    table, key, scheme = Table(data), read_seed(seed), "pairs" if scheme is None else scheme
    options = {"freq_weights": freq_weights, "prob_weights": prob_weights, "missing": missing}
    labels = () if cluster is None else cluster.columns if isinstance(cluster, Cluster) else [cluster]
    reader, layout, flat = _read(statistic, table, options, labels)
    obstacle = "The statistic needs the frame's own methods." if reader.form == "native" else None

    if draws_data(scheme, cluster, strata):
        if not callable(scheme):
            raise ValueError(
                'scheme="parametric" needs a model. Bootstrap a fit, or pass a function (key, params, '
                "data) -> data."
            )
        require_columns(freq_weights, prob_weights)
        draw = bound_scheme(scheme, layout.tree(flat), [table], native=reader.form == "native")

        def evaluate(data: Any) -> PyTree:
            again = Table(data)
            used = [column for column in again.columns if column.name in reader.read and column.is_numeric]
            rows = read_sampling(again, used, cluster=(), **options)
            return Reader(statistic, again, rows, reader.form, reader.as_weights).on_all()

        plan = Plain(evaluate, lambda number: draw(key_of(key, number)), None, key, layout, obstacle)
    else:
        chosen = read_scheme(scheme, read_units(reader.sampling, table, cluster, strata), key, replicates)
        _check_scheme(chosen, reader)
        samples = Samples(chosen, reader.as_weights)
        plan = Plain(reader, samples, samples, key, layout, obstacle)

    linear = Linearisation.regular(flat, np.zeros((len(flat), 0)))
    estimate = Estimate._of(State(layout, linear, Ranges.same(len(flat)), title="Statistic"))
    return Bootstrap._run(estimate, plan, (), read_count(replicates, plan.scheme), progress)


class _Read(NamedTuple):
    reader: Reader
    layout: Layout
    flat: Array


def _read(statistic: Callable, table: Table, options: dict[str, Any], cluster: Any) -> _Read:
    """On the whole data.

    A frame's methods can differ from an array's, as `.std()` does, and then they count.
    """
    as_weights, errors = takes_weights(statistic), list[Exception]()
    if not as_weights and options["prob_weights"] is not None:
        raise ValueError("prob_weights= needs a statistic that applies them. Write it as statistic(data, w).")
    rows = read_sampling(table, [], cluster=cluster, **options)

    def attempt(form: str) -> _Read | None:
        reader = Reader(statistic, table, rows, form, as_weights)
        try:
            layout, outcome = read_values(reader.on_all())
        except Exception as error:
            errors.append(error)
            return None
        finally:
            read.update(reader.read)
        return _Read(reader, layout, outcome.values)

    read = set(options["missing"]) if isinstance(options["missing"], Mapping) else set[Any]()
    found = attempt("numpy") or attempt("jax")
    if not read and options["missing"] == "drop":
        if len(table.columns) > 1 and any(np.isnan(c.gaps.floats).any() for c in table.columns):
            raise ValueError(
                'It is not known which columns the statistic reads. Name them: missing={"x": "drop"}.'
            )
        read = set(table.raw)
    _check_lengths(table, read or set(table.raw))
    used = [c.gaps for c in table.columns if c.name in read and c.shape]
    before, rows = rows, read_sampling(table, used, cluster=cluster, **options)
    if len(rows.weights) != len(before.weights) or rows.weighting != before.weighting:
        found = attempt("numpy") or attempt("jax")
    if table.is_native and not transformed() and (native := attempt("native")):
        agrees = (
            found
            and found.flat.shape == native.flat.shape
            and np.allclose(found.flat, native.flat, rtol=1e-12, atol=0)
        )
        found = found if agrees else native
    if found is None:
        error = errors[-1 if table.is_native else 0]
        if as_weights:
            error.add_note(
                "The statistic takes two arguments, so it was given all the data and then the rows' weights."
            )
        raise error
    if not is_traced(found.flat) and not enclosing() and not (finite := np.isfinite(found.flat)).all():
        raise ValueError(
            f"The statistic is not finite on the whole data, in {quoted(found.layout.names, ~finite)}. "
            "Check it on them."
        )
    return found


def _check_lengths(table: Table, read: set[Any]) -> None:
    n = table.count_rows([])
    for column in table.columns:
        if column.name in read and column.shape[:1] not in ((), (n,)):
            raise ValueError(
                f"The columns differ in length: {table.columns[0].name!r} has {n} rows and {column.name!r} "
                f"has {column.shape[0]}. For separate samples, join them and pass their labels as strata=. "
                "Let the statistic close over whatever is not to be resampled."
            )


def _check_scheme(scheme: Scheme, reader: Reader) -> None:
    if isinstance(scheme, Wild):
        raise ValueError(
            'scheme="wild" needs scores. Use jx.estimate(statistic, data).bootstrap(scheme="wild").'
        )
    if reader.as_weights:
        return
    if isinstance(scheme, Jackknife):
        require_large_strata(scheme.units)
    if (
        not scheme.is_whole
        or scheme.units.copies is not None
        or (isinstance(scheme, Poisson) and scheme.units.strata)
    ):
        raise ValueError(
            "These weights cannot be turned into rows: they are fractions, or too large. Write the "
            "statistic as statistic(data, w)."
        )
