"""A batch of populations of any sizes, held as one table of agents."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
import torch

from mf_scale.data.arrays import (
    Array,
    as_flags,
    as_numbers,
    describe_non_finite,
    first_non_finite,
    require_finite,
    select_rows,
    to_numpy,
)
from mf_scale.data.coded import Coded
from mf_scale.data.containers import is_flat, unpacked, without_keys
from mf_scale.data.history import History, Places
from mf_scale.data.names import (
    UNNAMED,
    ColumnNames,
    Names,
    column_names,
    first_names,
    names_of,
    order_of,
    without_index,
)
from mf_scale.data.scattered import Scattered
from mf_scale.data.schema import Schema
from mf_scale.data.weights import checked_weights, total_weights
from mf_scale.errors import EmptyError, InputError
from mf_scale.runtime import mapped


class Populations:
    """m populations of agents whose states have d columns. The arguments are also attributes.

    Args:
        values: all agents, (M, d), one population after another. Without `offsets`, an (m, N, d)
            array or a list of (N_i, d) arrays. Memory maps and contiguous arrays are not copied.
        offsets: m + 1 rising row numbers from 0 to M. Population i is
            `values[offsets[i]:offsets[i + 1]]`.
        weights: one non-negative weight per agent. Weight 2 embeds like a duplicate.
        context: (m, c) numbers that belong to a population as a whole, such as the hour.
        allowed: (m, A) flags for the actions that may be taken, in the order of the sorted labels.

    Example:
        >>> towns = mf.Populations([[1.0], [3.0], [10.0]], offsets=[0, 2, 3])
        >>> towns.sizes.tolist(), towns.means("column 0").tolist()
        ([2, 1], [2.0, 10.0])
    """

    values: Any
    offsets: np.ndarray
    weights: np.ndarray | None
    context: np.ndarray | None
    allowed: np.ndarray | None
    schema: Schema | None = None  # Set if the agents were read from a table.
    names: ColumnNames = UNNAMED  # Set for the parts that were given as DataFrames.
    tracked: torch.Tensor | None = None  # `values` with their graph, if they require gradients.
    # These are set for a table that a model is asked about.
    history: History | None = None
    places: Callable[[], Places] | None = None
    locate: Callable[[int], str] | None = None  # Names a set of a long table, by its number.

    def __init__(
        self,
        values: Any,
        offsets: Any = None,
        *,
        weights: Any = None,
        context: Any = None,
        allowed: Any = None,
    ) -> None:
        self._set_agents("values", values, offsets)
        self.require_finite_in_memory("values")
        if weights is not None:
            self.weights = checked_weights(weights, self.offsets)
        self._set_details(context, allowed)

    def _set_agents(self, name: str, values: Any, offsets: Any, fitted: Names = None) -> None:
        values = without_keys(values) if offsets is None else values
        is_list = offsets is None and isinstance(values, list)
        tables = [without_index(each, fitted) for each in (values if is_list else [values])]
        self.names = ColumnNames(first_names(map(names_of, tables)))
        if is_list:
            self.values, self.offsets = _join(name, tables, self.names.state)
        elif offsets is None:
            self.values, self.offsets = _flatten(name, tables[0])
        else:
            self.values = as_numbers(name, tables[0])
            self.offsets = _checked_offsets(offsets, tuple(self.values.shape))
        _require_agents(name, self.sizes)
        if self.width == 0:
            raise InputError(f"{name} has no columns; give each agent at least one number.")
        self.weights = self.context = self.allowed = None
        if isinstance(self.values, torch.Tensor) and any(each.requires_grad for each in tables):
            self.tracked = torch.cat(
                [each.to(self.values.device).flatten(0, -2) for each in tables]
            )

    def _set_details(self, context: Any, allowed: Any, fitted: Names = None) -> None:
        context, allowed = without_index(context, fitted), without_index(allowed)
        if context is not None:
            self.context = _table("context", context, len(self)).astype(np.float64)
            require_finite("context", self.context)
            self.names = self.names._replace(context=names_of(context))
        if allowed is not None:
            self.allowed = as_masks(allowed, len(self))
            self.names = self.names._replace(allowed=names_of(allowed))

    def aligned(self, wanted: ColumnNames, where: str) -> "Populations":
        """These populations, with their named columns in the order of `wanted`."""
        result = copy(self)
        if order := order_of(self.names.state, wanted.state, where):
            result.values = to_numpy(self.values)[:, order]
        result.names, result.context, result.allowed = self.names.arranged(
            wanted, where, self.context, self.allowed
        )
        return result

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __repr__(self) -> str:
        agents = len(self.values)
        return f"Populations({len(self):,} populations, {agents:,} agents, d={self.width})"

    def __getitem__(self, rows: Any) -> "Populations":
        """A copy of the chosen populations."""
        return take_rows(self, select_rows(rows, len(self)))

    @property
    def shape(self) -> tuple[int]:
        """(m,), which lets scikit-learn split the batch like an array."""
        return (len(self),)

    @property
    def width(self) -> int:
        """The number of columns in an agent's state."""
        return self.values.shape[1]

    @property
    def sizes(self) -> np.ndarray:
        """The number of agents in each population."""
        return np.diff(self.offsets)

    @property
    def column_names(self) -> list[str]:
        """The names of the columns of `values`. A category has a 0/1 column such as "zone=north"."""
        return column_names(self.schema, self.names, (self.width, 0))[0]

    @property
    def context_names(self) -> list[str]:
        """The names of the columns of `context`."""
        width = 0 if self.context is None else self.context.shape[1]
        return column_names(self.schema, self.names, (0, width))[1]

    def means(self, name: str) -> np.ndarray:
        """Average the column or context that has this name.

        Returns:
            Each population's weighted mean.
        """
        if name in self.context_names and self.context is not None:
            return self.context[:, self.context_names.index(name)]
        if name not in self.column_names:
            known = self.column_names + self.context_names
            raise InputError(f"the populations have no column {name!r}; give one of {known}.")
        values, weights = read_agents(self, slice(0, self.offsets[-1]))
        column = to_numpy(values[:, self.column_names.index(name)]).astype(np.float64)
        weights = np.ones(len(column)) if weights is None else weights
        sums, totals = np.add.reduceat([weights * column, weights], self.offsets[:-1], axis=1)
        return sums / totals

    def mean_weights(self) -> np.ndarray:
        """Each population's. Only the ratios to it matter."""
        if self.weights is None:
            return np.ones(len(self))
        return total_weights(self.weights, self.offsets) / self.sizes

    def require_finite(self, name: str) -> None:
        if (index := first_non_finite(self.values)) is not None:
            row = np.searchsorted(self.offsets, index[0], side="right") - 1
            value = self.values[index[0] : index[0] + 1][0, index[1]]
            raise InputError(
                f"{name}: population {row}, agent {index[0] - self.offsets[row]}, column {index[1]} "
                f"is {describe_non_finite(value)}; fill it in or drop that agent."
            )

    def require_finite_in_memory(self, name: str) -> None:
        """Check agents in memory. Mapped files are checked during embedding, to save a pass."""
        if not (isinstance(self.values, Scattered | Coded) or mapped.is_mapped(self.values)):
            self.require_finite(name)


