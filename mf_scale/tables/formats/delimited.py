"""Reads CSV and TSV files. Cells stay text, and rows are numbered as in a spreadsheet."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mf_scale.errors import EmptyError, InputError
from mf_scale.tables.formats.part import RawBlock, TablePart
from mf_scale.tables.guessing.text import column_names, guess_header, is_note, repeatable

_LINES_SEARCHED = 100
_LONGEST = 2**24  # No line or cell may have more characters.
_END = "\x03"  # Each chunk ends in a row of these, which an unclosed quotation mark swallows.
_NOT_UTF8 = re.compile("(?m)^.*[\udc80-\udcff].*")


class Delimited(TablePart):
    path: Path
    delimiter: str

    def __init__(self, path: Path, expected: Sequence[str]) -> None:
        self.name, self.path = str(path), path
        with self._open() as text:
            lines = [self._read_lines(text).decode() for _ in range(_LINES_SEARCHED)]
        if not "".join(lines).strip():
            raise EmptyError(f"{path} is empty; give a table with a header and rows.")
        self._header = header = guess_header(lines, expected)
        if "\0" in "".join(header.cells):
            raise InputError(f"{path} is not text; give a CSV, TSV or Parquet file.")
        self.delimiter, self.header = header.delimiter, column_names(header, lines)
        self._repeatable = [text.encode() for text in repeatable(header, lines)]

    @property
    def header_location(self) -> str:
        return f"the header of {self.locate(self._header.start + 1)},"

    def read(self, columns: Sequence[int], rows: int) -> Iterator[RawBlock]:
        first, pending = self._header.start + 2, b""
        with self._open() as text:
            for _ in range(self._header.stop):
                self._read_lines(text)
            while more := self._read_lines(text, 16 * rows + len(pending)):
                pending += self._without_repeats(more)
                chunk = pending[: self._end_of_rows(pending)]  # Notes wait, as rows may follow.
                block, after, is_whole = self._parse(chunk, columns, first)
                if is_whole:
                    yield self._without_blank_rows(chunk, block, first)
                    first, pending = after, pending[len(chunk) :]
                elif len(pending) > _LONGEST + 32 * rows:
                    break
        if self._end_of_rows(pending):
            raise InputError(
                f"{self.locate(after)} opens a quotation mark that is never closed; close or "
                "remove it."
            )

    @contextmanager
    def _open(self) -> Iterator[io.TextIOWrapper]:
        try:
            with self.path.open("rb") as file:
                stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
                encoding = json.detect_encoding(stream.read(4))
                stream.seek(0)
                with io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
                    yield text
        except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError) as error:
            raise self.damaged(error) from None

    def _read_lines(self, text: io.TextIOWrapper, characters: int = 0) -> bytes:
        """Read that many characters and the rest of the line. Invalid lines are Windows-1252."""
        start, rest = text.read(characters), text.readline(_LONGEST)
        if len(rest) == _LONGEST:
            raise InputError(
                f"{self.name} has a line of over {_LONGEST:,} characters; give a table with one row "
                "per line."
            )
        try:
            return (start + rest).encode()
        except UnicodeEncodeError:
            return _NOT_UTF8.sub(_from_windows, start + rest).encode()

    def _without_repeats(self, chunk: bytes) -> bytes:
        """Empty the lines that repeat the header, so that rows keep their numbers."""
        for text in filter(chunk.__contains__, self._repeatable):
            chunk = re.sub(rb"(?m)^(\xef\xbb\xbf)?%b$" % re.escape(text), b"", chunk)
        return chunk

    def _end_of_rows(self, chunk: bytes) -> int:
        end = len(chunk)
        for _ in range(_LINES_SEARCHED):
            start = chunk.rfind(b"\n", 0, max(end - 1, 0)) + 1
            line = chunk[start:end].decode().removesuffix("\n")
            if not (end and is_note(line, self.delimiter, len(self.header), self.has_keys)):
                break
            end = start
        return end

    def _parse(
        self, chunk: bytes, columns: Sequence[int], first: int
    ) -> tuple[RawBlock, int, bool]:
        """Return the rows, the next row's number, and whether every quotation mark was closed."""
        names, ragged = [str(k) for k in range(len(self.header))], []
        chunk = _without_spaces_before_quotes(chunk, self.delimiter)
        chunk += b"\n" * (chunk[-1:] not in b"\n")
        chunk += (self.delimiter.join(_END * len(names)) + "\n").encode()

        def set_aside(row: Any) -> str:
            ragged.append(row)
            return "skip"

        table = pyarrow.csv.read_csv(
            pa.BufferReader(chunk),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(chunk), column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[k] for k in columns],
            ),
        )
        count = len(table) + len(ragged) - 1
        is_whole = not any(row.number > count for row in ragged) and table[0][-1].as_py() == _END
        for row in ragged:
            if row.number <= count and row.text.replace(self.delimiter, "").strip('" \t\x1a\xa0'):
                raise InputError(
                    f"{self.locate(first + row.number - 1)} has {row.actual_columns} cells, but the "
                    f"header has {len(names)}; mend or remove that row. A cell that holds "
                    f"{self.delimiter!r}, be it a decimal mark, needs quotation marks."
                )
        numbers = first + np.delete(np.arange(count + 1), [row.number - 1 for row in ragged])[:-1]
        arrays = [column.combine_chunks()[: len(numbers)] for column in table.columns]
        return (numbers, arrays), first + count, is_whole

    def _without_blank_rows(self, chunk: bytes, block: RawBlock, first: int) -> RawBlock:
        numbers, arrays = block
        if not all(_is_blank(array).any() for array in arrays):
            return block
        (_, whole), _, _ = self._parse(chunk, range(len(self.header)), first)
        is_kept = ~np.all([*map(_is_blank, whole)], axis=0)
        return numbers[is_kept], [array.filter(is_kept) for array in arrays]


def _from_windows(line: re.Match[str]) -> str:
    return line[0].encode(errors="surrogateescape").decode("cp1252", "backslashreplace")


def _without_spaces_before_quotes(chunk: bytes, delimiter: str) -> bytes:
    # pyarrow would read a quotation mark after a space as part of the cell.
    if b' "' not in chunk:
        return chunk
    quoted_cell = rf'(?<![^\n{delimiter}]) *+("(?:[^"]++|"")*+"?)'
    return re.sub(quoted_cell.encode(), rb"\1", chunk)


def _is_blank(cells: pa.Array) -> np.ndarray:
    return np.asarray(pc.equal(pc.utf8_trim_whitespace(cells), ""))
