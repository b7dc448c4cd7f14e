"""Matches the values that a user gives for a study, such as its truth, to a method's labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxest._arrays import Array
from jaxest._inputs.declarations import declared
from jaxest._inputs.trees import flatten
from jaxest._inputs.wording import listing, quoted, suggestion
from jaxest._results.records import Method


def matched(given: Any, methods: Sequence[Method], option: str, *, broadcast: bool = False) -> list[Array]:
    """For each method, a value or NaN for each label. With `broadcast`, one number serves for all."""
    given = given.to_dict() if hasattr(given, "to_dict") else given
    names = [method.name for method in methods]
    is_by_method = isinstance(given, Mapping) and bool(given) and given.keys() <= set(names)
    values, unused = [], None
    for method in methods:
        own = given.get(method.name) if is_by_method else given
        if own is None or method.kind == "test":
            values.append(np.full(len(method.labels), np.nan))
            continue
        found, left = _matched(own, method, option, broadcast)
        values.append(found)
        unused = left if unused is None else unused | left if is_by_method else unused & left
    for path in unused or ():
        labels = list(dict.fromkeys(label for method in methods for label in method.labels))
        raise ValueError(f"{option} names {path!r}, which no method estimates. {suggestion(path, labels)}")
    return values


def _matched(given: Any, method: Method, option: str, broadcast: bool) -> tuple[Array, set[str]]:
    """Also gives the paths that match nothing."""
    try:
        items = {
            path: np.asarray(declared(leaf).value, float) for path, leaf in flatten(given, _is_numbers)[1]
        }
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{option} must hold numbers, shaped like the estimates, but is {given!r}."
        ) from error
    labels, leaves = method.labels, method.leaves
    if isinstance(given, tuple) and all(not value.ndim for value in items.values()):
        items = {"": np.array(list(items.values()))}
    if "" in items:
        whole = items[""]
        if whole.shape == (len(labels),) or (whole.size == 1 and (broadcast or len(leaves) == 1)):
            return whole.ravel() + np.zeros(len(labels)), set()
        if len(leaves) > 1:
            raise ValueError(
                f"{option} has shape {whole.shape}, but {_title(method)} estimates {quoted(labels)}. Give a "
                "value for each, or a dict by label or by method."
            )
        items = {leaves[0].path: whole}
    by_label, unused = dict[str, float](), set(items)
    for leaf in leaves:
        path = next((p for p in (leaf.path, leaf.path.removeprefix("value")) if p in items), None)
        if path is None:
            continue
        if items[path].shape not in ((), leaf.shape):
            raise ValueError(
                f"{option} has shape {items[path].shape} for {listing(leaf.labels())}, which has shape "
                f"{leaf.shape}. Match them."
            )
        listed = leaf.listed_entries(np.broadcast_to(items[path], leaf.shape))
        by_label |= dict(zip(leaf.labels(), leaf.free_among(listed)))
        unused.discard(path)
    by_label |= {label: float(items[label]) for label in unused & set(labels)}
    return np.array([by_label.get(label, np.nan) for label in labels]), unused - set(labels)


def _title(method: Method) -> str:
    return "the study" if method.name is None else f"method {method.name!r}"


def _is_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(isinstance(item, int | float | np.number | list) for item in node)
