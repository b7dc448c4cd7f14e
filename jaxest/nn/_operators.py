"""The Fisher information as an operator on parameter pytrees."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxest._arrays import EPS, Array, PyTree, is_traced
from jaxest._inputs.wording import check_size
from jaxest._report.report import Report
from jaxest._results.result import Result
from jaxest.nn._blocks import Layout, as_one_block
from jaxest.nn._compiling import compiled
from jaxest.nn._examples import Examples, diagonals_in
from jaxest.nn._factors import Factors
from jaxest.nn._network import Network
from jaxest.nn._stacks import diagonal, each_matrix, einsum, times
from jaxest.nn._table import Layers
from jaxest.nn._trees import conjugate_gradients, inner, plus, stacked, summed

LARGEST_DENSE = 10_000
_LARGEST_DIRECT_SOLVE = 1000


class Eigen(NamedTuple):
    """A block's eigenvectors are products of the inputs' and the outputs'. None is the identity."""

    inputs: Array | None
    outputs: Array | None
    values: Array

    def weigh(self, matrices: Array, weights: Array) -> Array:
        """The product with the operator that has these eigenvectors, and `weights` as its eigenvalues."""
        left, right = jax.tree.map(jnp.matrix_transpose, self[:2])
        return times(left, weights * times(self.inputs, matrices, self.outputs), right)

    def diagonal(self, weights: Array) -> Array:
        left, right = jax.tree.map(lambda vectors: vectors.mT**2, self[:2])
        return times(left, weights, right)

    def inverses(self, damping: Array) -> Array:
        """Without damping, an eigenvalue that is zero to rounding is left out, as in a pseudo-inverse."""
        is_rounded = self.inputs is not None or self.outputs is not None
        rounding = (10 * jnp.finfo(self.values.dtype).eps) ** 2 * self.values.max((1, 2), keepdims=True)
        is_zero = self.values + damping <= is_rounded * (damping == 0) * rounding
        return jnp.where(is_zero, 0, 1 / (self.values + damping))


def diagonalised(factor: Array) -> tuple[Array | None, Array]:
    """The eigenvectors and the eigenvalues, in rising order, of a factor that is not already diagonal."""
    if factor.ndim == 2:
        return None, factor
    # In single precision, one input in large units would drown the eigenvalues of all the others.
    with jax.enable_x64(True):
        values, vectors = (a.astype(factor.dtype) for a in each_matrix(jnp.linalg.eigh, factor.astype(float)))
    # Left in, the rounding error of a zero would be multiplied by the other factor's largest.
    entries = (
        jnp.finfo(factor.dtype).eps
        * factor.shape[1] ** 0.5
        * einsum("si,sik->sk", diagonal(factor), vectors**2)
    )
    return vectors, jnp.where(values <= 4 * (entries + EPS * values[:, -1:]), 0, values)


@jax.jit
def eigen_of(factors: Factors) -> Eigen:
    (inputs, a), (outputs, g) = map(diagonalised, factors)
    return Eigen(inputs, outputs, a[:, :, None] * g[:, None, :])


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fisher(Result):
    """A network's Fisher information per example.

    It is a pytree, and works under `jit`, `vmap` and `grad`.
    """

    examples: Array
    """How many it is the mean of."""
    _layout: Layout = dataclasses.field(metadata={"static": True})
    structure: str = dataclasses.field(metadata={"static": True})
    _method: str = dataclasses.field(metadata={"static": True})

    @abc.abstractmethod
    def _times(self, leaves: list[Array]) -> list[Array]: ...

    @abc.abstractmethod
    def _solved(self, leaves: list[Array], damping: Array) -> list[Array]: ...

    @abc.abstractmethod
    def _diagonal(self) -> list[Array]: ...

    @abc.abstractmethod
    def _in_blocks(self) -> "BlockFisher": ...

    def matvec(self, v: PyTree) -> PyTree:
        """F v, for a pytree that is shaped like the parameters."""
        parameters = self._layout.parameters
        return parameters.build(self._times(parameters.read(v, "v")), cast=False)

    def solve(self, v: PyTree, damping: float) -> PyTree:
        """inv(F + damping I) v. With no damping, a singular F gives the shortest solution."""
        check_size("damping", damping)
        parameters = self._layout.parameters
        return parameters.build(
            self._solved(parameters.read(v, "v"), jnp.asarray(damping, parameters.precision)), cast=False
        )

    def diagonal(self) -> PyTree:
        """The diagonal of this operator, shaped like the parameters."""
        return self._layout.parameters.build(self._diagonal(), cast=False)

    def to_dense(self) -> Array:
        """The matrix, in the order of `jax.flatten_util.ravel_pytree`."""
        if (size := self._layout.parameters.size) > LARGEST_DENSE:
            raise ValueError(
                f"{size:,} parameters are too many for a dense matrix, whose limit is {LARGEST_DENSE:,}. Use "
                '.matvec and .solve, or structure="kfac" where eigenvalues are needed.'
            )
        return _dense(self)

    @property
    def factors(self) -> dict[str, Factors]:
        """Each block's Kronecker factors, by the name of its weights. A diagonal factor is a vector."""
        raise ValueError(f'structure={self.structure!r} has no Kronecker factors. Use "kfac" or "ekfac".')

    @property
    def layers(self) -> Layers:
        """How K-FAC treats each parameter."""
        return Layers(self._layout)

    def _marker(self) -> Array:
        return self.examples

    def _report(self) -> Report:
        facts = [
            ("Structure", self.structure),
            ("Examples", f"{int(self.examples):,}"),
            ("Method", self._method),
        ]
        table = self.layers._report()
        if self.structure in ("kfac", "ekfac"):
            return dataclasses.replace(
                table, title="Fisher information per example", facts=[*facts, *table.facts]
            )
        return Report(
            "Fisher information per example", facts, table.labels, {"shape": table.columns["shape"]}
        )


