"""One file or frame of a table."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

# The rows' numbers as messages give them, and one array for each column that was asked for.
Block = tuple[np.ndarray, list[pa.Array]]


class Piece(ABC):
    """`delimiter` is None where the cells have types of their own."""

    name: str
    header: list[str]
    delimiter: str | None = None

    @abstractmethod
    def read(self, columns: Sequence[int], rows: int) -> Iterator[Block]:
        """The columns at these positions, about `rows` at a time."""

    @property
    def header_place(self) -> str:
        return self.name

    def place(self, row: int) -> str:
        return f"{self.name}, row {row}" + " (counted from 0)" * (self.delimiter is None)
