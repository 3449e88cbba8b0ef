"""Reads a regression's table, whose columns may hold categories, dates and missing cells."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from mf_scale.data.coded import Columns
from mf_scale.data.row_schema import CYCLES, Cycle, Dates, RowSchema, angles
from mf_scale.data.schema import Column, Layout
from mf_scale.errors import InputError
from mf_scale.tables.columns.features import MAX_CATEGORIES, Feature, FittedFeature
from mf_scale.tables.columns.median import median
from mf_scale.tables.columns.retry import ColumnTypes, with_retries
from mf_scale.tables.columns.times import TimeParser
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.formats.source import Source
from mf_scale.tables.guessing.dates import are_times
from mf_scale.tables.guessing.labels import MISSING, NOT_A_NUMBER, OR_CATEGORICAL

_MOST_DISTINCT = 10_000  # A column with more is an identifier.
_FEWEST_ROUNDS = 2  # Of a cycle, which could otherwise pass for the trend.
_OR_CATEGORY = ", or give the column the dtype 'category'"
_Reader = Feature | FittedFeature | TimeParser


def read_rows(
    table: Any, names: Sequence[str], fitted: RowSchema | None
) -> tuple[np.ndarray, Columns, RowSchema]:
    """The cells of the columns with those `names`, what they hold, and the schema of their model."""
    source = Source(table, "X", names)
    try:
        if fitted is None:
            return with_retries(partial(_fit, source, names))
        return *_again(source, names, fitted), fitted
    except InputError as error:  # The readers' remedies are worded for `read_table`.
        message = str(error).replace(NOT_A_NUMBER, "is not a number; correct it or empty it")
        raise InputError(message.replace(OR_CATEGORICAL, _OR_CATEGORY)) from None


def _again(source: Source, names: Sequence[str], fitted: RowSchema) -> tuple[np.ndarray, Columns]:
    parsers = {
        k: TimeParser(names[k], [source], None, order, "time") for k, order, _ in fitted.dates
    }
    readers: list[_Reader] = [
        parsers.get(k) or FittedFeature(each) for k, each in enumerate(fitted.given)
    ]
    cells, found = _read(source, names, readers)
    for k, _, is_zoned in fitted.dates:
        if parsers[k].has_dates and parsers[k].is_zoned != is_zoned:
            raise InputError(
                f"column {names[k]!r} had {'a' if is_zoned else 'no'} time zone in the fit; write its "
                "times as they were then."
            )
    return _with_cycles(cells, found, fitted.cycles)


def _fit(
    source: Source, names: Sequence[str], types: ColumnTypes
) -> tuple[np.ndarray, Columns, RowSchema]:
    layout = Layout(step="", state=(), action="", reward="", context=tuple(names))
    readers: list[_Reader] = [
        TimeParser(name, [source], None, noun="time")
        if _holds_times(source, name)
        else Feature(name, layout, types, _MOST_DISTINCT)
        for name in names
    ]
    cells, found = _read(source, names, readers)
    parsers = {k: each for k, each in enumerate(readers) if isinstance(each, TimeParser)}
    cycles = tuple(
        Cycle(k, name)
        for k, each in parsers.items()
        if each.has_dates
        for name in _cycles_in(cells[:, k])
    )
    cells, found = _with_cycles(cells, found, cycles)
    columns = tuple(map(_fitted, found, cells.T))
    schema = RowSchema(
        columns=columns,
        dates=tuple(Dates(k, each.order, each.is_zoned) for k, each in parsers.items()),
        cycles=cycles,
        trimmed=tuple(
            k
            for k, each in enumerate(found)
            if len(each.levels or ()) > len(columns[k].levels or ())
        ),
    )
    return cells, found, schema


def _read(
    source: Source, names: Sequence[str], readers: list[_Reader]
) -> tuple[np.ndarray, Columns]:
    reads: list[Callable[[Cells], np.ndarray]] = [
        each if isinstance(each, TimeParser) else each.read for each in readers
    ]
    blocks = [
        np.stack(
            [read(block[name]) for name, read in zip(names, reads, strict=True)], 1, dtype=float
        )
        for block in source.blocks(names)
    ]
    if not blocks:
        raise InputError("X has no rows; give at least one.")
    cells, found = np.concatenate(blocks), []
    for name, reader, values in zip(names, readers, cells.T, strict=True):
        if isinstance(reader, Feature):
            reader.check(None, _OR_CATEGORY)
        found.append(Column(name, getattr(reader, "levels", None), bool(np.isnan(values).any())))
    return cells, tuple(found)


def _holds_times(source: Source, name: str) -> bool:
    """By its type, or by the first cells that it has."""
    for cells in (block[name] for block in source.blocks([name], 1024)):
        if not cells.is_text:
            if cells.values.null_count < len(cells.rows) or pa.types.is_temporal(cells.values.type):
                return pa.types.is_temporal(cells.values.type)
        elif texts := [text for text in cells.distinct()[0] if text.lower() not in MISSING]:
            return not cells.is_categorical and are_times(texts)
    return False


def _cycles_in(seconds: np.ndarray) -> list[str]:
    """Those that the dates go round several times, and in which they differ."""
    known = np.unique(seconds[~np.isnan(seconds)])
    if len(known) < 2:
        return []
    # A clock change moves daily dates by an hour, so their usual gap decides.
    gap, span = np.median(np.diff(known)), np.ptp(known)
    return [name for name, length in CYCLES.items() if 1.1 * gap < length <= span / _FEWEST_ROUNDS]


def _with_cycles(
    cells: np.ndarray, found: Columns, cycles: tuple[Cycle, ...]
) -> tuple[np.ndarray, Columns]:
    waves = {
        f"{wave.__name__} of {found[each.place].name} in the {each.name}": wave(
            angles(cells[:, each.place], each)
        )
        for each in cycles
        for wave in (np.cos, np.sin)
    }
    # A missing date is at the centre of each circle.
    cells = np.column_stack([cells, *map(np.nan_to_num, waves.values())]) if waves else cells
    return cells, (*found, *map(Column, waves))


def _fitted(found: Column, cells: np.ndarray) -> Column:
    """With its median, or with its commonest categories. One that occurs once can teach nothing."""
    if found.levels is None:
        return replace(found, fill=median(cells))
    counts = np.bincount(cells[~np.isnan(cells)].astype(np.intp), minlength=len(found.levels))
    ranked = sorted(zip(-counts, found.levels, strict=True))[:MAX_CATEGORIES]
    return replace(found, levels=tuple(sorted(level for count, level in ranked if -count > 1)))
