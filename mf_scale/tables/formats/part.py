"""Defines what every format must provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from mf_scale.errors import InputError

# A block holds the row numbers that messages show, and an array for each column.
RawBlock = tuple[np.ndarray, list[pa.Array]]


class TablePart(ABC):
    """One file or DataFrame of a table. Only text files have a `delimiter`.

    `constants` are the columns that a file's folders add to it, with their values.
    With `has_keys`, the table has all the columns that say where a row belongs.
    """

    name: str
    header: list[str]
    delimiter: str | None = None
    path: Path | None = None
    constants: tuple[tuple[str, str], ...] = ()
    has_keys = False

    @abstractmethod
    def read(self, columns: Sequence[int], rows: int) -> Iterator[RawBlock]:
        """Yield the columns at these positions, about `rows` rows at a time."""

    @property
    def header_location(self) -> str:
        return self.name

    def locate(self, row: int) -> str:
        return f"{self.name}, row {row}{'' if self.delimiter else ' (counted from 0)'}"

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Blame the file for pyarrow's errors, but not for those of the system."""
        try:
            yield
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError, UnicodeError) as error:
            if getattr(error, "errno", None):
                raise
            raise InputError(
                f"{self.name} is damaged or cut short ({error}); export it again, as UTF-8 if it is text."
            ) from None
