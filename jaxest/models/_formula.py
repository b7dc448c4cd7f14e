"""A regression's formulas read against its data: the response, and the predictors of each row."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array
from jaxest._inputs.coding import Design
from jaxest._inputs.columns import Column
from jaxest._inputs.formulas import Matrix
from jaxest._inputs.table import Table
from jaxest._inputs.wording import listing, suggestion
from jaxest.models._family import LINKS, Family, Terms, require_known

MEAN, OFFSET = "mean terms", "offset term"


@dataclasses.dataclass(frozen=True, eq=False)
class Response:
    """The left side of a formula. Its numbers are a column of their own, unless they are the raw one."""

    text: str
    matrix: Matrix | None = None
    levels: list[Any] | None = None

    @classmethod
    def learn(
        cls, text: str, table: Table, classes: str | None, context: Mapping[str, Any]
    ) -> tuple["Response", Column]:
        """Also gives its numbers."""
        if (name := text.strip("`")) in table.raw:
            response, column = cls(name), table.raw[name]
        elif name.isidentifier():
            raise ValueError(f"The data have no column {name!r}. {suggestion(name, table.raw)}")
        else:
            matrix, values = Matrix.learn(f"0 + I({text})", table.raw, context)
            response, column = cls(text, matrix), _as_column(text, values)
        if classes is not None:
            response = dataclasses.replace(response, levels=response._levels(column, classes))
        return response, response._coded(column)

    def _levels(self, column: Column, classes: str) -> list[Any] | None:
        name, levels = self.text, column.levels()
        is_declared = not column.is_plain and column.as_series().dtype == "category"
        if classes == "two" and column.is_numeric and set(levels) <= {0, 1} and not is_declared:
            return None
        if classes == "two" and self.matrix is not None:
            raise ValueError(
                f"The response {name!r} is not 0 or 1. For counts, name the successes and pass trials=."
            )
        if len(levels) < 2 or (classes == "two" and len(levels) > 2):
            raise ValueError(
                f"The response {name!r} has the values {listing(levels)}, but this family needs "
                + (
                    'two. For counts of successes, pass trials=; for more classes, family="multinomial".'
                    if classes == "two"
                    else "two or more."
                )
            )
        is_ordered = is_declared and (column.as_series().cat.ordered or levels != sorted(levels, key=str))
        if classes == "ordered" and not column.is_numeric and not is_ordered:
            raise ValueError(
                f"The order of {listing(levels)} is not known. Make {name!r} a "
                "pd.Categorical(values, categories, ordered=True), or a Polars Enum."
            )
        return levels

    @property
    def name(self) -> str:
        return self.text if self.levels is None else f"{self.text} code"

    @property
    def sources(self) -> tuple[str, ...]:
        return self.matrix.sources if self.matrix else (self.text,)

    def _coded(self, column: Column) -> Column:
        return column if self.levels is None else Column(self.name, column.codes(self.levels))

    def in_table(self, table: Table) -> Column:
        if (
            self.matrix is None or self.text in table.raw
        ):  # an expression's numbers are there in simulated data
            return self._coded(table.columns[table.position(self.text, "The response")])
        return self._coded(_as_column(self.text, self.matrix.build(table.raw)))


def _as_column(text: str, values: Array) -> Column:
    if values.shape[1] != 1:
        raise ValueError(f"The response {text!r} is not one number a row. Add it to the data as a column.")
    return Column(text, values[:, 0])


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    """A matrix column, and the label of the coefficient of each term that is used."""

    column: str
    labels: list[str]
    used: list[bool]

    @classmethod
    def of(cls, data: Design, column: str, prefix: str = "", without: str | None = None) -> "Predictor":
        terms = data.matrices[column].terms
        return cls(
            column, [prefix + term for term in terms if term != without], [term != without for term in terms]
        )

    def __call__(self, params: Mapping[str, Array], row: Any) -> Array:
        coefficients = iter(params[label] for label in self.labels)
        return row[self.column] @ jnp.stack([next(coefficients) if is_used else 0.0 for is_used in self.used])


@dataclasses.dataclass(frozen=True, eq=False)
class Specification:
    title: str
    family: Family
    link: str
    response: Response
    means: list[Predictor]
    others: dict[str, Predictor]
    """The family's parameters that have formulas."""
    labels: dict[str, str]
    """Of each of the family's parameters."""
    offset: str | None
    """The name of its column."""
    is_least_squares: bool = False

    def prepared(self, data: Any) -> Any:
        """New data with the response's numbers, which the family has checked."""
        y = self.response.in_table(table := Table(data))
        self.family.check(y, table)
        if table.raw.get(y.name) is y:
            return data
        return Design(table.natives() | {y.name: y.floats}, table.coding.matrices)

    def terms(self, params: Mapping[str, Array], row: Any) -> Terms:
        etas = [predictor(params, row) for predictor in self.means]
        eta = jnp.stack(etas) if self.family.classes == "many" else etas[0]
        if self.offset:
            require_known(self.offset, row)
            eta = eta + jnp.sum(row[self.offset])
        extras = {
            name: self.others[name](params, row) if name in self.others else params[label]
            for name, label in self.labels.items()
        }
        if self.family.scale in self.others:
            extras[self.family.scale] = jnp.exp(extras[self.family.scale])
        return Terms(extras, eta, LINKS[self.link], row)

    def loglik(self, params: Mapping[str, Array], row: Any) -> Array:
        return self.family.log_prob(row[self.response.name], self.terms(params, row))

    def mean(self, params: Mapping[str, Array], row: Any) -> Array:
        found = self.family.mean(self.terms(params, row))
        return (
            dict(zip(map(str, self.response.levels), found))
            if np.ndim(found) and self.response.levels
            else found
        )
