"""Formulas whose terms are products of columns. They learn nothing, so numbers need no frame."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxest._arrays import Array

_BLOCK = 2**15
"""Numbers of the matrix that are filled at a time, so that its columns are written within the cache."""


class Products(NamedTuple):
    factors: tuple[tuple[str, ...], ...]
    """Of each term."""

    @property
    def column_names(self) -> list[str]:
        return [":".join(names) or "Intercept" for names in self.factors]

    @property
    def variables(self) -> set[str]:
        return {name for names in self.factors for name in names}

    def values(self, columns: Mapping[str, Array], n: int) -> Array:
        values, length = np.empty((n, len(self.factors))), max(_BLOCK // len(self.factors), 1024)
        for rows in (slice(first, first + length) for first in range(0, n, length)):
            for term, names in enumerate(self.factors):
                values[rows, term] = math.prod(columns[name][rows] for name in names)
        return values

    def slopes(self, columns: Mapping[str, Array], name: str) -> Array:
        """Of each term in one column, which a term holds at most once."""
        slopes = np.zeros((len(columns[name]), len(self.factors)))
        for term, names in enumerate(self.factors):
            if name in names:
                slopes[:, term] = math.prod(columns[other] for other in names if other != name)
        return slopes


@functools.lru_cache(maxsize=256)
def products_in(formula: str) -> Products | None:
    """None for any other formula, and for one that cannot be read."""
    import formulaic

    try:
        terms = formulaic.Formula(formula)
    except (formulaic.errors.FormulaicError, SyntaxError):
        return None
    if not isinstance(terms, formulaic.SimpleFormula) or not len(terms):
        return None
    factors: list[list[Any]] = [[] if term == "1" else term.factors for term in terms]
    if any(factor.eval_method.value != "lookup" for own in factors for factor in own):
        return None
    return Products(tuple(tuple(factor.expr for factor in own) for own in factors))
