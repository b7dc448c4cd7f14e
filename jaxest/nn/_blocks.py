"""Divides the parameters into blocks, each a stack of matrices with its own curvature."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array
from jaxest._inputs.wording import quoted
from jaxest._tracing.capture import Program
from jaxest.nn._discovery import Findings, Site, discover
from jaxest.nn._parameters import Parameters
from jaxest.nn._windows import Joined, Window

LARGEST_FACTOR = 4096
"""A longer side of a matrix gets a diagonal factor."""
_LARGEST_ENTRYWISE_MATRIX = 256


@dataclasses.dataclass(frozen=True)
class Block:
    weights: Window
    """Shaped (matrices, inputs, outputs). A scale, a bias or a fallback has one input."""
    is_full: tuple[bool, bool]
    """Whether the factor of the inputs, and that of the outputs, is more than a diagonal."""
    bias: Window | None = None
    """One more input."""

    @property
    def shape(self) -> tuple[int, int, int]:
        count, inputs, outputs = self.weights.shape
        return count, inputs + (self.bias is not None), outputs

    @property
    def leaves(self) -> tuple[int, ...]:
        return self.weights.leaves + (self.bias.leaves if self.bias else ())

    def take(self, leaves: Sequence[Array]) -> Array:
        weights = self.weights.take(leaves)
        return weights if self.bias is None else jnp.concatenate([weights, self.bias.take(leaves)], 1)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Every entry of the parameters is in exactly one block."""

    parameters: Parameters
    blocks: tuple[Block, ...]
    kinds: tuple[str, ...]
    """How the network uses each block."""
    reasons: tuple[str, ...]
    """Why a block has only a diagonal, where it does."""

    def take(self, leaves: Sequence[Array]) -> list[Array]:
        return [block.take(leaves) for block in self.blocks]

    def put(self, matrices: Sequence[Array]) -> list[Array]:
        """The inverse of `take`, which only moves entries about."""
        shapes = [jax.ShapeDtypeStruct(shape, matrices[0].dtype) for shape in self.parameters.shapes]
        return jax.linear_transpose(self.take, shapes)(list(matrices))[0]

    def require_like(self, other: "Layout") -> None:
        if changed := {leaf for block in set(self.blocks) ^ set(other.blocks) for leaf in block.leaves}:
            names = quoted(self.parameters.names[leaf] for leaf in sorted(changed))
            raise ValueError(
                f"This batch uses {names} in another way than the first did, so their curvature cannot be "
                "pooled. Give every batch the same kind of inputs and context, and pad sequences to one "
                "length."
            )

    @functools.cached_property
    def names(self) -> list[str]:
        """Each block's first parameter, numbered where one is cut into several."""
        names = [self.parameters.names[block.leaves[0]] for block in self.blocks]
        return [
            f"{name}[{names[:i].count(name)}]" if names.count(name) > 1 else name
            for i, name in enumerate(names)
        ]


def as_one_block(parameters: Parameters) -> Layout:
    flat = (Window.whole(i, [math.prod(shape)]) for i, shape in enumerate(parameters.shapes))
    block = Block(Window.whole(Joined(tuple(flat), 0), (1, 1, parameters.size)), (False, True))
    return Layout(parameters, (block,), ("all",), ("",))


@functools.lru_cache(maxsize=256)
def lay_out(program: Program, parameters: Parameters) -> tuple[Layout, tuple[list[Site], ...]]:
    """With each block's sites. The program takes (*closure, *leaves, *data), and gives `Heads`."""
    jaxpr, count = program.closed.jaxpr, len(parameters.shapes)
    arguments = jaxpr.invars[program.closure_size :]
    findings = discover(jaxpr, arguments[:count], arguments[count:], jaxpr.outvars[0])
    groups = _layers(findings, parameters)

    found: list[tuple[Block, str, str, list[Site]]] = []
    biases = _claim_biases(groups)
    for weights, sites in groups.items():
        block = Block(weights, _fullness(weights, sites, parameters), biases.get(weights))
        reason = "" if any(block.is_full) else "has too many entries for a full block"
        found.append((block, _kind(sites), reason, sites))
    covered = {leaf for block, *_ in found for leaf in block.leaves}
    for leaf in sorted(set(range(count)) - covered):
        block = Block(Window.whole(leaf, (1, 1, math.prod(parameters.shapes[leaf]))), (False, False))
        found.append((block, "none", findings.reasons.get(leaf, "does not affect the outputs"), []))
    blocks, kinds, reasons, all_sites = zip(
        *sorted(found, key=lambda item: (item[0].leaves[0], item[0].weights.offset))
    )
    return Layout(parameters, blocks, kinds, reasons), all_sites


