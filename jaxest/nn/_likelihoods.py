"""The distribution of the targets given a network's outputs.

Each has whitened outputs r, such that a target's Fisher information is J'J for the Jacobian J of r. They
have one more axis than the targets, and their weights are held fixed under differentiation.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxest._arrays import Array, PyTree
from jaxest._inputs.wording import check_choice

Likelihood = str | Callable[[PyTree], Any]
DRAWS = 64


class Law(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """Of the independent targets."""

    @property
    def any_target(self) -> Array: ...

    def whitened(self, key: Array) -> Array: ...

    def log_prob(self, targets: Array) -> Array: ...

    def moments(self) -> tuple[Array, Array]:
        """The mean and the variance. A class is counted as a vector of zeros and a one."""


@dataclasses.dataclass(frozen=True)
class Categorical:
    logits: Array
    any_target = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.logits.shape[:-1]

    def whitened(self, key: Array) -> Array:
        p = jax.nn.softmax(stop_gradient(self.logits))
        logits = jnp.where(p == 0, 0, self.logits)  # a class may be ruled out with -inf
        return jnp.sqrt(p) * (logits - (p * logits).sum(-1, keepdims=True))

    def log_prob(self, targets: Array) -> Array:
        log_p = jax.nn.log_softmax(self.logits)
        if targets.shape != log_p.shape:
            targets = _shaped(targets, self.shape)[..., None] == jnp.arange(log_p.shape[-1])
        terms = jnp.where(targets != 0, targets.astype(log_p.dtype) * log_p, 0).sum(-1)
        return terms * jnp.where((targets != 0).any(-1), 1, jnp.nan)  # a label that is no class

    def moments(self) -> tuple[Array, Array]:
        p = jax.nn.softmax(self.logits)
        return p, p * (1 - p)


@dataclasses.dataclass(frozen=True)
class Bernoulli:
    logits: Array
    any_target = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.logits.shape

    def whitened(self, key: Array) -> Array:
        return (jnp.sqrt(stop_gradient(self.moments()[1])) * self.logits)[..., None]

    def log_prob(self, targets: Array) -> Array:
        y = _shaped(targets, self.shape).astype(self.logits.dtype)
        terms = (y - 1) * self.logits + jax.nn.log_sigmoid(self.logits)
        return terms * jnp.where((y >= 0) & (y <= 1), 1, jnp.nan)

    def moments(self) -> tuple[Array, Array]:
        p = jax.nn.sigmoid(self.logits)
        return p, p * jax.nn.sigmoid(-self.logits)


@dataclasses.dataclass(frozen=True)
class Gaussian:
    mean: Array
    any_target = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mean.shape

    def whitened(self, key: Array) -> Array:
        return self.mean[..., None]

    def log_prob(self, targets: Array) -> Array:
        """Without its constant, in whose rounding a small loss would be lost."""
        return -((_shaped(targets, self.shape).astype(self.mean.dtype) - self.mean) ** 2) / 2

    def moments(self) -> tuple[Array, Array]:
        return self.mean, jnp.ones_like(self.mean)


@dataclasses.dataclass(frozen=True)
class Distribution:
    """Any of NumPyro's."""

    own: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.own.batch_shape

    @property
    def any_target(self) -> Array:
        return self.own.support.feasible_like(jnp.zeros(self.own.event_shape))

    @property
    def is_estimated(self) -> bool:
        """Whether the information comes from draws.

        The others are normal, or natural exponential families.
        """
        import numpyro.distributions as dist

        natural = (
            dist.Poisson,
            dist.Exponential,
            dist.BernoulliProbs,
            dist.BinomialLogits,
            dist.BinomialProbs,
        )
        return not isinstance(self.own, (dist.Normal, *natural))

    def whitened(self, key: Array) -> Array:
        import numpyro.distributions as dist

        if self.is_estimated:
            draws = stop_gradient(self.own.sample(key, (DRAWS,)))
            return jnp.moveaxis(self.own.log_prob(draws), 0, -1) / DRAWS**0.5
        mean, variance = self.moments()
        moving = (
            [mean, jnp.broadcast_to(2**0.5 * self.own.scale, mean.shape)]
            if isinstance(self.own, dist.Normal)
            else [mean]
        )
        return jnp.stack(moving, -1) * stop_gradient(jnp.where(variance == 0, 0, variance**-0.5))[..., None]

    def log_prob(self, targets: Array) -> Array:
        targets = _shaped(targets, self.own.shape())
        return self.own.log_prob(targets) * jnp.where(self.own.support(targets), 1, jnp.nan)

    def moments(self) -> tuple[Array, Array]:
        return self.own.mean, self.own.variance


_NAMED: dict[str, Callable[[Array], Law]] = {
    "categorical": Categorical,
    "bernoulli": Bernoulli,
    "gaussian": Gaussian,
}


def check_likelihood(likelihood: Likelihood) -> None:
    if not callable(likelihood):
        check_choice("likelihood", likelihood, _NAMED)


def any_outputs(outputs: PyTree) -> Law:
    """A likelihood that reads every output, for when only the layers matter."""
    return Gaussian(jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(outputs)]))


def law_of(likelihood: Likelihood, outputs: PyTree) -> Law:
    if likelihood is any_outputs:
        return any_outputs(outputs)
    law = _from_numpyro(likelihood(outputs)) if callable(likelihood) else _named(likelihood, outputs)
    if isinstance(law, Categorical) and (law.logits.ndim < 2 or law.logits.shape[-1] < 2):
        raise ValueError(
            "A categorical likelihood needs a logit for each class on the last axis, but the outputs have "
            f'shape {law.logits.shape}. For one logit an example, use likelihood="bernoulli".'
        )
    if not law.shape:
        raise ValueError(
            "The outputs have no axis of examples. `apply` takes a batch, and gives an output for each."
        )
    return law


def _named(name: str, outputs: PyTree) -> Law:
    if not isinstance(outputs, jax.Array):
        raise TypeError(
            f"With likelihood={name!r}, `apply` must return one array, not a {type(outputs).__name__}. "
            "Return the logits or the means alone, or give likelihood= as a function from the outputs to "
            "a distribution."
        )
    return _NAMED[name](outputs)


def _from_numpyro(own: Any) -> Law:
    import numpyro.distributions as dist

    if not isinstance(own, dist.Distribution):
        raise TypeError(f"likelihood= must return a NumPyro distribution, not a {type(own).__name__}.")
    while isinstance(own, dist.Independent):
        own = own.base_dist
    if isinstance(own, dist.CategoricalLogits | dist.CategoricalProbs):
        return Categorical(own.logits)
    # NumPyro's own has a wrong derivative at a logit of 0.
    return Bernoulli(own.logits) if isinstance(own, dist.BernoulliLogits) else Distribution(own)


def _shaped(targets: Array, shape: tuple[int, ...]) -> Array:
    """A column is as good as a vector, but nothing is broadcast."""
    if [n for n in targets.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(f"The targets have shape {targets.shape}, but the outputs call for {shape}.")
    return targets.reshape(shape)
