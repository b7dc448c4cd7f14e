"""What a user's function asks for, going by its signature."""

import inspect
from collections.abc import Callable, Collection


def takes_argument(fn: Callable, position: int, names: Collection[str] = ()) -> bool:
    """Whether it needs that positional argument. One with a default is an option, unless it is in `names`."""
    try:
        arguments = inspect.signature(fn).parameters.values()
    except ValueError:  # some built-in functions have none
        return False
    positional = [p for p in arguments if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return any(p.default is p.empty or p.name in names for p in positional[position : position + 1])
