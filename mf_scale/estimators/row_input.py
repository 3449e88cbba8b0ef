"""Turning `KernelRidge`'s X into rows of features."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.validation import validate_data
from torch import Tensor

from mf_scale.data.arrays import as_numbers, require_finite, require_plain, to_numpy
from mf_scale.data.coded import Columns, warn_of_unseen
from mf_scale.data.names import Names, are_default, names_of, without_index
from mf_scale.data.row_schema import RowSchema, numeric_columns
from mf_scale.errors import InputError
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.memory import Budget


class Rows(NamedTuple):
    """`features` act as an array. Neither they nor the `cells` copy a memory map."""

    features: Any
    cells: np.ndarray
    schema: RowSchema
    names: Names


def rows_to_fit(model: Any, X: Any) -> Rows:
    X = without_index(X)
    columns = names_of(X)
    names = None if are_default(columns or ()) else columns
    if columns and not _holds_only_numbers(X):
        from mf_scale.tables.rows import read_rows  # pyarrow and pandas load only for tables.

        cells, found, schema = read_rows(X, columns, None)
    else:
        cells = _numbers(model, _renamed(X, names), reset=True)
        schema = RowSchema.of_numbers(cells, found := numeric_columns(cells, names))
    features = schema.features(cells, found)
    if not features.shape[1]:
        raise InputError(
            "no value of X occurs twice, and all are text; give columns that describe a row."
        )
    return Rows(features, cells, schema, names)


def rows_to_predict(model: Any, X: Any, schema: RowSchema | None, names: Names) -> Any:
    """Their features. A table's columns are matched by name. Without a `schema`, none may be missing."""
    X = without_index(X, names)
    wanted = [each.name for each in schema.given] if schema else []
    is_table = set(wanted) <= set(names_of(X) or ()) and not _holds_only_numbers(X)
    if schema and (is_table or not schema.is_numeric):
        from mf_scale.tables.rows import read_rows

        if not names_of(X):
            raise InputError(
                f"X is a {type(X).__name__}, but the fit had categories or dates; give a DataFrame."
            )
        cells, found, _ = read_rows(X, wanted, schema)
    else:
        X = _renamed(X, names)
        if names and set(names) <= set(names_of(X) or ()):
            X = X.select(list(names)) if hasattr(X, "num_rows") else X[list(names)]
        cells = _numbers(model, X, reset=False)
        if schema is None:
            require_finite("X", cells)
            return cells
        found = numeric_columns(cells, names)
    warn_of_unseen(_expected(found, schema), schema.columns)
    return schema.features(cells, found)


def _expected(found: Columns, schema: RowSchema) -> Columns:
    """Without the categories of columns in which rare ones are usual."""
    return tuple(
        replace(each, levels=()) if k in schema.trimmed else each for k, each in enumerate(found)
    )


def _holds_only_numbers(table: Any) -> bool:
    return hasattr(table, "iloc") and all(each.kind in "biuf" for each in table.dtypes)


def _renamed(X: Any, names: Names) -> Any:
    """scikit-learn ignores names that are not text."""
    return (
        X.set_axis(list(names_of(X) or ()), axis=1)
        if names and hasattr(X, "iloc") and X.ndim == 2
        else X
    )


def _numbers(model: Any, X: Any, reset: bool) -> np.ndarray:
    require_plain("X", X)
    if issparse(X):
        budget = Budget.parse(model.memory, CPU)
        budget.require(8 * math.prod(X.shape), "X as a dense array", "use fewer columns")
    given = to_numpy(as_numbers("X", X)) if isinstance(X, Tensor) or issparse(X) else X
    try:
        cells = validate_data(model, given, reset=reset, ensure_all_finite=False)
    except (ValueError, np.exceptions.DTypePromotionError) as error:
        remedy = "" if names_of(X) else " Give X as a table of numbers, or as a DataFrame."
        raise InputError(f"{error}{remedy}") from None
    as_numbers("X", cells)
    return cells
