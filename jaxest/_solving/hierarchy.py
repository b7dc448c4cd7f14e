"""How random effects hang together, and the factor of their Hessian, at a cost linear in the groups.

Nested factors form a chain. Each scalar effect is one link of it, with a value for each of its groups on the
last axis, outermost first. Eliminating from the innermost outwards fills in nothing. Factors that cross the
chain share one dense block, which is eliminated last.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxest._arrays import Array
from jaxest._inputs.sampling import Clusters


class Effects(NamedTuple):
    """A number for each effect."""

    chain: list[Array]
    dense: Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Hierarchy:
    parents: tuple[Clusters | None, ...]
    """For each link, its groups' groups in the link before. None if they are the same."""
    places: Array | None
    """For each scalar of a crossing factor and each row, its place in the dense block."""
    innermost: int = dataclasses.field(metadata={"static": True})
    """How many groups the last link has."""
    dense_size: int = dataclasses.field(metadata={"static": True})

    def zeros(self) -> Effects:
        sizes = [self.innermost]
        for parent in self.parents[:0:-1]:
            sizes.insert(0, sizes[0] if parent is None else parent.size)
        return Effects(
            [jnp.zeros(size) for size in sizes], jnp.zeros(self.dense_size) if self.dense_size else None
        )

    def up(self, link: int, values: Array) -> Array:
        """Sums over the groups of the link before."""
        return summed_by(self.parents[link], values)

    def down(self, link: int, values: Sequence[Array]) -> list[Array]:
        """From the groups of the link before."""
        return [taken_by(self.parents[link], value) for value in values]

    def spread(self, chain: Sequence[Array]) -> list[Array]:
        """Each link's values for the innermost groups."""
        values: list[Array] = []
        for link, own in enumerate(chain):
            values = [*self.down(link, values), own]
        return values

    def to_units(self, effects: Effects, innermost: Array = 0.0) -> Array:
        """Sums over each outermost group, or over everything if there is a dense block."""
        for link in reversed(range(len(self.parents))):
            innermost = self.up(link, innermost + effects.chain[link])
        return innermost if effects.dense is None else (innermost.sum() + effects.dense.sum())[None]

    def from_units(self, values: Array) -> Effects:
        if self.dense_size:
            return Effects([values] * len(self.parents), values)
        chain = [values]
        for link in range(1, len(self.parents)):
            chain += self.down(link, chain[-1:])
        return Effects(chain, None)


def summed_by(grouping: Clusters | None, values: Array) -> Array:
    if grouping is None:
        return values
    totals = jnp.zeros((*values.shape[:-1], grouping.size))
    return totals.at[..., grouping.codes].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def taken_by(grouping: Clusters | None, values: Array) -> Array:
    if grouping is None:
        return values
    return values.at[..., grouping.codes].get(mode="promise_in_bounds", wrap_negative_indices=False)


