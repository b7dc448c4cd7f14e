"""Each layer's eigenvalues, and the few directions that hold most of its Fisher information."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._inputs.wording import check_choice, check_count
from jaxest._report import plots
from jaxest._report.report import Report
from jaxest._results.result import Result
from jaxest.nn._blocks import Layout
from jaxest.nn._operators import BlockFisher, Fisher, check_fisher, diagonalised

if TYPE_CHECKING:
    import pandas as pd

_SHARES = (0.5, 0.9, 0.99)


class Subspace(NamedTuple):
    """Orthonormal columns, the most informative first."""

    inputs: Array
    outputs: Array


class _Side(NamedTuple):
    """A factor's eigenvalues, falling.

    A diagonal factor has the order of its entries in place of eigenvectors.
    """

    values: Array
    vectors: Array

    @classmethod
    def of(cls, factor: Array) -> "_Side":
        if factor.ndim == 1:
            return cls(np.sort(factor)[::-1], np.argsort(factor)[::-1])
        vectors, values = (np.asarray(part, float)[0] for part in diagonalised(factor[None]))
        return cls(values[::-1], vectors[:, ::-1])

    def leading(self, rank: int) -> Array:
        if self.vectors.ndim == 2:
            return self.vectors[:, :rank]
        return 1.0 * (np.arange(len(self.values))[:, None] == self.vectors[:rank])

    def power(self, exponent: float, matrix: Array) -> Array:
        """The product with a power of the factor. Directions that the data never visit count for a little."""
        weights = (self.values + 1e-6 * (self.values.mean() or 1))[:, None] ** exponent
        if self.vectors.ndim == 2:
            return self.vectors @ (weights * (self.vectors.T @ matrix))
        return weights[np.argsort(self.vectors)] * matrix


class _Matrix(NamedTuple):
    inputs: _Side
    outputs: _Side
    block: int
    number: int

    @property
    def shares(self) -> Array:
        """Of the trace, that the best 1, 2, ... directions of one side hold."""
        rank = min(len(self.inputs.values), len(self.outputs.values))
        held = [np.cumsum(side.values)[:rank] / (side.values.sum() or np.nan) for side in self[:2]]
        return np.nan_to_num(np.maximum(*held), nan=1.0)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Spectra(Result):
    """The Kronecker spectrum of each weight matrix, without its bias. See `spectra`."""

    _layout: Layout
    _matrices: dict[str, _Matrix]

    def _named(self, layer: str) -> _Matrix:
        check_choice("layer", layer, self._matrices)
        return self._matrices[layer]

    def eigenvalues(self, layer: str) -> Array:
        """All the products of the two factors' eigenvalues, falling."""
        matrix = self._named(layer)
        return np.sort(np.outer(matrix.inputs.values, matrix.outputs.values).ravel())[::-1]

    def ranks(self, share: float = 0.9) -> dict[str, int]:
        """For each layer, the least rank of an adapter whose range can hold this share of the information."""
        if not 0 < share <= 1:
            raise ValueError(f"share= is between 0 and 1, such as 0.9, not {share!r}.")
        return {
            name: 1 + int((matrix.shares[:-1] < share - 1e-12).sum())
            for name, matrix in self._matrices.items()
        }

    def subspace(self, layer: str, rank: int) -> Subspace:
        """The directions of the layer's inputs, and of its outputs, that the predictions depend on most."""
        matrix = self._named(layer)
        check_count("rank", rank)
        if rank > len(matrix.shares):
            raise ValueError(f"rank= is at most {len(matrix.shares)} for `{layer}`, not {rank}.")
        return Subspace(matrix.inputs.leading(rank), matrix.outputs.leading(rank))

    def low_rank(self, update: PyTree, rank: int) -> PyTree:
        """Gives each matrix of `update` this rank, with the least error in the Fisher norm.

        The rest stays.
        """
        check_count("rank", rank)
        layout = self._layout
        blocks = [np.array(block) for block in layout.take(layout.parameters.read(update, "update"))]
        for inputs, outputs, block, number in self._matrices.values():
            own = blocks[block][number, : len(inputs.values)]
            left, values, right = np.linalg.svd(
                outputs.power(0.5, inputs.power(0.5, own).T).T, full_matrices=False
            )
            own[:] = inputs.power(-0.5, (left * values)[:, :rank]) @ outputs.power(-0.5, right[:rank].T).T
        return layout.parameters.build(layout.put(blocks))

    def _columns(self) -> dict[str, Any]:
        sides = [(matrix.inputs.values, matrix.outputs.values) for matrix in self._matrices.values()]
        return {
            "inputs": [len(a) for a, _ in sides],
            "outputs": [len(g) for _, g in sides],
            "trace": [a.sum() * g.sum() for a, g in sides],
            "largest": [a[0] * g[0] for a, g in sides],
            **{f"rank_{share * 100:.0f}": list(self.ranks(share).values()) for share in _SHARES},
        }

    def summary(self) -> "pd.DataFrame":
        """Each matrix's size, trace and largest eigenvalue, and its `ranks` for 50%, 90% and 99%."""
        import pandas as pd

        return pd.DataFrame(self._columns(), index=list(self._matrices))

    def plot(self, ax: Any = None) -> Any:
        """The share of each layer's information against the rank."""
        most = max(len(matrix.shares) for matrix in self._matrices.values())
        shares = [
            np.pad(m.shares, (0, most - len(m.shares)), constant_values=np.nan)
            for m in self._matrices.values()
        ]
        labels = list(self._matrices) if len(shares) <= 20 else []
        ax = plots.lines(
            ax,
            np.arange(1, most + 1),
            np.transpose(shares),
            "rank",
            "share of the information",
            labels=labels,
        )
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter("{x:g}")
        return ax

    def _marker(self) -> int:
        return 0

    def _report(self) -> Report:
        columns = {
            name.replace("_", " ") + "%" * name.startswith("rank"): [
                f"{v:.3g}" if isinstance(v, float) else str(v) for v in values
            ]
            for name, values in self._columns().items()
        }
        note = "A rank is the fewest input or output directions that hold that share of the trace."
        return Report("Spectra of the Fisher information", [], list(self._matrices), columns, [note])


