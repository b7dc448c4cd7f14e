"""Whether one trace can stand for every call of a function. It cannot if that draws from outside JAX."""

import contextlib
import dataclasses
import functools
import inspect
import pickle
import random
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxest._arrays import PyTree, is_traced


class Unrepeatable(Exception):
    def __init__(self) -> None:
        super().__init__("A function draws from a random generator other than the key.")


def require_repeatable(first: PyTree, second: PyTree) -> None:
    """Compares what two traces of one function closed over."""
    if not are_same(first, second):
        raise Unrepeatable


@contextlib.contextmanager
def generators_untouched(*functions: Any) -> Iterator[None]:
    """Two traces may agree by chance, as on a coin's toss, but a generator's state moves with each draw."""
    found = _generators(functions, 7, set())

    def states() -> list[Any]:
        return [pickle.dumps(own) for own in (random.getstate(), np.random.get_state(), *found)]

    before = states()
    yield
    require_repeatable(before, states())


def _generators(values: Any, depth: int, seen: set[int]) -> list[Any]:
    """Among the values, and among what those that are functions or records refer to."""
    found = []
    for value in values if depth else ():
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random) and not isinstance(
            value, random.SystemRandom
        ):
            found.append(value)
        elif isinstance(value, functools.partial):
            found += _generators([value.func, *value.args, *value.keywords.values()], depth - 1, seen)
        elif inspect.isfunction(value):
            named = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
            with contextlib.suppress(ValueError):  # a cell that is not filled yet
                named += [cell.cell_contents for cell in value.__closure__ or ()]
            found += _generators([*named, *(value.__defaults__ or ())], depth - 1, seen)
        elif inspect.ismethod(value):
            found += _generators([value.__func__, value.__self__], depth - 1, seen)
        elif (callable(value) or dataclasses.is_dataclass(value)) and not inspect.isclass(value):
            found += _generators(list(getattr(value, "__dict__", {}).values()), depth - 1, seen)
    return found


def are_same(first: PyTree, second: PyTree) -> bool:
    firsts, seconds = jax.tree.leaves(first), jax.tree.leaves(second)
    return len(firsts) == len(seconds) and all(map(_is_same, firsts, seconds))


def _is_same(first: Any, second: Any) -> bool:
    if first is second or is_traced(first, second):
        return True
    if isinstance(first, int | str | bytes):
        return first == second
    if isinstance(first, jax.Array) and jax.dtypes.issubdtype(first.dtype, jax.dtypes.prng_key):
        first, second = jax.random.key_data(first), jax.random.key_data(second)
    first, second = (a.astype(str) if a.dtype == object else a for a in map(np.asarray, (first, second)))
    return first.tobytes() == second.tobytes()
