"""The distribution of the response given a row, for expected information and for simulation."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxest._arrays import Array, PyTree
from jaxest._inference.supports import Interval, Rule, Support, probabilities
from jaxest._solving.problem import Columns, Problem, along
from jaxest._tracing.capture import Captured

MASS_TOLERANCE = 1e-6


class Law(Protocol):
    """Each method is for one row. `x` and the basis are in the solver's coordinates."""

    @property
    def position(self) -> int:
        """Of the response among the problem's columns."""

    def information(self, problem: Problem, x: Array, basis: Array, row: Columns) -> tuple[Array, Array]:
        """The expected information, and the total probability that was found."""

    def draw(self, problem: Problem, x: Array, row: Columns, key: Array) -> tuple[Array, Array]:
        """A response, and the total probability that was found."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Distribution:
    """The NumPyro distribution that a model returns, rebuilt from the model's arguments."""

    arrays: Captured
    """Gives its traced leaves, flattened and joined."""
    structure: Any = dataclasses.field(metadata={"static": True})
    leaves: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    """A shape and type for each traced leaf, and the others as they are."""

    def __call__(self, flat: Array, row: Columns) -> Any:
        rest, leaves = self.arrays(flat, *row), []
        for leaf in self.leaves:
            if isinstance(leaf, jax.ShapeDtypeStruct):
                leaf, rest = rest[: leaf.size].reshape(leaf.shape).astype(leaf.dtype), rest[leaf.size :]
            leaves.append(leaf)
        return self.structure.unflatten(leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Density:
    """One number a row, whose log density is the model's own term."""

    position: int = dataclasses.field(metadata={"static": True})
    support: Support = dataclasses.field(metadata={"static": True})
    distribution: Distribution | None

    def term(self, problem: Problem, x: Array, row: Columns, y: Array) -> Array:
        i = self.position
        return problem.model(problem.flat(x), *row[:i], y.astype(row[i].dtype), *row[i + 1 :])

    def _rule(self, problem: Problem, x: Array, row: Columns) -> tuple[Rule, Callable]:
        """The coarsest rule whose total is one, or has stopped changing, and its chunks' probabilities."""
        frozen = lax.stop_gradient((problem, x, row))

        def log_density(y: Array) -> Array:
            return self.term(*frozen, y)

        hint = jnp.nan_to_num(frozen[2][self.position].astype(float))

        def rule(fineness: Array) -> tuple[Rule, Callable]:
            found = self.support.rule(log_density, hint, fineness)
            return found, lambda i: probabilities(log_density, *found.chunk(i))

        def refine(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            fineness, mass, _ = state
            found, masses = rule(fineness + 1)
            return (
                fineness + 1,
                lax.fori_loop(0, found.least, lambda i, sum: sum + masses(i).sum(), 0.0),
                mass,
            )

        def is_coarse(state: tuple[Array, Array, Array]) -> Array:
            fineness, mass, before = state
            return (
                ~(abs(mass - 1) < 1e-11)
                & ~(abs(mass - before) < 1e-13)
                & (fineness < self.support.refinements)
            )

        return rule(
            lax.while_loop(is_coarse, refine, (-1, np.nan, np.nan))[0] if self.support.refinements else 0
        )

    def expectation(self, problem: Problem, x: Array, row: Columns, fn: Callable) -> tuple[Array, Array]:
        """The mean of v v' for the vector v = fn(y), and the total probability."""
        rule, masses = self._rule(problem, x, row)

        def add(state: tuple) -> tuple:
            i, total, mass, _ = state
            chunk = masses(i)
            values = jnp.where(chunk[:, None] > 1e-200, jax.vmap(fn)(rule.chunk(i)[0]), 0.0)
            return i + 1, total + (values.T * chunk) @ values, mass + chunk.sum(), chunk[-1]

        def is_open(state: tuple) -> Array:
            i, _, mass, last = state
            return (i < rule.least) | ((i < rule.most) & ((mass < 1 - 1e-8) | (last > 1e-18)) & (mass < 1e6))

        (size,) = jax.eval_shape(fn, jnp.zeros(())).shape
        return lax.while_loop(is_open, add, (0, jnp.zeros((size, size)), 0.0, 0.0))[1:3]

    def information(self, problem: Problem, x: Array, basis: Array, row: Columns) -> tuple[Array, Array]:
        moments, mass = self.score_moments(problem, x, basis, row)
        return moments[1:], mass

    def score_moments(self, problem: Problem, x: Array, basis: Array, row: Columns) -> tuple[Array, Array]:
        """The score's mean above its second moments, and the total probability."""
        if (
            self.distribution is not None
            and type(self.distribution(problem.flat(x), row)).__name__.startswith("Beta")
            and self.support == Interval(0.0, 1.0)
        ):
            # Floats are too coarse below 1 for the quadrature of a pole there.
            exact = Multivariate(self.position, self.distribution).information(problem, x, basis, row)[0]
            return jnp.pad(exact, ((1, 0), (0, 0))), 1.0

        def indicators(y: Array) -> Array:
            term, score = along(lambda x: self.term(problem, x, row, y), x, basis)
            # The factor is one. It gives the probabilities, which are held, their derivatives.
            return jnp.append(1.0, score) * jnp.exp((term - lax.stop_gradient(term)) / 2)

        moments, mass = self.expectation(problem, x, row, indicators)
        return moments[:, 1:], mass

    def draw(self, problem: Problem, x: Array, row: Columns, key: Array) -> tuple[Array, Array]:
        if self.distribution is not None and not _holds_binomial(
            own := self.distribution(problem.flat(x), row)
        ):
            return own.sample(key).astype(float), 1.0
        rule, masses = self._rule(problem, x, row)
        mass = self.expectation(problem, x, row, lambda y: jnp.zeros(0))[1]

        def skip(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            i, left, here = state
            return i + 1, left - here, masses(i + 1).sum()

        first = (
            jnp.zeros((), int),
            jax.random.uniform(key) * mass * (1 - 1e-15),
            masses(jnp.zeros((), int)).sum(),
        )
        i, left, _ = lax.while_loop(
            lambda state: (state[2] < state[1]) & (state[0] < rule.most - 1), skip, first
        )
        return rule.quantile(i, left), mass


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Multivariate:
    """Several numbers a row. The information is the Hessian of the Kullback-Leibler divergence."""

    position: int = dataclasses.field(metadata={"static": True})
    distribution: Distribution

    def information(self, problem: Problem, x: Array, basis: Array, row: Columns) -> tuple[Array, Array]:
        truth = self.distribution(problem.flat(x), row)
        return second_derivatives(
            lambda x: _divergence(truth, self.distribution(problem.flat(x), row)), x, basis
        ), 1.0

    def draw(self, problem: Problem, x: Array, row: Columns, key: Array) -> tuple[Array, Array]:
        return self.distribution(problem.flat(x), row).sample(key).astype(float), 1.0


def holds(distribution: Any, kinds: Any) -> bool:
    """Whether a NumPyro distribution is of one of these classes, or wraps one that is."""
    nodes = jax.tree.leaves(distribution, lambda node: isinstance(node, kinds))
    return any(isinstance(node, kinds) for node in nodes)


def _holds_binomial(distribution: Any) -> bool:
    """NumPyro's sampler fails on a count held as a float, and is slightly biased from a mean of 10."""
    from numpyro.distributions import BetaBinomial, BinomialLogits, BinomialProbs

    return holds(distribution, (BinomialProbs, BinomialLogits, BetaBinomial))


def _divergence(truth: Any, other: Any) -> Array:
    from numpyro import distributions

    if isinstance(truth, distributions.MultinomialProbs | distributions.MultinomialLogits):
        return -(truth.mean * jnp.log(other.probs)).sum()
    if isinstance(truth, distributions.Beta):  # NumPyro's own has wrong second derivatives at a = b
        pairs = (jnp.stack([law.concentration1, law.concentration0], -1) for law in (truth, other))
        truth, other = (distributions.Dirichlet(pair, validate_args=False) for pair in pairs)
    try:
        return distributions.kl_divergence(truth, other).sum()
    except NotImplementedError as error:
        raise ValueError(
            f"There is no expected information for {type(truth).__name__} with several numbers a row, "
            'since NumPyro has no Kullback-Leibler divergence for it. Use the kind "observed" or "opg".'
        ) from error


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gaussian:
    """Least squares: the residual is normal, with a variance that the information leaves out."""

    position: int = dataclasses.field(metadata={"static": True})
    variance: Array

    def information(self, problem: Problem, x: Array, basis: Array, row: Columns) -> tuple[Array, Array]:
        slopes = along(lambda x: problem.residual(problem.flat(x), *row), x, basis)[1]  # type: ignore[misc]
        return slopes.T[..., :, None] * slopes.T[..., None, :], 1.0

    def draw(self, problem: Problem, x: Array, row: Columns, key: Array) -> tuple[Array, Array]:
        i = self.position

        def residual(y: Array) -> Array:
            return problem.residual(problem.flat(x), *row[:i], y, *row[i + 1 :])  # type: ignore[misc]

        now, precision = jax.value_and_grad(residual)(row[i])
        return row[i] + (self.variance**0.5 * jax.random.normal(key) - now) / precision, 1.0


def second_derivatives(fn: Callable[[Array], PyTree], x: Array, basis: Array) -> Array:
    """Along the basis, on two new first axes."""
    return along(lambda x: along(fn, x, basis)[1], x, basis)[1]
