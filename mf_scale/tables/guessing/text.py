"""The text of a file, whatever its encoding, line ends and compression."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mf_scale.errors import InputError

_LONGEST_LINE = 2**24
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BYTEWISE = "latin-1"  # Passes bytes through, until each line's own encoding is known.


class Text:
    def __init__(self, path: Path, lines: io.TextIOWrapper) -> None:
        self._path, self._lines = path, lines

    def read(self, characters: int = 0) -> bytes:
        """UTF-8 up to the first line end after that many characters; empty at the file's end."""
        start, rest = self._lines.read(characters), self._lines.readline(_LONGEST_LINE)
        if len(rest) == _LONGEST_LINE:
            raise InputError(
                f"{self._path} has a line of over {_LONGEST_LINE:,} characters; give a table with "
                "one row per line."
            )
        if self._lines.encoding != _BYTEWISE:
            return (start + rest).encode()
        raw = (start + rest).encode(_BYTEWISE)
        return raw if _is_utf8(raw) else b"".join(map(_as_utf8, raw.splitlines(keepends=True)))


@contextmanager
def open_text(path: Path) -> Iterator[Text]:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            start = stream.read(512)
            stream.seek(len(codecs.BOM_UTF8) * start.startswith(codecs.BOM_UTF8))
            with io.TextIOWrapper(stream, _encoding(start)) as lines:
                yield Text(path, lines)
    except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError) as error:
        raise InputError(f"{path} is damaged or cut short ({error}); export it again.") from None


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return _BYTEWISE


def _is_utf8(raw: bytes) -> bool:
    try:
        return raw.isascii() or bool(raw.decode())
    except UnicodeDecodeError:
        return False


def _as_utf8(line: bytes) -> bytes:
    return line if _is_utf8(line) else line.decode("cp1252", "backslashreplace").encode()
