"""What a fitted model is asked about, in the form that it was fitted on."""

from typing import Any

import numpy as np
from torch import Tensor

from mf_scale.data.arrays import Array, like
from mf_scale.data.populations import Populations, as_populations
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
        return [as_populations("populations", given, context)]
    from mf_scale.tables.queries import matched  # pyarrow and pandas load only for tables.

    return matched(given, schema, context, memory, labels)


def as_answer(result: Tensor, batches: list[Populations]) -> Array:
    return like(result, batches[0].values)
