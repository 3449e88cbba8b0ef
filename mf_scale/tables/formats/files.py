"""Opens a file, or each file in a folder, with the reader for its format."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from mf_scale.errors import EmptyError, InputError, warn
from mf_scale.storage.files import in_natural_order
from mf_scale.tables.formats.arrow import Parquet
from mf_scale.tables.formats.delimited import Delimited
from mf_scale.tables.formats.part import RawBlock, TablePart
from mf_scale.tables.names import listed

_TABLE_NAME = re.compile(r"\.(parquet|parq|pq|(csv|tsv|tab)(\.gz)?)$", re.IGNORECASE)
_UNSUPPORTED = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"BZh9": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"ARROW1": "a Feather file",
    b"\x93NUMPY": "a NumPy array",
    b"SQLite format": "a database",
}


def open_folder(root: Path, expected: Sequence[str]) -> Iterator[TablePart]:
    ignored = []
    for path in _files(root):
        if not (_TABLE_NAME.search(path.name) or _start(path).startswith(b"PAR1")):
            ignored.append(str(path))
            continue
        pairs = [part.partition("=") for part in path.relative_to(root).parts[:-1]]
        constants = {unquote(key): unquote(value) for key, sign, value in pairs if sign}
        try:
            part = open_file(path, expected)
        except EmptyError:
            ignored.append(str(path))
            continue
        yield Partition(part, constants) if constants else part
    if ignored:
        message = f"these files are empty or not tables, and are ignored: {listed(ignored)}."
        warn(message, UserWarning)


def open_file(path: Path, expected: Sequence[str]) -> TablePart:
    start = _start(path)
    if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return Parquet(path)
    for magic, kind in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {kind}; save the table as CSV, gzipped CSV or Parquet.")
    return Delimited(path, expected)


def _files(folder: Path) -> Iterator[Path]:
    for entry in in_natural_order(folder.iterdir()):
        if "=" in entry.name or not entry.name.startswith((".", "_", "~$")):
            yield from _files(entry) if entry.is_dir() else [entry]


def _start(path: Path) -> bytes:
    if not path.exists():
        raise InputError(f"{path} does not exist; check the path.")
    if not path.is_file():
        raise InputError(f"{path} can be read only once, like a pipe; save it to a file first.")
    with path.open("rb") as file:
        return file.read(16)


class Partition(TablePart):
    """A file below folders named like `run=3`, each of which adds a constant column."""

    def __init__(self, part: TablePart, constants: dict[str, str]) -> None:
        self.name, self.delimiter, self._part = part.name, part.delimiter, part
        added = {name: text for name, text in constants.items() if name not in part.header}
        self.header, self._constants = [*part.header, *added], [*map(_constant, added.values())]

    def read(self, columns: Sequence[int], rows: int) -> Iterator[RawBlock]:
        width = len(self._part.header)
        stored = [k for k in columns if k < width] or [0]
        for numbers, arrays in self._part.read(stored, rows):
            found = dict(zip(stored, arrays, strict=True))
            for k in set(columns) - set(stored):
                found[k] = pa.repeat(self._constants[k - width], len(numbers))
            yield numbers, [found[k] for k in columns]


def _constant(text: str) -> pa.Scalar:
    if text == "__HIVE_DEFAULT_PARTITION__":
        return pa.scalar(None, pa.string())
    is_whole = text.removeprefix("-").isdecimal() and len(text) < 19 and str(int(text)) == text
    return pa.scalar(int(text) if is_whole else text)
