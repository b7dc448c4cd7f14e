"""A normal posterior about a trained network, with the Fisher information as its precision."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._inputs.wording import check_count, check_size
from jaxest._report.report import Report
from jaxest._resampling.seeds import key_from
from jaxest._results.result import Result
from jaxest.nn._batches import batches_of, networks
from jaxest.nn._examples import quadratic_forms
from jaxest.nn._fisher import accumulated, check_options
from jaxest.nn._likelihoods import Likelihood
from jaxest.nn._network import Model
from jaxest.nn._operators import BlockFisher
from jaxest.nn._predictive import Predictive, by_example, predictive


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Laplace(Result):
    """The posterior N(params, inv(n F + prior_precision I)). See `laplace`."""

    params: PyTree
    fisher: BlockFisher
    loglik: float
    prior_precision: float
    log_evidence: float
    effective_parameters: float
    """How many directions the data determine, rather than the prior."""
    _model: Model

    def _variances(self) -> list[Array]:
        return [
            1 / (self.fisher.examples * eigen.values + self.prior_precision) for eigen in self.fisher._eigens
        ]

    @property
    def se(self) -> PyTree:
        """Each parameter's posterior standard deviation."""
        n = self.fisher.examples
        variances = self.fisher._inverse_diagonal(self.prior_precision / n)
        return self.fisher._layout.parameters.build([jnp.sqrt(leaf / n) for leaf in variances], cast=False)

    def sample(self, draws: int, seed: Any = 0) -> PyTree:
        """Parameters from the posterior, with the draws on a new first axis."""
        check_count("draws", draws)
        parameters = self.fisher._layout.parameters
        keys = jax.random.split(key_from(seed), draws)
        return parameters.build(
            _drawn(self.fisher, self._variances(), parameters.read(self.params, "params"), keys)
        )

    def predict(
        self, inputs: PyTree, *, context: Any = None, batch_size: int | None = None, seed: Any = 0
    ) -> Predictive:
        """For new inputs, by the network linearised in its parameters (Immer, Korzepa and Bauer, 2021).

        `context` replaces the one that `laplace` was given.
        """
        model = dataclasses.replace(self._model, whiten=by_example)
        model = model if context is None else dataclasses.replace(model, context=context)
        layout, key = self.fisher._layout, key_from(seed)
        leaves = layout.parameters.read(self.params, "params")
        bases = [eigen[:2] for eigen in self.fisher._eigens]
        variances, parts = self._variances(), []
        for batch in networks(
            model, self.params, batches_of(inputs, None, None, batch_size), key, singly=True
        ):
            covariance = quadratic_forms(batch, layout, leaves, bases, variances)
            parts.append(predictive(batch.whole, leaves, model.likelihood, covariance, key))
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)

    def _marker(self) -> float:
        return self.log_evidence

    def _report(self) -> Report:
        parameters, described = self.fisher._layout.parameters, self.fisher._report()
        facts = [
            *described.facts[:3],
            ("Prior", f"normal about 0, with precision {self.prior_precision:.4g}"),
            ("Parameters", f"{parameters.size:,}, or {self.effective_parameters:,.1f} in effect"),
            ("Log evidence", f"{self.log_evidence:.2f} (log-likelihood {self.loglik:.2f})"),
        ]
        columns = {
            name: [f"{float(jnp.mean(leaf**2)) ** 0.5:.3g}" for leaf in parameters.read(tree, name)]
            for name, tree in (("rms value", self.params), ("rms std. error", self.se))
        }
        return Report("Laplace posterior", facts, parameters.names, columns, described.notes)


def laplace(
    apply: Callable,
    params: PyTree,
    inputs: PyTree,
    targets: Any,
    *,
    likelihood: Likelihood,
    structure: str = "kfac",
    prior_precision: float | None = None,
    mask: Any = None,
    context: Any = None,
    batch_size: int | None = None,
    samples: int | str | None = None,
    seed: Any = 0,
) -> Laplace:
    """The Laplace approximation to the posterior of a network that was trained to `params` (MacKay, 1992).

    The prior is normal about 0. The log evidence is loglik - d |params|²/2 - log det(I + n F / d)/2, for the
    prior precision d. The other options are those of `fisher`.

    Args:
        prior_precision: By default the one that makes the evidence largest. Training on the mean loss with
            `l2` amounts to n times l2.

    >>> import jax.numpy as jnp, jaxest as jx
    >>> x, y = jnp.ones((3, 1)), jnp.array([1.0, 1.0, 2.0])
    >>> options = {"likelihood": "gaussian", "prior_precision": 1}
    >>> posterior = jx.nn.laplace(lambda w, x: x @ w, jnp.ones(1), x, y, **options)
    >>> posterior.predict(jnp.array([[2.0]])).se.round(3).tolist()
    [1.0]
    """
    check_options(structure, samples)
    if targets is None:
        raise TypeError("The evidence needs the targets that the network was trained on.")
    if prior_precision is not None:
        check_size("prior_precision", prior_precision, may_be_zero=False)
    model, given = Model(apply, likelihood, context), batches_of(inputs, targets, mask, batch_size)
    fisher, tally = accumulated(model, params, given, structure, samples, seed)
    blocks = fisher._in_blocks()
    loglik = (
        -float(tally.loss) - (likelihood == "gaussian") * float(tally.targets) * math.log(2 * math.pi) / 2
    )
    values = float(tally.examples) * np.concatenate(
        [np.ravel(eigen.values) for eigen in blocks._eigens], dtype=float
    )
    squares = sum(
        np.square(leaf, dtype=float).sum() for leaf in blocks._layout.parameters.read(params, "params")
    )
    precision = _best_precision(values, squares) if prior_precision is None else float(prior_precision)
    evidence = loglik - (precision * squares + np.log1p(values / precision).sum()) / 2
    return Laplace(params, blocks, loglik, precision, float(evidence), _determined(values, precision), model)


def _determined(values: Array, precision: float) -> float:
    return float((values / (values + precision)).sum())


def _best_precision(values: Array, squares: float) -> float:
    """The evidence is flat where precision times squares is the effective number of parameters."""
    from scipy.optimize import brentq

    if not (squares > 0 and values.any()):
        raise ValueError(
            "No prior precision is best where all the parameters, or all their information, are 0. Pass "
            "prior_precision=."
        )
    most = math.log(len(values) / squares)
    return math.exp(
        brentq(lambda t: math.exp(t) * squares - _determined(values, math.exp(t)), most - 200, most + 1)
    )


@jax.jit
def _drawn(fisher: BlockFisher, variances: list[Array], leaves: list[Array], keys: Array) -> list[Array]:
    def draw(key: Array) -> list[Array]:
        noises = [
            eigen.weigh(jax.random.normal(own, variance.shape, variance.dtype), jnp.sqrt(variance))
            for eigen, variance, own in zip(fisher._eigens, variances, jax.random.split(key, len(variances)))
        ]
        return [leaf + noise for leaf, noise in zip(leaves, fisher._layout.put(noises))]

    return jax.vmap(draw)(keys)
