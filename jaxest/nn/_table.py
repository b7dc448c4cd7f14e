"""The table that says how each parameter is treated."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax

from jaxest._arrays import PyTree
from jaxest._inputs.wording import quoted
from jaxest._report.report import Report
from jaxest._results.result import Result
from jaxest.nn._blocks import LARGEST_FACTOR, Block, Layout
from jaxest.nn._likelihoods import any_outputs
from jaxest.nn._network import Batch, Model

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, repr=False)
class Layers(Result):
    """How K-FAC treats each parameter of a network. See `layers`."""

    _layout: Layout

    @property
    def fallbacks(self) -> dict[str, str]:
        """The parameters that get only a diagonal, each with the reason."""
        layout = self._layout
        names = layout.parameters.names
        return {
            names[leaf]: why
            for block, why in zip(layout.blocks, layout.reasons)
            if why
            for leaf in block.leaves
        }

    def summary(self) -> "pd.DataFrame":
        """A row for each parameter, with its `shape`, its `layer` and its `curvature`."""
        import pandas as pd

        return pd.DataFrame(self._columns(), index=list(self._layout.parameters.names))

    def _columns(self) -> dict[str, Sequence[str]]:
        layout = self._layout
        layers: list[list[str]] = [[] for _ in layout.parameters.names]
        curvatures: list[list[str]] = [[] for _ in layout.parameters.names]
        for block, kind, name in zip(layout.blocks, layout.kinds, layout.names):
            for leaf in block.leaves:
                layers[leaf].append(kind if leaf in block.weights.leaves else "bias")
                curvatures[leaf].append(_curvature(block) if leaf == block.leaves[0] else f"with {name}")
        return {
            "shape": [" x ".join(map(str, shape)) or "scalar" for shape in layout.parameters.shapes],
            "layer": list(map(_in_brief, layers)),
            "curvature": list(map(_in_brief, curvatures)),
        }

    def _marker(self) -> int:
        return 0

    def _report(self) -> Report:
        layout, fallbacks = self._layout, self.fallbacks
        notes = [f"Diagonal only: `{name}`, which {reason}." for name, reason in fallbacks.items()]
        too_wide = [
            any(block.is_full) and max(block.weights.shape[1:]) > LARGEST_FACTOR for block in layout.blocks
        ]
        if any(too_wide):
            notes.append(
                f"A side of over {LARGEST_FACTOR:,} has a diagonal factor: {quoted(layout.names, too_wide)}."
            )
        shapes = dict(zip(layout.parameters.names, layout.parameters.shapes))
        diagonal = sum(math.prod(shapes[name]) for name in fallbacks)
        facts = [("Parameters", f"{layout.parameters.size:,}, of which {diagonal:,} have only a diagonal")]
        return Report("Layers", facts, layout.parameters.names, self._columns(), notes)


def _curvature(block: Block) -> str:
    count, *sides = block.shape
    if not any(block.is_full):
        return "diagonal"
    inputs, outputs = (str(n) if is_full else f"diag {n}" for n, is_full in zip(sides, block.is_full))
    text = f"full {outputs}" if sides[0] == 1 else f"Kronecker {inputs} by {outputs}"
    return text if count == 1 else f"{count} x {text}"


def _in_brief(texts: list[str]) -> str:
    first, *others = dict.fromkeys(texts)
    return first if len(texts) == 1 else f"{len(texts)} parts" + ("" if others else f", {first}")


def layers(apply: Callable, params: PyTree, inputs: PyTree, *, context: Any = None) -> Layers:
    """Finds a network's layers in its trace, and says which curvature K-FAC gives each parameter.

    >>> import jax.numpy as jnp, jaxest as jx
    >>> params = {"w": jnp.ones((3, 2)), "b": jnp.ones(2), "v": jnp.ones((2, 2))}
    >>> def apply(p, x):
    ...     return (x @ p["w"] + p["b"]) @ jnp.tanh(p["v"])
    >>> jx.nn.layers(apply, params, jnp.ones((5, 3)))
    Layers
    Parameters  12, of which 4 have only a diagonal
    <BLANKLINE>
       shape  layer         curvature
    ---------------------------------
    b      2   bias            with w
    v  2 x 2   none          diagonal
    w  3 x 2  dense  Kronecker 4 by 2
    ---------------------------------
    Diagonal only: `v`, which passes through tanh.
    """
    model = Model(apply, any_outputs, context)
    return Layers(model.on(params, Batch.of(inputs), jax.random.key(0)).layout)
