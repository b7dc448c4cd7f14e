"""Scores, Fisher information and what follows from them, at a fit or at any value of the parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxest._arrays import Array, PyTree, equilibrated, is_traced, namespace, norm, to_host, transformed
from jaxest._inference.covariances import NO_LAW
from jaxest._inference.evidence import ModelEvidence
from jaxest._inference.laws import Law
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.wald import Ranges
from jaxest._inference.weighting import inverse_root
from jaxest._inputs.columns import Column
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.table import Table
from jaxest._inputs.wording import check_choice, quoted, rows_phrase, suggestion
from jaxest._modelling import terms
from jaxest._modelling.parts import Part
from jaxest._modelling.setup import Setup, set_up
from jaxest._results.estimate import Estimate
from jaxest._results.fit import Fit
from jaxest._results.state import State
from jaxest._solving.diagnosis import check_indices
from jaxest._solving.head_start import subsample
from jaxest._solving.passes import evaluate, row_terms, scores
from jaxest._solving.problem import Problem
from jaxest._solving.steps import generic_vector
from jaxest._solving.verdict import through_chart
from jaxest._sources.moments import Moments
from jaxest._tracing.scope import float64

_KINDS = ["observed", "expected", "opg"]
_OPTIONS = ["response", "support", "per_row", "group", "freq_weights", "prob_weights", "missing"]


@float64
def score(loglik: Callable | Fit, params: PyTree = None, data: Any = None, **options: Any) -> Array:
    """The n by k derivatives of each row's log-likelihood in the flat parameters.

    Pass a `Fit` alone, or a model with `params`, `data` and any of the options `response`, `support`,
    `per_row`, `group`, `missing` and the weights of `jx.mle`. Scores are not multiplied by the weights; a row
    of weight zero has a score of zero. For an M-estimate they are the derivatives of minus the loss.

    >>> import jaxest as jx
    >>> jx.score(lambda m, y: -((y - m) ** 2) / 2, 2.0, [1, 3, 6]).round(6).ravel()
    array([-1.,  1.,  4.])
    """
    point = _flat_point(loglik, params, data, options, needs_outcomes=True)
    return scores(point.problem, point.x, np.eye(len(point.x))) / point.dispersion


@float64
def fisher(
    loglik: Callable | Fit, params: PyTree = None, data: Any = None, *, kind: str = "observed", **options: Any
) -> Array:
    """The k by k information in the flat parameters, as a weighted sum over the rows.

    `kind` is "observed", minus the Hessian of the log-likelihood; "opg", the outer product of the scores; or
    "expected", the mean of that product over the response's distribution. The last needs no outcomes in the
    data, and raises if the density does not sum to one. The other arguments are those of `jx.score`.

    >>> import jaxest as jx
    >>> from jax.scipy.stats import poisson
    >>> options = {"kind": "expected", "support": "count"}
    >>> jx.fisher(lambda m, y: poisson.logpmf(y, m), 2.0, [1, 3, 6], **options).round(6)
    array([[1.5]])
    """
    check_choice("kind", kind, _KINDS)
    point = _flat_point(loglik, params, data, options, needs_outcomes=kind != "expected")
    return point.information(kind, np.eye(len(point.x))) / point.dispersion ** (1 + (kind == "opg"))


@float64
def natural_gradient(
    loglik: Callable, params: PyTree, data: Any, *, kind: str = "expected", **options: Any
) -> PyTree:
    """The step of Fisher scoring, inv(I) times the summed score, shaped like `params` (Amari, 1998).

    Add it to `params` to go uphill. `kind` chooses I as in `jx.fisher`. A fixed entry's step is 0.

    >>> import jaxest as jx
    >>> from jax.scipy.stats import poisson
    >>> step = jx.natural_gradient(lambda m, y: poisson.logpmf(y, m), 1.0, [1, 2, 3, 6], support="count")
    >>> print(f"{step:.6f}")
    2.000000
    """
    check_choice("kind", kind, _KINDS)
    setup = _set_up(loglik, params, data, options, needs_outcomes=True)
    point, root, factor = _whitened(setup, kind, needs_outcomes=True)
    return setup.parameters.layout.spread(-factor @ (evaluate(point.problem, point.x, root).gradient @ root))


@float64
def cramer_rao(loglik: Callable, params: PyTree, data: Any, **options: Any) -> Estimate:
    """`params` with the inverse expected information as their covariance: the Cramér-Rao bound.

    The data need no outcomes, so `.se` is what a planned design would give, and `.delta(fn)` is the bound for
    any function of the parameters. `freq_weights=` gives the number of runs at each design point. The options
    are those of `jx.score`.

    >>> import jaxest as jx
    >>> import numpyro.distributions as dist
    >>> options = {"response": "y", "freq_weights": "runs"}
    >>> bound = jx.cramer_rao(lambda p, row: dist.Bernoulli(p), 0.2, {"runs": [100]}, **options)
    >>> print(f"{bound.se:.4f}")
    0.0400
    """
    if options.get("prob_weights") is not None:
        raise ValueError(
            "prob_weights= gives a pseudo-likelihood, which has no such bound. Use freq_weights=."
        )
    setup = _set_up(loglik, params, data, options, needs_outcomes=False)
    parameters, factor = setup.parameters, _whitened(setup, "expected", needs_outcomes=False)[2]
    linear = Linearisation.regular(parameters.flat, factor)
    words = {"title": "Cramér-Rao bound", "errors": "from the inverse of the expected information"}
    return Estimate._of(State(parameters.layout, linear, Ranges(parameters.low, parameters.high), **words))  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _Point:
    problem: Problem
    x: Array
    law: Law | None
    sampling: Sampling
    dispersion: Array = 1.0

    @property
    def jacobian(self) -> Array:
        return through_chart(self.problem, self.x)[1]

    def nudged(self, high: Array) -> "_Point":
        """Some library derivatives are wrong at one exact point, such as a logit of 0. Steps just off it."""
        problem, x = self.problem, self.x
        if problem.piece_length and not transformed():  # only rough scales are needed
            problem = subsample(problem, problem.piece_length)
        outer = evaluate(problem, x, np.eye(len(x))).outer.diagonal()
        xp = namespace(x, outer)
        reach = xp.where((outer > 1e-30) & (outer < np.inf), outer / problem.total_weight, 1.0) ** -0.5
        shift = abs(generic_vector(len(x))) * (2e-15 * abs(x) + 1e-14 * xp.minimum(reach, 1.0))
        shift = xp.where(x + shift < high, shift, -shift)
        return dataclasses.replace(self, x=x + (jax.lax.stop_gradient(shift) if is_traced(shift) else shift))

    def information(self, kind: str, basis: Array) -> Array:
        if kind != "expected":
            found = evaluate(self.problem, self.x, basis)
            return found.hessian if kind == "observed" else found.outer
        if self.law is None:
            raise ValueError(f'The expected information {NO_LAW} Or pass kind="observed" or kind="opg".')
        evidence = ModelEvidence(self.problem, self.x, basis, self.law, self.sampling)
        evidence.stays_valid = self.problem.chart is not None or len(self.problem.lower) == len(self.x)
        return evidence.expected


def _flat_point(
    loglik: Callable | Fit, params: PyTree, data: Any, options: dict, *, needs_outcomes: bool
) -> _Point:
    """The problem in the flat parameters, and the point at which to differentiate it."""
    if not isinstance(loglik, Fit):
        setup = _set_up(loglik, params, data, options, needs_outcomes=needs_outcomes)
        point = _Point(
            dataclasses.replace(setup.problem, chart=None), setup.parameters.flat, setup.law, setup.sampling
        )
        return _checked(point.nudged(setup.parameters.high), setup, needs_outcomes)
    if params is not None or data is not None or options:
        raise TypeError("A Fit brings its own parameters, data and options. Pass it alone.")
    origin, source = loglik._require_origin("A score or an information matrix"), loglik._source
    if isinstance(source, Moments):
        raise ValueError("Moments have no log-likelihood, so no score or Fisher information. Use .influence.")
    problem, dispersion = dataclasses.replace(source.problem, chart=None), origin.evidence().dispersion
    return _Point(problem, loglik.flat, source.law, origin.sampling, dispersion).nudged(
        to_host(loglik._state.ranges.high)
    )


def _set_up(loglik: Callable, params: PyTree, data: Any, options: dict, *, needs_outcomes: bool) -> Setup:
    if params is None or data is None:
        raise TypeError("Pass the log-likelihood, the parameters and the data.")
    for name in options.keys() - set(_OPTIONS):
        raise TypeError(f"{name}= is not an option here. {suggestion(name, _OPTIONS)}")
    part, table = Part(loglik, terms.likelihood, **options), Table(data)
    if not needs_outcomes and (part.response is not None or table.is_one_array):
        given = table.raw.get("" if part.response is None else part.response)
        if given is None or (not given.traced and given.missing.all()):
            name, shape = (
                (part.response, (table.count_rows([]),)) if given is None else (given.name, given.shape)
            )
            table = table.with_columns({name: Column(name, np.zeros(shape))})
    return set_up([part], [table], params, as_start=False)


def _checked(point: _Point, setup: Setup, needs_outcomes: bool) -> _Point:
    found = row_terms(point.problem, point.x) if needs_outcomes else 0.0
    if not is_traced(found) and (rows := np.flatnonzero(~np.isfinite(found))).size:
        labels = setup.labels(setup.pieces[0])
        check_indices(point.problem, point.x, labels)
        raise ValueError(
            "The log-likelihood is not finite at these parameters, in "
            f"{rows_phrase(labels.positions(rows))}. Check that they are valid, and that the data are "
            "inside the model's support."
        )
    return point


def _whitened(setup: Setup, kind: str, *, needs_outcomes: bool) -> tuple[_Point, Array, Array]:
    """The point, and a root of the inverse information in its coordinates and in the flat parameters."""
    parameters = setup.parameters
    point = _Point(setup.problem, parameters.coordinates(parameters.flat), setup.law, setup.sampling)
    point, eye = _checked(point.nudged(setup.problem.upper), setup, needs_outcomes), np.eye(len(point.x))
    rough = point.information(kind, eye)
    xp = namespace(rough)
    # A second pass along whitened axes wins back the digits that collinear columns lose.
    root = inverse_root(rough + xp.diag(1e-12 * rough.diagonal())).T
    information = point.information(kind, root)
    if not is_traced(information) and not (
        np.isfinite(root).all() and np.linalg.eigvalsh(information)[0] > 1e-9
    ):
        raise ValueError(
            f"The {kind} information is not positive definite here, in "
            f"{quoted(_flat_along(setup, point, rough))}. Check that the data determine them, or hold one "
            "with jx.fixed."
        )
    root = root @ inverse_root(information).T
    return point, root, point.jacobian @ root


def _flat_along(setup: Setup, point: _Point, information: Array) -> list[str]:
    weakest = np.linalg.eigh(np.nan_to_num(equilibrated(information)[0]))[1][:, :1]
    moves = point.jacobian @ (weakest * (abs(weakest) > 1e-3))
    return [name for name, size in zip(setup.parameters.layout.names, norm(moves, axis=1)) if size > 0]
