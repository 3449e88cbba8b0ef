"""Reads cells as numbers or as flags. A missing cell becomes NaN."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_scale.errors import InputError
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.guessing.labels import FLAGS, NO_NUMBER, NOT_A_NUMBER, TRUTHS, canonical
from mf_scale.tables.guessing.numbers import is_number, to_floats, trimmed

SWITCH = FLAGS | {"on": 1, "off": 0}
AS_CHANCE = ". Write a chance as a plain number, such as 0.25 for 25%"


class NotANumber(InputError):
    """A cell holds a word where a number was expected."""


class Parsed(NamedTuple):
    """Words are NaN in `numbers`, except true and false (`is_boolean`), which are 1 and 0."""

    numbers: np.ndarray
    is_word: np.ndarray
    is_boolean: np.ndarray


class NumberReader:
    """Reads finite numbers. True and false are accepted only in a column of ones and zeros."""

    def __init__(self, remedy: str = "") -> None:
        self._remedy, self._is_binary = remedy, True
        self._first_boolean: Cells | None = None

    def __call__(self, cells: Cells) -> np.ndarray:
        numbers, is_word, is_boolean = parse_numbers(cells)
        if self._first_boolean is None and is_boolean.any():
            self._first_boolean = cells.take(np.flatnonzero(is_boolean)[:1])
        require_numbers(cells, numbers, is_word & ~is_boolean, self._remedy)
        if self._is_binary:
            self._is_binary = bool(((numbers == 0) | (numbers == 1) | np.isnan(numbers)).all())
        if self._first_boolean is not None and not self._is_binary:
            raise _not_a_number(self._first_boolean, 0, self._remedy)
        return numbers


def read_lever(cells: Cells) -> np.ndarray:
    """Numbers, or words for the two positions of a switch."""
    numbers, is_word, _ = parse_numbers(cells)
    if is_word.any():
        texts, codes = cells.distinct()
        flags = np.array([SWITCH.get(canonical(text).lower(), np.nan) for text in texts])[codes]
        numbers = np.where(is_word, flags, numbers)
    remedy = ". Levers, and actions with many values, take numbers, or yes and no"
    require_numbers(cells, numbers, is_word & np.isnan(numbers), remedy)
    return numbers


def parse_numbers(cells: Cells) -> Parsed:
    values = cells.values
    is_word, is_boolean = np.zeros((2, len(values)), dtype=bool)
    if pa.types.is_temporal(values.type):
        raise InputError(
            f"column {cells.column!r} of {cells.part.name} holds {values.type}; turn it into "
            "numbers, such as the hour of the day."
        )
    if not cells.is_text:
        if not pa.types.is_floating(values.type):
            values = values.cast(pa.float64(), safe=False)
        return Parsed(np.asarray(values), is_word, is_boolean)
    if (mark := cells.decimal_mark.get(values)) == ".":
        with suppress(pa.ArrowInvalid):
            values[:64].cast(pa.float64())  # A failing cast is slow, so try a few cells first.
            numbers = np.asarray(values.cast(pa.float64()))
            if not np.isinf(numbers).any():  # "inf" may be a category.
                return Parsed(numbers, is_word, is_boolean)
    texts = trimmed(values.fill_null(""))
    numbers = to_floats(texts, mark)
    others = np.flatnonzero(np.isnan(numbers))
    words = pc.utf8_lower(texts.take(others))
    is_word[others] = ~np.asarray(pc.is_in(words, pa.array(NO_NUMBER)))
    truths = pa.array([*TRUTHS.values()]).take(pc.index_in(words, pa.array([*TRUTHS])))
    numbers[others] = np.asarray(truths.cast(pa.float64()))
    return Parsed(numbers, is_word, is_word & ~np.isnan(numbers))


def require_numbers(
    cells: Cells, numbers: np.ndarray, is_word: np.ndarray, remedy: str = ""
) -> None:
    if is_word.any():
        raise _not_a_number(cells, int(is_word.argmax()), remedy)
    if (is_infinite := np.isinf(numbers)).any():
        raise cells.error(is_infinite.argmax(), "is infinite; correct it or empty it.")


def read_flags(cells: Cells) -> np.ndarray:
    texts, codes = cells.distinct()
    words = [canonical(cells.with_point(text)).lower() for text in texts]
    flags = np.array([np.nan if w in NO_NUMBER else FLAGS.get(w, -1) for w in words], float)[codes]
    if (is_wrong := flags < 0).any():
        raise cells.error(is_wrong.argmax(), "is no flag; write true or false, or 1 or 0.")
    return flags


def _not_a_number(cells: Cells, index: int, remedy: str) -> InputError:
    if is_number(cells.values[index].as_py().strip()):
        remedy = f". Other cells mark decimals with {cells.decimal_mark.get()!r}"
    return cells.error(index, f"{NOT_A_NUMBER}{remedy}.", NotANumber)
