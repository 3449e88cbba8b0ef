"""Converting the arguments of a prediction to the form that the model was fitted on."""

import sys
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from mf_scale.data.actions import ActionSet
from mf_scale.data.arrays import Array, like
from mf_scale.data.containers import is_flat, unpacked
from mf_scale.data.names import ColumnNames, with_columns
from mf_scale.data.populations import Populations, as_masks, as_populations, one_if_flat
from mf_scale.data.schema import Schema
from mf_scale.errors import InputError


class Fitted(Protocol):
    """What a model knows of the columns that it was fitted on."""

    @property
    def schema(self) -> Schema | None: ...

    @property
    def names(self) -> ColumnNames: ...


def as_batches(
    given: Any,
    fitted: Fitted,
    context: Any,
    memory: str | float,
    labels: np.ndarray | None = None,
    actions: ActionSet | None = None,
) -> list[Populations]:
    """With the masks' `labels`, a table's masks are read too, and with `actions` its history."""
    if (schema := fitted.schema) is None:
        populations = as_populations("populations", given, context, fitted.names)
        populations = populations.aligned(fitted.names.with_actions(labels), "populations")
        if labels is not None and hasattr(populations, "allowed_of"):  # They came from a table.
            populations.allowed = populations.allowed_of(labels)
        return [populations]
    from mf_scale.tables.queries import matched  # pyarrow and pandas load only for tables.

    return matched(unpacked(given), schema, context, memory, labels, actions)


def as_agents(given: Any, fitted: Fitted) -> Any:
    """For a model that decides for each agent, an (N, d) array or a table is one population."""
    if hasattr(given, "columns") and is_flat(given):
        if fitted.schema is not None:
            return given
        given = with_columns(given, fitted.names.state, "populations")
    return one_if_flat("populations", given, fitted.names.state)


def masks_of(
    batches: list[Populations], given: Any, actions: ActionSet, schema: Schema | None
) -> np.ndarray | None:
    """(m, A) flags for the allowed actions: those `given`, or else any that the populations have."""
    columns = actions.mask_labels
    if given is not None:
        allowed = as_allowed(given, columns, schema, sum(map(len, batches)))
    elif masks := [batch.allowed for batch in batches if batch.allowed is not None]:
        allowed = np.concatenate(masks)
    else:
        return None
    if allowed.shape[1] != len(columns):
        raise InputError(
            f"allowed has {allowed.shape[1]} columns; give one for each of the model's "
            f"actions, {columns.tolist()}."
        )
    allowed = actions.levers.allowed(allowed, actions.labels) if actions.levers else allowed
    if not (possible := allowed.any(axis=1)).all():
        raise InputError(f"allowed[{possible.argmin()}] forbids every action; allow at least one.")
    return allowed


def as_allowed(given: Any, labels: np.ndarray, schema: Schema | None, count: int) -> np.ndarray:
    """Flags for `count` populations. A dict, Series or table is matched to the `labels` by name."""
    is_series = "pandas" in sys.modules and isinstance(given, sys.modules["pandas"].Series)
    if is_series or isinstance(given, Mapping) or hasattr(given, "columns"):
        from mf_scale.tables.permissions import by_name

        given = by_name(given, labels, schema.layout if schema else None, count)
    return as_masks(given, count)


def as_answer(result: Tensor, batches: list[Populations]) -> Array:
    return like(result, batches[0].values)