def as_populations(
    name: str, given: Any, context: Any = None, fitted: ColumnNames = UNNAMED
) -> Populations:
    """Convert the argument called `name` to `Populations`, without searching it for NaN."""
    if isinstance(given, Populations):
        populations = copy(given)
    else:
        populations = Populations.__new__(Populations)
        populations._set_agents(name, given, None, fitted.state)
    populations._set_details(context, None, fitted.context)
    return populations


def one_if_flat(name: str, given: Any, fitted: Names = None) -> Any:
    """An (N, d) array or table as one population. Anything else is returned as it is."""
    if not is_flat(given):
        if getattr(given, "ndim", 0) == 1 and unpacked(given) is given:
            raise InputError(
                f"{name} has shape {tuple(given.shape)}; give a row for each agent and a column for "
                "each trait, as x[:, None] or df[['age']] does for a single trait."
            )
        return given
    _require_agents(name, np.array([len(given)]))
    population = Populations.__new__(Populations)
    population._set_agents(name, given, [0, len(given)], fitted)
    return population


def take_rows(populations: Populations, rows: np.ndarray) -> Populations:
    starts = populations.offsets[rows]
    sizes = populations.offsets[rows + 1] - starts
    agents = np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes)
    return _taken(populations, rows, sizes, agents)


def take_agents(populations: Populations, agents: np.ndarray) -> tuple[Populations, np.ndarray]:
    """The populations that some sorted agents make, and the numbers that they had."""
    counts = np.diff(np.searchsorted(agents, populations.offsets))
    rows = np.flatnonzero(counts)
    return _taken(populations, rows, counts[rows], agents), rows


def _taken(
    populations: Populations, rows: np.ndarray, sizes: np.ndarray, agents: np.ndarray
) -> Populations:
    chosen = copy(populations)
    chosen.offsets = np.r_[0, sizes.cumsum()]
    chosen.values, chosen.weights = read_agents(populations, agents)
    chosen.tracked = None if populations.tracked is None else populations.tracked[agents]
    chosen.context = None if populations.context is None else populations.context[rows]
    chosen.allowed = None if populations.allowed is None else populations.allowed[rows]
    return chosen


def span_of(populations: Populations, row: int) -> slice:
    """Where one population's agents are in `values`."""
    return slice(int(populations.offsets[row]), int(populations.offsets[row + 1]))


def read_agents(
    populations: Populations, agents: slice | np.ndarray
) -> tuple[Array, np.ndarray | None]:
    """The states and float64 weights of some agents."""
    values, weights = mapped.read(populations.values, agents), populations.weights
    if weights is None:
        return values, None
    return values, mapped.read(weights, agents).astype(np.float64, copy=False)