class Curvature(NamedTuple):
    """Minus the Hessian of the rows' log-likelihood in the effects."""

    chain: dict[tuple[int, int], Array]
    """For links a <= b, by innermost group."""
    border: list[Array]
    """Between the dense block, on the first axis, and each link."""
    dense: Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factor:
    """L D L' of the curvature plus the identity. Where that is not definite, of a matrix that is."""

    hierarchy: Hierarchy
    pivots: list[Array]
    ratios: list[list[Array]]
    """Each link's entries of L, for the links before it."""
    border: list[Array]
    root: Array | None
    """The Cholesky factor of what is left of the dense block."""
    flaws: Array
    """For each unit, how many pivots were not positive."""

    @classmethod
    def of(cls, hierarchy: Hierarchy, curvature: Curvature, *, mend: bool = False) -> "Factor":
        """Unless it is to `mend` them, a flawed unit's pivots stay as they are."""
        rest, pivots, ratios, flaws = curvature.chain, list[Array](), list[list[Array]](), list[Array]()
        for c in reversed(range(len(hierarchy.parents))):
            pivot = 1 + rest[c, c]
            flaws.insert(0, 1.0 * ~(pivot > 0))
            pivots.insert(0, jnp.where(pivot > 0, pivot, 1 - pivot) if mend else pivot)
            ratios.insert(0, [rest[a, c] / pivots[0] for a in range(c)])
            rest = {
                (a, b): hierarchy.up(c, v - ratios[0][a] * rest[b, c]) for (a, b), v in rest.items() if b < c
            }
        factor = cls(hierarchy, pivots, ratios, [], None, None)
        if curvature.dense is None:
            return dataclasses.replace(factor, flaws=hierarchy.to_units(Effects(flaws, None)))

        border, eye = factor._forward(curvature.border, [0.0] * len(pivots)), jnp.eye(hierarchy.dense_size)
        left = eye + curvature.dense - sum((own / pivot) @ own.T for own, pivot in zip(border, pivots))
        root = jnp.linalg.cholesky(left)
        is_flawed = ~jnp.isfinite(root.diagonal()).all()
        if mend:  # by making it diagonally dominant
            shift = 1 + (abs(left).sum(1) - 2 * left.diagonal()).max()
            root = jax.lax.cond(is_flawed, lambda: jnp.linalg.cholesky(left + shift * eye), lambda: root)
        return dataclasses.replace(
            factor, border=border, root=root, flaws=hierarchy.to_units(Effects(flaws, 1.0 * is_flawed))
        )

    def half_log_determinants(self) -> Effects:
        dense = None if self.root is None else jnp.log(self.root.diagonal())
        return Effects([jnp.log(pivot) / 2 for pivot in self.pivots], dense)

    def solve(self, by_innermost: Effects, own: Effects) -> tuple[Effects, Array]:
        """The inverse times a sum of two parts, and for each unit the product of that with the sum."""
        forward, squares, dense = self._forward(by_innermost.chain, own.chain), None, None
        scaled = [value / pivot for value, pivot in zip(forward, self.pivots)]
        products = [a * b for a, b in zip(forward, scaled)]
        if self.root is not None:
            left = by_innermost.dense + own.dense - sum(map(jnp.dot, self.border, scaled))  # type: ignore[operator]
            half = solve_triangular(self.root, left, lower=True)
            squares, dense = half**2, solve_triangular(self.root, half, lower=True, trans=1)
            scaled = [
                value - dense @ edge / pivot for value, edge, pivot in zip(scaled, self.border, self.pivots)
            ]
        return Effects(self.backward(scaled), dense), self.hierarchy.to_units(Effects(products, squares))

    def _forward(self, by_innermost: Sequence[Array], own: Sequence[Array]) -> list[Array]:
        found: list[Array] = []
        for c in reversed(range(len(self.pivots))):
            found.insert(0, by_innermost[c] + own[c])
            by_innermost = [
                self.hierarchy.up(c, v - ratio * found[0]) for v, ratio in zip(by_innermost, self.ratios[c])
            ]
        return found

    def backward(self, chain: Sequence[Array]) -> list[Array]:
        """inv(L') times values, which broadcast over their leading axes."""
        found, above = [], list[Array]()
        for link, (own, ratios) in enumerate(zip(chain, self.ratios)):
            above = self.hierarchy.down(link, above)
            found.append(own - sum(ratio * value for ratio, value in zip(ratios, above)))
            above.append(found[-1])
        return found

    def variance(self, groups: Sequence[Array], chain: Sequence[Array], places: Array, dense: Array) -> Array:
        """Of a combination of effects: one in each link, of these nested `groups`, and some in the block."""
        total, left = 0.0, None if self.root is None else jnp.zeros(len(self.root)).at[places].add(dense)
        for c in reversed(range(len(self.pivots))):
            group, own = groups[c], chain[c]
            total += own**2 / self.pivots[c][group]
            left = None if left is None else left - self.border[c][:, group] * own / self.pivots[c][group]
            chain = [value - ratio[group] * own for value, ratio in zip(chain, self.ratios[c])]
        if self.root is None or left is None:
            return total
        return total + (solve_triangular(self.root, left, lower=True) ** 2).sum()
