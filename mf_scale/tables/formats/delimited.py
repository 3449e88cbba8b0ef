"""Reads CSV and TSV files. Cells stay text, and rows are numbered as in a spreadsheet."""

import io
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from mf_scale.errors import EmptyError, InputError
from mf_scale.runtime.blocks import spans
from mf_scale.tables.formats.part import RawBlock, TablePart
from mf_scale.tables.guessing.header import PADDING, bare, guess_header

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # The first that fits is taken.
_LINES_SEARCHED, _BLOCK_BYTES = 100, 2**20
_UNCLOSED = "opens a quotation mark that is never closed; close or remove it."


class Delimited(TablePart):
    path: Path
    delimiter: str

    def __init__(self, path: Path, expected: Sequence[str], compression: str | None) -> None:
        self.name, self.path, self._compression = str(path), path, compression
        with self.reading():
            # To search a compressed file would take a quarter as long as to read it.
            sample = _beyond_ascii(io.BufferedReader(self._open()), 1 if compression else None)
            fits = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=np.inf)
            self._encoding = min((f.encoding for f in fits), key=_ENCODINGS.index, default="utf_8")
            text = io.TextIOWrapper(self._open(), self._encoding, "replace")
            lines = [line.lstrip("\ufeff") for line in islice(text, _LINES_SEARCHED + 1)]
        if not "".join(lines).strip():
            raise EmptyError(f"{path} is empty; give a table with a header and rows.")
        self._header = guess_header(lines, expected)
        self.delimiter, self.header = self._header.delimiter, self._header.names
        if not fits or "\0" in "".join(self.header):
            raise InputError(
                f"{path} is not text in UTF-8, Windows-1252 or UTF-16 with a byte-order mark; save "
                "the table as CSV in UTF-8, or as Parquet."
            )
        self._has_rows = len(lines) > self._header.stop
        self._least_bytes = _BLOCK_BYTES + 8 * max(map(len, lines))  # A block holds whole rows.

    @property
    def header_location(self) -> str:
        return f"the header of {self.locate(self._header.start + 1)},"

    def read(self, columns: Sequence[int], rows: int) -> Iterator[RawBlock]:
        # Without keys, only its other columns tell a row of missing values from a blank one.
        last = len(self.header) - 1
        parsed = sorted({*columns, last} if self.has_keys else range(last + 1))
        blocks = self._full_rows(parsed, 16 * rows) if self._has_rows else ()
        for (numbers, arrays), (_, following) in pairwise(chain(blocks, [(np.empty(0), [])])):
            # After an unclosed quotation mark, pyarrow takes the rest of the file for one cell.
            if not following and self._swallowed_rows(arrays[-1][-1].as_py()):
                raise InputError(f"{self.locate(numbers[-1])} {_UNCLOSED}")
            found = dict(zip(parsed, arrays, strict=True))
            is_row = ~np.any([_spell(found, cells) for cells in self._header.clutter], axis=0)
            numbers, arrays = numbers[is_row], [_unquoted(found[k]) for k in columns]
            arrays = arrays if is_row.all() else [array.filter(is_row) for array in arrays]
            for span in spans(len(numbers), rows):
                yield numbers[span], [array[span] for array in arrays]

    def _open(self) -> pa.NativeFile:
        return pa.input_stream(self.path, self._compression)

    def _full_rows(self, columns: list[int], size: int) -> Iterator[RawBlock]:
        """Yield blocks of about `size` bytes, of the rows that have as many cells as the header."""
        header, names = self._header, [str(k) for k in range(len(self.header))]
        first, done = header.start + 2, 0
        skips: list[int] = []  # For each row that was skipped, the number of full rows before it.
        errors: list[InputError] = []

        def skip(row: csv.InvalidRow) -> str:
            place = row.number - header.stop - 1
            if not errors and bare(row.text.split(self.delimiter)) not in header.clutter:
                errors.append(self._ragged(first + place, row))
            skips.append(place - len(skips))
            return "error" if errors else "skip"

        reading = csv.ReadOptions(
            use_threads=False,  # Otherwise rows have no numbers.
            block_size=max(size, self._least_bytes),
            skip_rows=header.stop,
            column_names=names,
            encoding=self._encoding,
        )
        parsing = csv.ParseOptions(
            delimiter=self.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=skip,
        )
        converting = csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=[names[k] for k in columns],
        )
        with self.reading():
            try:
                for batch in filter(len, csv.open_csv(self._open(), reading, parsing, converting)):
                    places = np.arange(done, done := done + len(batch))
                    yield first + places + np.searchsorted(skips, places, "right"), batch.columns
            except pa.ArrowInvalid as error:
                if "straddl" in str(error):
                    where = self.locate(first + done + len(skips))
                    raise InputError(
                        f"{where} is far longer than the first rows, or {_UNCLOSED}"
                    ) from None
                raise errors[0] if errors else error from None

    def _ragged(self, number: int, row: csv.InvalidRow) -> InputError:
        if row.text.count('"') % 2:
            return InputError(f"{self.locate(number)} {_UNCLOSED}")
        return InputError(
            f"{self.locate(number)} has {row.actual_columns} cells, but the header has "
            f"{row.expected_columns}; mend that row, or remove it if it is a note. A cell that holds "
            f"{self.delimiter!r}, be it a decimal mark, needs quotation marks with no space before them."
        )

    def _swallowed_rows(self, cell: str) -> bool:
        """Whether the last cell holds a whole row, and no quotation mark closes it."""
        widths = (line.count(self.delimiter) + 1 for line in cell.splitlines()[1:])
        if len(self.header) not in widths:
            return False
        (end,) = deque(filter(str.strip, io.TextIOWrapper(self._open(), self._encoding)), maxlen=1)
        return not end.rstrip().replace('""', "").endswith('"')


def _beyond_ascii(file: io.BufferedReader, most_blocks: int | None) -> bytes:
    """The first block that shows the encoding, with whole characters even in UTF-16."""
    for block in islice(iter(lambda: file.read(_BLOCK_BYTES), b""), most_blocks):
        if not block.isascii():
            block += file.readline()
            return block + bytes(len(block) % 2)
    return b""


def _spell(columns: dict[int, pa.Array], cells: tuple[str, ...]) -> np.ndarray:
    """Flag the rows that have these cells, and otherwise only blank ones."""
    is_same = np.array(True)
    for k, column in columns.items():
        if is_same.any():
            cell = cells[k] if k < len(cells) else ""
            is_same = is_same & np.asarray(pc.equal(pc.utf8_trim(column, PADDING), cell))
    return is_same


def _unquoted(cells: pa.Array) -> pa.Array:
    """pyarrow keeps quotation marks that follow a space."""
    if not pc.any(pc.starts_with(cells, " ")).as_py():
        return cells
    return pc.replace_substring_regex(cells, r'^ +"(.*)" *$', r"\1")