def as_masks(allowed: Any, populations: int) -> np.ndarray:
    return as_flags("allowed", _table("allowed", allowed, populations))


def _flatten(name: str, values: Any) -> tuple[Array | Scattered, np.ndarray]:
    """The agents of an (m, N, d) array as one table, and their offsets."""
    if hasattr(values, "columns"):
        raise InputError(
            f"{name} is a table, which only a model fitted on mf.read_table can match by name; give "
            "an (m, N, d) array, or one table for each population, as from groupby. If each row is a "
            f"population of one agent, give {name}.to_numpy()[:, None]."
        )
    if not hasattr(values, "__array__"):
        raise InputError(
            f"{name} is of type {type(values).__name__}; give an array, a tensor, a list of them, "
            "or mf.Populations, such as data.states."
        )
    dense = as_numbers(name, values)
    if dense.ndim != 3:
        raise InputError(_wrong_shape(name, tuple(dense.shape)))
    count, size, width = dense.shape
    offsets = np.arange(count + 1) * size
    is_strided = isinstance(dense, np.ndarray) and not dense.flags.c_contiguous
    if is_strided and mapped.is_mapped(dense):  # Reshaping would copy the whole file.
        return Scattered(to_numpy(dense), offsets), offsets
    return dense.reshape(count * size, width), offsets


def _require_agents(name: str, sizes: np.ndarray) -> None:
    if not len(sizes):
        raise EmptyError(f"{name} is empty; give at least one population.")
    if not sizes.all():
        raise InputError(
            f"{name}: population {sizes.argmin()} is empty; each needs an agent or more."
        )


def _wrong_shape(name: str, shape: tuple[int, ...]) -> str:
    if len(shape) == 2:
        return (
            f"{name} has shape {shape}, which is ambiguous: write {name}[:, None] for {shape[0]:,} "
            f"populations of one agent, {name}[None] for one population of {shape[0]:,} agents, or "
            f"{name}[:, :, None] for {shape[0]:,} populations of one-column agents."
        )
    return (
        f"{name} has shape {shape}; give (populations, agents, d) or a list of (agents, d) arrays."
    )


def _join(name: str, items: list[Any], columns: Names) -> tuple[Array | Scattered, np.ndarray]:
    if any(isinstance(item, Populations) for item in items):
        raise InputError(
            f"{name} is a list of Populations; select several at once, as in batch[[0, 1]]."
        )
    parts = [as_numbers(f"{name}[{row}]", item) for row, item in enumerate(items)]
    _require_agents(name, sizes := np.array([len(part) if part.ndim else 1 for part in parts]))
    for row, part in enumerate(parts):
        if part.ndim != 2:
            raise InputError(
                f"{name}[{row}] has shape {tuple(part.shape)}; give each population as (agents, d), "
                "with x[:, None] for one-column agents or x[None] for a single agent."
            )
        if part.shape[1] != parts[0].shape[1]:
            raise InputError(
                f"{name}[{row}] has {part.shape[1]} columns, but {name}[0] has "
                f"{parts[0].shape[1]}; give all populations the same width."
            )
        if order := order_of(names_of(items[row]), columns, f"{name}[{row}]"):
            parts[row] = part[:, order]
    offsets = np.r_[0, sizes.cumsum()]
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    if len(tensors) == len(parts):
        return torch.cat([tensor.to(tensors[0].device) for tensor in tensors]), offsets
    arrays = list(map(to_numpy, parts))
    if any(map(mapped.is_mapped, arrays)):
        return Scattered(arrays, offsets), offsets
    return np.concatenate(arrays), offsets


def _checked_offsets(given: Any, shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) != 2:
        raise InputError(f"values has shape {shape}; with offsets, give (agents, d).")
    offsets, agents = to_numpy(as_numbers("offsets", given)), shape[0]
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or len(offsets) < 2:
        raise InputError("offsets must be m + 1 integers for m populations, such as [0, 40, 100].")
    offsets = offsets.astype(np.int64)
    if offsets[0] != 0 or offsets[-1] != agents:
        raise InputError(
            f"offsets run from {offsets[0]} to {offsets[-1]}; they must start at 0 and end at the "
            f"number of agents, {agents}."
        )
    if (steps := np.diff(offsets)).min() < 0:
        raise InputError(f"offsets[{steps.argmin() + 1}] is below the one before; they must rise.")
    return offsets


def _table(name: str, given: Any, populations: int) -> np.ndarray:
    table = to_numpy(as_numbers(name, given))
    if table.ndim not in (1, 2) or len(table) != populations or table.size == 0:
        raise InputError(
            f"{name} has shape {table.shape}, but there are {populations:,} populations; "
            "give one row per population."
        )
    return table.reshape(populations, -1)
