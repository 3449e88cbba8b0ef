"""Converting the arguments of a prediction to the form that the model was fitted on."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from mf_scale.data.arrays import Array, like
from mf_scale.data.populations import Populations, as_masks, as_populations
from mf_scale.data.schema import Schema


def as_batches(
    given: Any,
    schema: Schema | None,
    context: Any,
    memory: str | float,
    labels: np.ndarray | None = None,
) -> list[Populations]:
    """With the actions' `labels`, a table's masks are read too."""
    if schema is None:
        populations = as_populations("populations", given, context)
        if labels is not None and hasattr(populations, "allowed_of"):  # They came from a table.
            populations.allowed = populations.allowed_of(labels)
        return [populations]
    from mf_scale.tables.queries import matched  # pyarrow and pandas load only for tables.

    return matched(given, schema, context, memory, labels)


def as_allowed(given: Any, labels: np.ndarray, schema: Schema | None, count: int) -> np.ndarray:
    """Flags for `count` populations. A dict, Series or table is matched to the `labels` by name."""
    is_series = "pandas" in sys.modules and isinstance(given, sys.modules["pandas"].Series)
    if is_series or isinstance(given, Mapping) or hasattr(given, "columns"):
        from mf_scale.tables.permissions import by_name

        given = by_name(given, labels, schema.layout if schema else None, count)
    return as_masks(given, count)


def as_answer(result: Tensor, batches: list[Populations]) -> Array:
    return like(result, batches[0].values)