def _layers(findings: Findings, parameters: Parameters) -> dict[Window, list[Site]]:
    """The sites of each matrix, for those parameters which such matrices cover exactly once."""
    groups: dict[Window, list[Site]] = {}
    # An embedding comes first, so that a tied output layer is the one that counts as transposed.
    for site in sorted(findings.sites, key=lambda site: site.use.kind != "embedding"):
        flipped = site.matrices.transposed([0, 2, 1])
        groups.setdefault(flipped if flipped in groups else site.matrices, []).append(site)

    pieces = collections.defaultdict(list)
    for weights, sites in groups.items():
        if not any(site.by_row for site in sites):
            findings.give_up(weights, "is transformed before it meets the inputs")
        for leaf in set(weights.leaves):
            pieces[leaf].append(weights)
    for leaf, windows in pieces.items():
        if reason := _miscount(leaf, windows, parameters):
            findings.reasons.setdefault(leaf, reason)
    while spoilt := [weights for weights in groups if findings.reasons.keys() & weights.leaves]:
        for weights in spoilt:
            findings.give_up(weights, "is concatenated with a parameter that falls back")
            del groups[weights]
    return groups


def _miscount(leaf: int, windows: list[Window], parameters: Parameters) -> str | None:
    size = math.prod(parameters.shapes[leaf])
    if [(window.source, window.size) for window in windows] == [(leaf, size)]:
        return None
    numbers = {i: np.full(math.prod(parameters.shapes[i]), size) for window in windows for i in window.leaves}
    numbers[leaf] = np.arange(size)
    counts = sum(np.bincount(window.take(numbers, np).ravel(), minlength=size)[:size] for window in windows)
    if np.max(counts) > 1:
        return "is used in ways that overlap"
    return None if np.all(counts) else "is used in part"


def _claim_biases(groups: dict[Window, list[Site]]) -> dict[Window, Window]:
    """Takes out each bias that follows every use of one matrix, and has no other use."""
    alone = {
        weights.grouped([0, 1, 2]): weights for weights, sites in groups.items() if not sites[0].use.inputs
    }
    claimed = {}
    for weights, sites in list(groups.items()):
        bias, *others = {site.bias and site.bias[0] if site.matrices == weights else None for site in sites}
        own = bias and alone.get(bias.grouped([0, 1, 2]))
        if (
            bias
            and own in groups
            and not others
            and len(groups[own]) == len(sites)
            and bias.shape[0] == weights.shape[0]
            and all(site.use.kind != "embedding" for site in sites)
        ):
            claimed[weights] = bias
            del groups[own]
    return claimed


def _fullness(weights: Window, sites: list[Site], parameters: Parameters) -> tuple[bool, bool]:
    _, inputs, outputs = weights.shape
    if all(site.use.inputs is None for site in sites):
        # One number for each entry of a matrix is too many for a full block.
        is_vector = outputs <= max(parameters.shapes[weights.leaves[0]], default=1) or len(weights.leaves) > 1
        is_small = outputs <= _LARGEST_ENTRYWISE_MATRIX and all(site.use.kind == "scale" for site in sites)
        return False, outputs <= LARGEST_FACTOR and (is_vector or is_small)
    is_lookup = all(site.use.kind == "embedding" and site.matrices == weights for site in sites)
    return not is_lookup and inputs <= LARGEST_FACTOR, outputs <= LARGEST_FACTOR


def _kind(sites: list[Site]) -> str:
    kinds = " and ".join(dict.fromkeys(site.use.kind for site in sites))
    return (
        kinds
        + f", used {len(sites)} times" * (len(sites) > 1)
        + ", in a loop" * any(s.is_recurrent for s in sites)
    )
