"""Arguments that are single columns, for the methods that need no model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxest._arrays import Array
from jaxest._inputs.columns import Column
from jaxest._inputs.table import shared_index
from jaxest._inputs.wording import listing, rows_phrase


def aligned(given: Mapping[Any, Any]) -> list[Column]:
    """Columns of the same rows."""
    first, *others = columns = [Column(name, values) for name, values in given.items()]
    for column in columns:
        if not column.shape:
            raise TypeError(f"Expected a value for each row in {column.title}, not {column.source!r}.")
    for column in others:
        if column.shape[0] != first.shape[0]:
            raise ValueError(
                f"There are {first.shape[0]:,} rows in {first.title} and {column.shape[0]:,} in "
                f"{column.title}. They must be of the same rows."
            )
    shared_index(columns)
    return columns


def numbers(column: Column, *, least: int = 1, is_vector: bool = True) -> Array:
    values = np.asarray(column.floats)
    if is_vector and values.size != len(values):
        raise ValueError(f"Expected one number a row in {column.title}, which has shape {values.shape}.")
    if len(values) < least:
        raise ValueError(f"This needs at least {least} values, but {column.title} has {len(values)}.")
    require_rows(
        column,
        np.isfinite(values) if is_vector else ~np.isnan(values),
        "a missing or infinite value",
        "Drop those rows.",
    )
    return values.ravel() if is_vector else values


def sample(name: str, given: Any, least: int = 1) -> Array:
    return numbers(*aligned({name: given}), least=least)


def flags(column: Column) -> Array:
    remedy = "Compare it with the value that counts as 1."
    if not column.is_numeric and len(column.shape) == 1:
        raise TypeError(
            f"Found {listing(column.levels())} in {column.title}, where 0 and 1 are needed. {remedy}"
        )
    values = numbers(column)
    require_rows(column, np.isin(values, [0, 1]), "a value other than 0 or 1", remedy)
    return values


def require_rows(column: Column, is_valid: Array, fault: str, remedy: str) -> None:
    if not is_valid.all():
        rows = np.flatnonzero(~is_valid.reshape(len(is_valid), -1).all(1))
        raise ValueError(f"Found {fault} in {column.title}, {rows_phrase(rows)}. {remedy}")


def codes_of(*columns: Column) -> tuple[list[Array], list[Any]]:
    """Codes from 0, and the labels that the columns have between them."""
    for column in columns:
        require_rows(column, ~column.gaps.missing, "a missing value", "Drop those rows.")
    levels = list(dict.fromkeys(level for column in columns for level in column.levels()))
    return [column.codes(levels).astype(np.int64) for column in columns], levels