def check_fisher(given: Any) -> None:
    if not isinstance(given, Fisher):
        raise TypeError(f"This needs the result of jx.nn.fisher, not a {type(given).__name__}.")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class BlockFisher(Fisher):
    """Block diagonal, with each block's eigenvectors known."""

    _eigens: list[Eigen]
    _factors: list[Factors] | None

    def _weighed(self, leaves: list[Array], weights: Callable[[Eigen], Array]) -> list[Array]:
        pairs = zip(self._eigens, self._layout.take(leaves))
        return self._layout.put([eigen.weigh(matrices, weights(eigen)) for eigen, matrices in pairs])

    @jax.jit
    def _times(self, leaves: list[Array]) -> list[Array]:
        return self._weighed(leaves, lambda eigen: eigen.values)

    @jax.jit
    def _solved(self, leaves: list[Array], damping: Array) -> list[Array]:
        return self._weighed(leaves, lambda eigen: eigen.inverses(damping))

    @jax.jit
    def _diagonal(self) -> list[Array]:
        return self._layout.put([eigen.diagonal(eigen.values) for eigen in self._eigens])

    @jax.jit
    def _inverse_diagonal(self, damping: Array) -> list[Array]:
        return self._layout.put([eigen.diagonal(1 / (eigen.values + damping)) for eigen in self._eigens])

    def _in_blocks(self) -> "BlockFisher":
        return self

    @property
    def factors(self) -> dict[str, Factors]:
        if self._factors is None:
            return super().factors
        return {
            name: Factors(*(factor[0] if len(factor) == 1 else factor for factor in factors))
            for name, factors in zip(self._layout.names, self._factors)
        }


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class FullFisher(Fisher):
    """Exact and matrix-free. It keeps its batches, and passes over them for each product."""

    _batches: list[Examples]
    _leaves: list[Array]

    @compiled
    def _times(self, leaves: list[Array]) -> list[Array]:
        def product(network: Network) -> list[Array]:
            _, push, pull = network.linearised(self._leaves)
            return pull(push(leaves)[0] / self.examples)

        alike: dict[Any, list[Network]] = {}
        for batch in self._batches:
            alike.setdefault(batch.whole.captured.program, []).append(batch.whole)
        return functools.reduce(plus, (_summed_over(product, networks) for networks in alike.values()))

    def _solved(self, leaves: list[Array], damping: Array) -> list[Array]:
        if self._layout.parameters.size <= _LARGEST_DIRECT_SOLVE:
            return self._in_blocks()._solved(leaves, damping)
        solution, left = _iterated(self, leaves, damping)
        if not is_traced(left) and not left <= jnp.finfo(left.dtype).eps ** (1 / 3):
            raise ValueError(
                f"Conjugate gradients left a relative residual of {float(left):.1e}, so F + damping I is "
                'too near to singular for this precision. Raise the damping, or use structure="ekfac".'
            )
        return solution

    def _diagonal(self) -> list[Array]:
        bases = [(None, None)] * len(self._layout.blocks)
        squares = (diagonals_in(batch, self._layout, self._leaves, bases, None) for batch in self._batches)
        return [leaf / self.examples for leaf in self._layout.put(functools.reduce(plus, squares))]

    def _in_blocks(self) -> BlockFisher:
        matrix = self.to_dense()[None]
        eigen = eigen_of(Factors(jnp.ones((1, 1), matrix.dtype), matrix))
        return BlockFisher(
            self.examples, as_one_block(self._layout.parameters), self.structure, self._method, [eigen], None
        )


def _summed_over(fn: Callable[[Network], PyTree], networks: Sequence[Network]) -> PyTree:
    """For batches of one shape, which share a program and its closure."""
    data = jax.tree.map(
        lambda *leaves: jnp.stack(leaves), *((network.batch, network.keys) for network in networks)
    )
    return summed(lambda one: fn(dataclasses.replace(networks[0], batch=one[0], keys=one[1])), data)


@jax.jit
def _iterated(fisher: Fisher, leaves: list[Array], damping: Array) -> tuple[list[Array], Array]:
    solution = conjugate_gradients(fisher._times, leaves, damping, accuracy=0.75, most=10_000)
    left = plus(plus(fisher._times(solution), solution, damping), leaves, -1)
    return solution, jnp.sqrt(
        inner(left, left) / jnp.maximum(inner(leaves, leaves), jnp.finfo(damping.dtype).tiny)
    )


@compiled
def _dense(fisher: Fisher) -> Array:
    parameters = fisher._layout.parameters
    flat, unravel = ravel_pytree([jnp.zeros(shape, parameters.precision) for shape in parameters.shapes])

    def column(i: Array) -> Array:
        return ravel_pytree(fisher._times(unravel(flat.at[i].set(1))))[0]

    matrix = stacked(column, flat.size, min(16, flat.size))
    return (matrix + matrix.T) / 2
