"""Reads the strengths of a penalty, which are given for each leaf of the parameters."""

import dataclasses

import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, namespace
from jaxest._inputs.declarations import matched_by_label
from jaxest._inputs.layout import Leaf
from jaxest._inputs.parameters import Parameters
from jaxest._inputs.trees import flatten
from jaxest._inputs.wording import suggestion


def read_strengths(parameters: Parameters, given: PyTree, option: str) -> Array | None:
    """One for each free entry, or None if all are zero."""
    leaves = parameters.layout.leaves
    by_path = _by_path(given, {leaf.path for leaf in leaves if leaf.shape})
    for path in by_path:
        if not any(_covers(path, leaf) for leaf in leaves):
            raise ValueError(
                f"{option}= names {path!r}, which is not a leaf of init. "
                f"{suggestion(path, [leaf.path for leaf in leaves])}"
            )
    parts = []
    for leaf, item in zip(leaves, parameters.declarations):
        value: Array = next((value for path, value in by_path.items() if _covers(path, leaf)), 0.0)
        if not is_traced(value):
            value = matched_by_label(value, dataclasses.replace(item, per=None)).astype(float)
        title = f"{option}= for `{Leaf(leaf.path, ()).labels()[0]}`"
        if np.shape(value) not in ((), leaf.shape, (np.prod(leaf.shape),)):
            raise ValueError(f"{title} has shape {np.shape(value)}. Give one number, or shape {leaf.shape}.")
        if not is_traced(value) and not ((value >= 0) & (value < np.inf)).all():
            raise ValueError(f"{title} must be finite and not negative, but is {value}.")
        if option == "l1" and item.form and (is_traced(value) or value.any()):
            raise ValueError(f"{title} cannot apply to jx.{item.form}. Leave that leaf out.")
        listed = leaf.listed_entries(
            value.reshape(leaf.shape) if value.ndim else value + np.zeros(leaf.shape)
        )
        parts.append(leaf.free_among(listed))
    strengths = namespace(parts).concatenate(parts)
    return strengths if is_traced(strengths) or strengths.any() else None


def _by_path(given: PyTree, arrays: set[str], path: str = "") -> dict[str, Array]:
    """A list stands for an array where init has one, and is a pytree elsewhere."""
    if path in arrays and isinstance(given, list | tuple):
        return {path: namespace(given).array(given)}
    found: dict[str, Array] = {}
    for own, item in flatten(given, lambda node: node is not given and isinstance(node, list | tuple), path)[
        1
    ]:
        found |= _by_path(item, arrays, own) if isinstance(item, list | tuple) else {own: item}
    return found


def _covers(path: str, leaf: Leaf) -> bool:
    return path in ("", leaf.path) or leaf.path.startswith((path + ".", path + "["))
