"""How a bootstrap makes its replicates and what its intervals need, for the schemes that reweight."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import jax
import numpy as np
from jax.tree_util import Partial

from jaxest._arrays import Array, namespace
from jaxest._inference.hac import HAC
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.wald import Ranges
from jaxest._modelling.functions import Map, pushed
from jaxest._resampling.intervals import acceleration
from jaxest._resampling.refits import Refits, by_token
from jaxest._resampling.runs import Replicator, run
from jaxest._resampling.schemes import Bayesian, Runs, Scheme, Wild
from jaxest._solving.verdict import CONVERGED
from jaxest._sources.origin import Linearised, Origin

_SMALL_STRATUM = 10


class Plan(Protocol):
    """`maps` lead from the plan's own values to those of `linear`."""

    @property
    def scheme(self) -> Scheme | None: ...

    @property
    def key(self) -> Array: ...

    def words(self) -> tuple[str, str, list[str]]:
        """Its name, what each replicate does, and notes."""

    def replicator(self, total: int) -> Replicator: ...

    def check(self, refits: Refits) -> None:
        """Raises if the replicates show that the call was a mistake."""

    def accelerations(self, linear: Linearisation, maps: Sequence[Map]) -> Array: ...

    def errors(self, linear: Linearisation, maps: Sequence[Map], refits: Refits) -> tuple[Array, Array]:
        """The estimate's standard errors and each replicate's, all of one kind."""


@dataclasses.dataclass(frozen=True)
class Reweighting:
    origin: Origin
    scheme: Scheme

    @property
    def key(self) -> Array:
        return self.scheme.key

    def words(self) -> tuple[str, str, list[str]]:
        name, sentence, notes = scheme_words(self.scheme)
        if (
            isinstance(self.origin.covariance, HAC)
            and not isinstance(self.scheme, Runs)
            and self.scheme.units.groups is None
        ):
            notes.append(
                "This scheme takes the rows as independent, which the HAC errors do not. Use jx.Blocks."
            )
        return name, sentence, notes

    def replicator(self, total: int) -> Replicator:
        return self.origin.replicator(self.scheme)

    def check(self, refits: Refits) -> None:
        pass

    def accelerations(self, linear: Linearisation, maps: Sequence[Map]) -> Array:
        # Dirichlet weights have all the skewness that BCa would add, and signs have none to go by.
        if isinstance(self.scheme, Bayesian | Wild):
            return 0 * linear.se
        return skews(*self.scheme.independent(self.origin.evidence().scores), linear)

    def errors(self, linear: Linearisation, maps: Sequence[Map], refits: Refits) -> tuple[Array, Array]:
        own = _errors(self.scheme.meat(self.origin.evidence().scores), linear.factor)
        each = by_token(
            Partial(_replicate_errors, self._lineariser(), maps), self.scheme, 8 * linear.factor.shape[1]
        )

        def make(numbers: Array) -> Array:
            return each.make(numbers, refits_at(refits, numbers))

        return own, run(each._replace(make=make), range(len(refits.flat)))

    def _lineariser(self) -> Partial:
        return self.origin.lineariser()


@dataclasses.dataclass(frozen=True)
class Perturbing(Reweighting):
    """The wild bootstrap of the scores (Kline and Santos, 2012), around the estimate's own values."""

    scheme: Wild
    linear: Linearisation
    ranges: Ranges
    """A value with a range moves on the scale of its Wald interval."""

    def replicator(self, total: int) -> Replicator:
        sums = self.scheme.independent(self.origin.evidence().scores)[0]
        return by_token(Partial(_perturbed, self.ranges, self.linear.flat, self._linked, sums), self.scheme)

    def _lineariser(self) -> Partial:
        return Partial(_unmoved, self.ranges, self.origin.evidence().scores, self._linked)

    @property
    def _linked(self) -> Array:
        return self.linear.factor * self.ranges.slope(self.linear.flat)[:, None]


def _perturbed(ranges: Ranges, flat: Array, factor: Array, sums: Array, scheme: Wild, token: Array) -> Refits:
    return Refits(
        ranges.unlink(ranges.link(flat) + factor @ (scheme.multipliers(token) @ sums)), np.int64(CONVERGED)
    )


def _unmoved(ranges: Ranges, scores: Array, factor: Array, weights: Array, refit: Refits) -> Linearised:
    return scores, factor / ranges.slope(refit.flat)[:, None]


def _replicate_errors(
    linearise: Partial, maps: Sequence[Map], scheme: Scheme, token: Array, refit: Refits
) -> Array:
    scores, factor = linearise(scheme.weights(token).astype(float), refit)
    return _errors(scheme.meat(scores, token), pushed(maps, refit.flat, factor))


def _errors(meat: Array, factor: Array) -> Array:
    return abs(((factor @ meat) * factor).sum(1)) ** 0.5


def refits_at(refits: Refits, numbers: Array) -> Refits:
    return jax.tree.map(lambda rows: rows[numbers], refits)


def skews(scores: Array, copies: Array, linear: Linearisation) -> Array:
    """BCa's accelerations, without forming every value's influence at once."""
    step, xp = max(1, 2**24 // len(scores)), namespace(scores, linear)
    found = [
        acceleration(scores @ linear.factor[i : i + step].T, copies)
        for i in range(0, len(linear.factor), step)
    ]
    return xp.where(linear.barred, np.nan, xp.concatenate(found))


def scheme_words(scheme: Scheme) -> tuple[str, str, list[str]]:
    units, notes = scheme.units, []
    sentence = scheme.manner().format(f"{units.own.sum():,.0f} {units.noun}")
    if units.strata is not None:
        sentence += f", within {units.strata.size:,} strata of {units.strata.name}"
        if (size := units.own.sum() / units.strata.size) < _SMALL_STRATUM and scheme.name != "Jackknife":
            notes.append(
                f"With {size:.3g} units in a stratum, the replicates' variance is only about "
                f'{1 - 1 / size:.0%} of the estimate\'s. Studentized intervals and scheme="jackknife" allow '
                "for that."
            )
    return scheme.name, sentence, notes
