"""Pytrees in the order in which they were written. JAX's own flattening sorts the keys of a dict."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
from jax.tree_util import GetAttrKey, SequenceKey

from jaxest._arrays import PyTree


@dataclasses.dataclass(frozen=True)
class Structure:
    """A pytree without its leaves. `node` is a mapping's keys or a JAX node, and None at a leaf."""

    node: Any = None
    children: tuple["Structure", ...] = ()

    def build(self, leaves: Iterator[Any], mapping: Callable[[dict], Any] = dict) -> PyTree:
        if self.node is None:
            return next(leaves)
        children = [child.build(leaves, mapping) for child in self.children]
        if isinstance(self.node, tuple):
            return mapping(dict(zip(self.node, children)))
        return self.node.unflatten(children)


def flatten(
    tree: PyTree, is_leaf: Callable[[Any], bool] = lambda _: False, path: str = ""
) -> tuple[Structure, list[tuple[str, Any]]]:
    """The structure, and each leaf with a path such as `count.beta` or `layers[0]`."""
    node: Hashable
    if is_leaf(tree):
        return Structure(), [(path, tree)]
    if isinstance(tree, Mapping):
        node, items = tuple(tree), [(_field(path, key), child) for key, child in tree.items()]
    else:
        keyed, node = jax.tree.flatten_with_path(tree, is_leaf=lambda child: child is not tree)
        if keyed and not keyed[0][0]:
            return Structure(), [(path, tree)]
        items = [(_step(path, key), child) for (key,), child in keyed]
    parts = [flatten(child, is_leaf, child_path) for child_path, child in items]
    return Structure(node, tuple(part[0] for part in parts)), [leaf for part in parts for leaf in part[1]]


def _field(path: str, name: Any) -> str:
    return f"{path}.{name}" if path else str(name)


def _step(path: str, key: Any) -> str:
    if isinstance(key, GetAttrKey):
        return _field(path, key.name)
    return f"{path}[{key.idx if isinstance(key, SequenceKey) else key.key}]"
