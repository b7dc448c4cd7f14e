"""The log-likelihood of each outermost group, with its standard normal effects integrated out."""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxest._arrays import Array
from jaxest._inputs.layout import split
from jaxest._inputs.sampling import Clusters
from jaxest._solving.hierarchy import Curvature, Effects, Factor, Hierarchy, summed_by, taken_by
from jaxest._solving.problem import Columns
from jaxest._tracing.blocks import block_length
from jaxest._tracing.capture import Captured
from jaxest._tracing.fast_math import with_fast_math
from jaxest._tracing.modes import in_both_modes
from jaxest._tracing.taps import forward_tap_derivatives, tap_derivatives

_MOST_STEPS = 200


class Random(NamedTuple):
    """One grouping factor."""

    name: Any
    shape: tuple[int, ...]
    position: int
    """Of its effects among the model's columns."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class _Slots(NamedTuple):
    """The rows, dealt into chunks of one width that each lie in one innermost group."""

    flat: Array
    columns: Columns
    copies: Array
    places: Array | None


class _Search(NamedTuple):
    trial: Effects
    best: Effects
    lowest: Array
    promised: Array
    done: Array
    is_open: Array
    steps: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Marginal:
    row: Captured
    """Of the flat parameters and a row's columns, some of which are its effects."""
    hierarchy: Hierarchy
    groupings: tuple[Clusters, ...]
    """Each factor's, of the rows."""
    copies: Array
    members: Array
    """The rows in each slot, with the chunks on the last axis."""
    is_real: Array
    chunks: Clusters | None
    """Their innermost groups, unless each is one."""
    factors: tuple[Random, ...] = dataclasses.field(metadata={"static": True})
    """The chain's, from the outermost, and then the crossing ones."""
    nodes: int = dataclasses.field(metadata={"static": True})
    order: int = dataclasses.field(metadata={"static": True})
    """Derivatives are exact up to this one."""

    def __call__(self, flat: Array, *columns: Array) -> Array:
        # Giving the row both modes instead would nest explicit Jacobians four deep.
        fn = in_both_modes(_log_marginals, jax.jacfwd) if self.row.is_forward_only else _log_marginals
        return fn(self, flat, columns)

    def log_marginals(self, flat: Array, columns: Columns) -> Array:
        slots = self._slots(flat, columns)
        modes, found = self._modes(slots, self.order)
        value, _, curvature = self._derivatives(slots, modes)
        factor = Factor.of(self.hierarchy, curvature)
        if self.nodes > 1:
            total = self._quadrature(slots, modes, factor)
        else:
            own = jax.tree.map(lambda z, half: z**2 / 2 + half, modes, factor.half_log_determinants())
            total = -self.hierarchy.to_units(own, value)
        return total * jnp.where(found, 1.0, jnp.nan)

    def modes(self, flat: Array, columns: Columns) -> list[Array]:
        """For each factor, its groups by its scalars. They have a first derivative."""
        return self.by_factor(self._modes(self._slots(flat, columns), 1)[0])

    def factor_at_modes(self, flat: Array, columns: Columns) -> Factor:
        slots = self._slots(flat, columns)
        return Factor.of(self.hierarchy, self._derivatives(slots, self._modes(slots, 0)[0])[2])

    @property
    def nested(self) -> int:
        """How many factors the chain has."""
        return list(itertools.accumulate(f.size for f in self.factors)).index(len(self.hierarchy.parents)) + 1

    def by_factor(self, effects: Effects) -> list[Array]:
        links, nested = iter(effects.chain), self.nested
        found = [jnp.stack([next(links) for _ in range(own.size)], 1) for own in self.factors[:nested]]
        crossing = list(zip(self.factors, self.groupings))[nested:]
        blocks = (
            split(effects.dense, [own.size * grouping.size for own, grouping in crossing]) if crossing else []
        )
        return found + [block.reshape(-1, own.size) for block, (own, _) in zip(blocks, crossing)]

    def _slots(self, flat: Array, columns: Columns) -> _Slots:
        copies = jnp.where(self.is_real, jnp.asarray(self.copies)[self.members], 0.0)
        # A row that does not count may hold anything, so another stands in for it.
        is_counted = jnp.asarray(self.copies) != 0
        rows = jnp.where(is_counted[self.members], self.members, is_counted.argmax())
        places = self.hierarchy.places
        return _Slots(
            flat,
            tuple(jnp.asarray(column)[rows] for column in columns),
            copies,
            None if places is None else jnp.asarray(places)[:, rows],
        )

    def _over_slots(self, fn: Any, slots: _Slots, chain: list[Array], dense: Array | None) -> list[Array]:
        """`fn(term, scalars)` gives a list. Each part is weighted, and has the slots on its last two axes."""

        def one(chain: list[Array], crossing: list[Array], row: Columns) -> list[Array]:
            def term(scalars: list[Array]) -> Array:
                columns, rest = list(row), iter(scalars)
                for own in self.factors:
                    effect = (
                        jnp.stack([next(rest) for _ in range(own.size)]).reshape(own.shape)
                        if own.shape
                        else next(rest)
                    )
                    columns[own.position] = jnp.broadcast_to(effect, row[own.position].shape)
                return -(self.row.in_own_modes if self.row.is_forward_only else self.row)(
                    slots.flat, *columns
                )

            return fn(term, chain + crossing)

        by_chunk = [taken_by(self.chunks, values) for values in self.hierarchy.spread(chain)]
        crossing = [] if dense is None else list(dense[slots.places])
        parts = jax.vmap(jax.vmap(one), (None, 0, 0))(by_chunk, crossing, slots.columns)
        return [jnp.where(slots.copies != 0, slots.copies * part, 0.0) for part in parts]

    def _by_group(self, values: Array) -> Array:
        return summed_by(self.chunks, values.sum(0))

    def _derivatives(self, slots: _Slots, effects: Effects) -> tuple[Array, Effects, Curvature]:
        """Of minus the rows' log-likelihood, by innermost group."""
        derivatives = forward_tap_derivatives if self.row.is_forward_only else tap_derivatives
        value, *rest = self._over_slots(derivatives, slots, *effects)
        links, count = len(effects.chain), sum(own.size for own in self.factors)
        bends = dict(zip(itertools.combinations_with_replacement(range(count), 2), rest[count:]))
        slopes = [self._by_group(slope) for slope in rest[:links]]
        chain = {pair: self._by_group(bend) for pair, bend in bends.items() if pair[1] < links}
        if slots.places is None:
            return self._by_group(value), Effects(slopes, None), Curvature(chain, [], None)

        places, size, others = slots.places, self.hierarchy.dense_size, range(links, count)
        groups = taken_by(self.chunks, jnp.arange(self.hierarchy.innermost))
        blank = jnp.zeros((size, self.hierarchy.innermost))
        border = [
            blank.at[places, groups].add(jnp.stack([bends[a, b] for b in others])) for a in range(links)
        ]
        square = jnp.array([[bends[min(a, b), max(a, b)] for b in others] for a in others])
        dense = jnp.zeros((size, size)).at[places[:, None], places].add(square)
        slope = jnp.zeros(size).at[places].add(jnp.stack(rest[links:count]))
        return self._by_group(value), Effects(slopes, slope), Curvature(chain, border, dense)

    def _modes(self, slots: _Slots, order: int) -> tuple[Effects, Array]:
        """And for each unit, whether they were found.

        The search has no derivative. Each step after it, with the Hessian held, makes one more order exact.
        """
        modes, found = lax.stop_gradient(with_fast_math(Marginal._search)(*lax.stop_gradient((self, slots))))
        factor = None
        for _ in range(order):
            _, slopes, curvature = self._derivatives(slots, modes)
            factor = factor or Factor.of(self.hierarchy, lax.stop_gradient(curvature))
            modes = jax.tree.map(jnp.subtract, modes, factor.solve(slopes, modes)[0])
        return modes, found

    def _search(self, slots: _Slots) -> tuple[Effects, Array]:
        """Newton's method, in which each unit backtracks by itself."""
        hierarchy = self.hierarchy

        def pick(chosen: Array, first: Effects, second: Effects) -> Effects:
            return jax.tree.map(jnp.where, hierarchy.from_units(chosen), first, second)

        def length(effects: Effects) -> Array:
            return hierarchy.to_units(jax.tree.map(jnp.square, effects)) ** 0.5

        def advance(last: _Search) -> _Search:
            value, slopes, curvature = self._derivatives(slots, last.trial)
            value = hierarchy.to_units(jax.tree.map(lambda z: z**2 / 2, last.trial), value)
            factor = Factor.of(hierarchy, curvature, mend=True)
            step, gain = factor.solve(slopes, last.trial)
            # Near the mode the fall drowns in rounding.
            fell = (value <= last.lowest - last.promised / 10) | (last.promised < 1e-5)
            fell &= jnp.isfinite(value + gain)
            share: Array = 1.0
            if self.row.is_forward_only:  # far out, an adaptive ODE solver may never finish
                share = jnp.minimum(1, (1 + length(last.trial)) / length(step))
                step = jax.tree.map(jnp.multiply, hierarchy.from_units(share), step)
            ahead = jax.tree.map(jnp.subtract, last.trial, step)
            back = jax.tree.map(lambda best, trial: best + (trial - best) / 4, last.best, last.trial)
            done = last.done | (
                last.is_open & fell & (gain < 1e-10 + 1e-22 * abs(value)) & (factor.flaws == 0)
            )
            return _Search(
                trial=pick(last.is_open, pick(fell, ahead, back), last.trial),
                best=pick(fell, last.trial, last.best),
                lowest=jnp.where(fell, value, last.lowest),
                promised=jnp.where(fell, share * gain, last.promised / 4),
                done=done,
                is_open=last.is_open & ~done & (fell | (last.steps > 0)),
                steps=last.steps + 1,
            )

        # Some library derivatives are wrong at one exact point, such as a logit of 0.
        start = jax.tree.map(lambda z: z + 1e-9, hierarchy.zeros())
        zero = 0 * hierarchy.to_units(start)
        first = _Search(start, start, zero + jnp.inf, zero, zero > 0, zero == 0, 0)
        last = lax.while_loop(lambda state: state.is_open.any() & (state.steps < _MOST_STEPS), advance, first)
        return pick(last.done, last.trial, start), last.done

    def _quadrature(self, slots: _Slots, modes: Effects, factor: Factor) -> Array:
        """Adaptive Gauss-Hermite, link by link (Pinheiro and Chao, 2006). Each link has an axis of nodes."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(self.nodes)
        log_weights, links = np.log(weights / weights.sum()) + nodes**2 / 2, len(modes.chain)
        axes = [(1,) * link + (-1,) + (1,) * (links - link) for link in range(links)]
        moves = factor.backward(
            [nodes.reshape(axis) * pivot**-0.5 for axis, pivot in zip(axes, factor.pivots)]
        )
        points, grid = [z + move for z, move in zip(modes.chain, moves)], (self.nodes,) * links

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def rows_at(chain: list[Array]) -> Array:
            return -self._by_group(self._over_slots(lambda term, z: [term(z)], slots, chain, None)[0])

        listed = [jnp.broadcast_to(z, (*grid, z.shape[-1])).reshape(-1, z.shape[-1]) for z in points]
        is_small = self.nodes**links * slots.copies.size <= 4 * block_length(1)
        total = (jax.vmap(rows_at)(listed) if is_small else lax.map(rows_at, listed)).reshape(*grid, -1)
        for link in reversed(range(links)):
            own = log_weights.reshape(axes[link]) - (points[link] ** 2 + jnp.log(factor.pivots[link])) / 2
            total = self.hierarchy.up(link, jax.nn.logsumexp(total + own, link, keepdims=True))
        return total.ravel()


_log_marginals = jax.jit(Marginal.log_marginals)
