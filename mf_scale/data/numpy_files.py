"""Named arrays in one .npz file, or in a folder with one .npy file for each."""

import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from types import SimpleNamespace
from typing import Any

import numpy as np

from mf_scale.errors import InputError
from mf_scale.storage.archive import is_archive
from mf_scale.storage.files import PathLike, remove_scratch, replacing, require_writable

_LARGEST_UNPACKED = 2**26  # An array in an .npz file is memory-mapped above this many bytes.


def require_destination(path: PathLike, suffixes: Sequence[str] = (".npz",)) -> None:
    """Require a file name with one of the `suffixes`, or a folder that holds no .npy files yet."""
    path = Path(path)
    *others, last = suffixes
    files = f"a file ending in {', '.join(others)} or {last}" if others else f"an {last} file"
    if path.suffix.lower() in suffixes:
        require_writable(path)
    elif path.is_file() or any(path.glob("*.npy")):
        raise InputError(f"{path} already holds data; name a new folder or {files}.")
    elif path.suffix[1:].isalpha() and not path.is_dir():
        raise InputError(f"cannot write {path.suffix} files; name {files}, or a new folder.")


def write_arrays(path: PathLike, arrays: dict[str, np.ndarray]) -> None:
    """Write one file if `path` ends in .npz, and a new folder of .npy files otherwise."""
    require_destination(path := Path(path))
    if path.suffix.lower() == ".npz":
        with replacing(path) as (file,):
            np.savez(file, allow_pickle=False, **arrays)
        return
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    remove_scratch(path)
    try:
        with replacing(*(path / f"{name}.npy" for name in arrays)) as files:
            for file, array in zip(files, arrays.values(), strict=True):
                # Given the file itself, NumPy would not say why a write failed.
                np.save(SimpleNamespace(write=file.write), array, allow_pickle=False)
    finally:
        if is_new and not any(path.iterdir()):
            path.rmdir()


def read_arrays(path: PathLike, is_wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    """Read the wanted arrays, by name. A single .npy file is read as `states`."""
    path = Path(path)
    if path.is_dir():
        files = [file for file in sorted(path.glob("*.npy")) if not file.name.startswith(".")]
        return {file.stem: _map_array(file) for file in files if is_wanted(file.stem)}
    if not path.exists():
        raise InputError(
            f"{path} does not exist; give an .npz file, or a folder of arrays or shards."
        )
    if is_archive(path):
        raise InputError(
            f"{path} is a saved batch or model, which mf.load opens; give the logged agents."
        )
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return {"states": _map_array(path)}
        file.seek(0)
        with _reading(path), np.load(file, allow_pickle=False) as archive:
            return {key: _unpack(archive, key) for key in archive if is_wanted(key)}


def _unpack(archive: Any, key: str) -> np.ndarray:
    """Read one array. A large one is extracted to a temporary file, CRC-checked, and mapped."""
    name, zipped = f"{key}.npy", archive.zip
    if name not in zipped.namelist() or zipped.getinfo(name).file_size <= _LARGEST_UNPACKED:
        return archive[key]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return np.lib.format.open_memmap(zipped.extract(name, folder), mode="r")


def _map_array(path: Path) -> np.ndarray:
    with _reading(path):
        return np.lib.format.open_memmap(path, mode="r")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        if "object" in str(error).lower():
            raise InputError(
                f"{path} holds Python objects, which only pickle could read; save labels with "
                "astype(str), and ragged populations as one table with offsets."
            ) from None
        raise InputError(
            f"{path} is truncated, damaged or not a NumPy file ({error}); "
            "write it with numpy.savez or numpy.save."
        ) from None