def spectra(fisher: Fisher) -> Spectra:
    """Each weight matrix's spectrum, from the Kronecker factors of `fisher`, as a guide to a LoRA rank.

    A change U V' of rank r, with U the r leading eigenvectors of the inputs' factor, can reach their share of
    that factor's trace, and so of the layer's information; likewise for the outputs.

    >>> import jax.numpy as jnp, jaxest as jx
    >>> x, w = jnp.diag(jnp.array([10.0, 1.0, 0.1])), jnp.zeros((3, 3))
    >>> fisher = jx.nn.fisher(lambda w, x: x @ w, w, x, likelihood="gaussian", structure="kfac")
    >>> jx.nn.spectra(fisher).ranks(0.999)
    {'params': 2}
    """
    check_fisher(fisher)
    if not isinstance(fisher, BlockFisher) or fisher._factors is None:
        raise ValueError(
            f'Spectra need Kronecker factors. Use structure="kfac" in place of {fisher.structure!r}.'
        )
    layout, matrices = fisher._layout, {}
    for i, (name, block, factors) in enumerate(zip(layout.names, layout.blocks, fisher._factors)):
        count, inputs, _ = block.weights.shape
        for number in range(count * (inputs > 1)):
            a, g = (np.asarray(factor[number]) for factor in factors)
            label = name if count == 1 else f"{name}[{number}]"
            matrices[label] = _Matrix(_Side.of(a[(slice(inputs),) * a.ndim]), _Side.of(g), i, number)
    if not matrices:
        raise ValueError(
            "No weight matrix was found. Print `fisher.layers` to see how each parameter is treated."
        )
    return Spectra(layout, matrices)
