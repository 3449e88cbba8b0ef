"""Restarts the reading when a cell shows that earlier cells of its column were read wrongly."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from mf_scale.errors import InputError

Result = TypeVar("Result")


class ReadAgain(Exception):
    """Raised after a reader has corrected the `ColumnTypes`."""


@dataclass
class ColumnTypes:
    """What earlier attempts learned, which makes the result independent of the rows' order."""

    # These columns hold text. Each has the error to raise if it should have held numbers.
    text: dict[str, InputError | None] = field(default_factory=dict)
    # The labels of these columns must be kept exactly as written.
    verbatim: set[str] = field(default_factory=set)
    # The cells of these state columns hold lists of so many numbers.
    widths: dict[str, int] = field(default_factory=dict)
    # The actions are too many for labels, so they must be numbers.
    has_dial: bool = False
    # This gives one time to the rows of a step, which may differ by rounding or by delays.
    clock: Callable[[np.ndarray], np.ndarray] | None = None


def with_retries(read: Callable[[ColumnTypes], Result]) -> Result:
    types = ColumnTypes()
    while True:
        with suppress(ReadAgain):
            return read(types)
