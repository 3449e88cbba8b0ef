"""Assigns each row of a table to its episode and step."""

from collections.abc import Iterator, Sequence

import numpy as np

from mf_scale.errors import InputError
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.text import quoted
from mf_scale.tables.columns.encoders import LabelEncoder
from mf_scale.tables.columns.retry import ColumnTypes, ReadAgain
from mf_scale.tables.columns.times import TimeParser
from mf_scale.tables.formats.cells import Block, Cells, row_count
from mf_scale.tables.formats.source import Source
from mf_scale.tables.guessing.dates import DAY_AND_MONTH, ISO_DATE, are_dates
from mf_scale.tables.guessing.numbers import as_number
from mf_scale.tables.steps.numbering import Numbering
from mf_scale.tables.steps.spacing import TOLERANCE, length_of
from mf_scale.tables.steps.tables import Tables
from mf_scale.tables.steps.values import StepColumn, padded

_ROUNDING = 0.02  # As a share of the usual distance between steps.


class StepIndex:
    """Numbers the steps in order of appearance, and keeps their keys, sizes and `columns`.

    `keys` has a step's episode codes and time. Without key columns, all rows form one step.
    """

    def __init__(
        self, tables: Tables, keys: list[str], memory: str | float, types: ColumnTypes
    ) -> None:
        agents, steps, layout = self.tables = tables
        self.names, self.budget = keys, Budget.parse(memory, CPU).size
        self.step, self._types = layout.step if layout.step in keys else None, types
        self.encoders = {name: LabelEncoder(name, types) for name in layout.episode if name in keys}
        self._timed = [agents, steps] if steps is not None and steps.has(layout.step) else [agents]
        seconds = length_of(layout.every) if isinstance(layout.every, str) else None
        self.time_parser = TimeParser(layout.step, self._timed, seconds)
        self._numbering = Numbering(len(keys))
        self.keys, self.sizes = np.empty((0, len(keys))), np.empty(0, np.int64)
        self.columns: list[StepColumn] = []

    def __len__(self) -> int:
        return len(self.keys)

    def columns_in(self, source: Source) -> list[StepColumn]:
        return [column for column in self.columns if column.source is source]

    def blocks(self, source: Source, keys: list[str], others: list[str]) -> Iterator[Block]:
        wanted = [*keys, *others, *(column.name for column in self.columns_in(source))]
        wanted = wanted or source.header[:1]  # One column is needed to count the rows.
        rows = int(np.clip(self.budget / 16 / (64 * len(wanted) + 64), 2**8, 2**18))
        layout = self.tables.layout
        needed = keys[-1] if keys else layout.step or layout.action
        for block in source.blocks(wanted, rows):
            if needed in block and block[needed].values.null_count:  # Sheets leave empty rows.
                is_valid = [np.asarray(each.values.is_valid()) for each in block.values()]
                kept = np.flatnonzero(np.any(is_valid, axis=0))
                block = {name: cells.take(kept) for name, cells in block.items()}
            if row_count(block):
                yield block

    def record(
        self, source: Source, block: Block, weights: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Record the block. Return the step and length of each run of rows that repeat a step."""
        columns, rows = self.columns_in(source), row_count(block)
        names = dict.fromkeys([*self.names, *(column.name for column in columns)])
        # A log mostly repeats these columns, so only the first row of each run is parsed, unless
        # there are so many runs that picking those rows would cost more.
        is_start = np.arange(rows) == 0
        for name in names:
            is_start[1:] |= block[name].changes()
        starts = np.flatnonzero(is_start | (2 * np.count_nonzero(is_start) > rows))
        heads = block if len(starts) == rows else {name: block[name].take(starts) for name in names}
        keys = self.keys_of(heads, self.names) if self.names else np.empty((len(starts), 0))
        steps, lengths = self.add(keys), np.diff(starts, append=rows)
        totals = lengths.astype(np.float64) if weights is None else np.add.reduceat(weights, starts)
        for column in columns:
            column.record(heads[column.name], steps, totals)
        return steps, lengths

    def keys_of(self, block: Block, names: Sequence[str]) -> np.ndarray:
        keys = np.empty((row_count(block), len(names)), order="F")
        for k, name in enumerate(names):
            read = self._times if name == self.step else self.encoders[name]
            keys[:, k] = _required(block[name], read(block[name]))
        return keys

    def _times(self, cells: Cells) -> np.ndarray:
        times = self.time_parser(cells)
        return times if self._types.clock is None else self._types.clock(times)

    def reconcile_clocks(self, every: str | float | None) -> None:
        """Start again if one step's times differ, among the agents or between the two tables."""
        if self._types.clock or self.step is None or not (every or self._timed[1:]):
            return
        order = self.order()
        blocks = (block for each in self._timed[1:] for block in each.blocks([self.step]))
        theirs = np.concatenate([[], *(self.time_parser(block[self.step]) for block in blocks)])
        own, theirs = self.times(order), np.unique(theirs[~np.isnan(theirs)])
        distances = np.diff(own)[np.diff(self.episodes(order)) == 0]
        if every and isinstance(every, str) == self.time_parser.has_times:
            tolerance = TOLERANCE * length_of(every)
        else:
            usual = distances if len(distances) else np.diff(theirs)
            tolerance = _ROUNDING * float(np.median(usual)) if len(usual) else 0.0
        if (distances < tolerance).any() or (len(theirs) and not np.isin(own, theirs).all()):
            times = np.union1d(own, theirs)
            if ((ticks := _ticks(times, tolerance)) != times).any():
                self._types.clock = lambda found: np.interp(found, times, ticks)
                raise ReadAgain

    def add(self, keys: np.ndarray) -> np.ndarray:
        """Return the numbers of the steps with these keys, adding any that are new."""
        steps, self.keys = self._numbering(keys), self._numbering.keys
        self.sizes = padded(self.sizes, len(self), 0)
        for column in self.columns:
            column.grow(len(self))
        return steps

    @property
    def has_dated_episodes(self) -> bool:
        return any(are_dates(each.labels) for each in self.encoders.values())

    def require_dates_alike(self) -> None:
        """Refuse episodes dated in two formats, because one day could become two episodes."""
        for name, encoder in self.encoders.items():
            labels = encoder.labels
            forms = [[*filter(form.match, labels)] for form in (ISO_DATE, DAY_AND_MONTH)]
            if all(forms):
                raise InputError(
                    f"column {name!r} has dates like {quoted(min(forms[0]))} and like "
                    f"{quoted(min(forms[1]))}; write them all like 2024-03-01."
                )

    def order(self) -> np.ndarray:
        """Return the steps sorted by episode, and then by time."""
        keys = [*self.keys.T] or [np.zeros(len(self))]
        for k, encoder in enumerate(self.encoders.values()):
            ranks = np.argsort(np.argsort(_values(encoder), kind="stable"))
            keys[k] = ranks[keys[k].astype(int)]
        return np.lexsort(keys[::-1])

    def times(self, steps: np.ndarray) -> np.ndarray:
        return self.keys[steps, -1]

    def episodes(self, steps: np.ndarray) -> np.ndarray:
        """Number the episodes of sorted steps from 0."""
        keys = self.keys[steps, : len(self.encoders)]
        return np.concatenate([[0], np.cumsum((keys[1:] != keys[:-1]).any(axis=1))])

    def episode_labels(self, steps: np.ndarray) -> np.ndarray:
        """Return one label for each step's episode, which is the same in any other table."""
        columns = [*self.key_columns(steps).values()][: len(self.encoders)] or [[0] * len(steps)]
        joined = [", ".join(map(str, each)) for each in zip(*columns, strict=True)]
        return np.array(columns[0] if len(columns) == 1 else joined)

    def key_columns(self, steps: np.ndarray) -> dict[str, list[object]]:
        """Return the steps' episodes and times as a user would write them."""
        columns: dict[str, list[object]] = {}
        for k, (name, encoder) in enumerate(self.encoders.items()):
            columns[name] = as_written(encoder)[self.keys[steps, k].astype(int)].tolist()
        if self.step is not None:
            shown = map(self.time_parser.show, self.times(steps))
            columns[self.step] = [*(shown if self.time_parser.has_times else map(as_number, shown))]
        return columns

    def describe(self, step: int | np.integer) -> str:
        columns = self.key_columns(np.array([step]))
        return ", ".join(f"{name} {quoted(key)}" for name, (key,) in columns.items()) or "the table"


def _ticks(times: np.ndarray, tolerance: float) -> np.ndarray:
    """Move each cluster of the sorted times to its first, unless it is wider than `tolerance`."""
    starts = np.flatnonzero(np.diff(times, prepend=-np.inf) > tolerance)
    counts = np.diff(starts, append=len(times))
    first, last = times[starts].repeat(counts), times[starts + counts - 1].repeat(counts)
    return np.where(last - first <= tolerance, first, times)


def _required(cells: Cells, keys: np.ndarray) -> np.ndarray:
    if (is_missing := np.isnan(keys)).any():
        problem = "does not say where the row belongs; fill it in or remove the row."
        cell = cells.values[int(is_missing.argmax())].as_py() if cells.is_text else None
        if cell := (cell or "").strip():
            problem += f" {cell!r} counts as missing, so rename an episode of that name."
        raise cells.error(is_missing.argmax(), problem)
    return keys


def as_written(encoder: LabelEncoder) -> np.ndarray:
    """Return the labels as numbers, unless that would change one such as 007."""
    values, labels = _values(encoder), encoder.labels
    return values if [*map(str, values)] == labels else np.array(labels, dtype=object)


def _values(encoder: LabelEncoder) -> np.ndarray:
    """Return the episodes' labels, as numbers if they are all distinct numbers."""
    numbers = list(map(as_number, encoder.labels))
    is_numeric = None not in numbers and len(set(numbers)) == len(numbers)
    return np.array(numbers if is_numeric else encoder.labels, dtype=object)
