"""Batches stored as NumPy arrays: an .npz file, a folder of .npy files, or a folder of either."""

import difflib
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from mf_scale.data.chunks import join
from mf_scale.data.logs import Log, independent, trajectories
from mf_scale.data.populations import Populations, as_populations
from mf_scale.errors import InputError, warn
from mf_scale.runtime.files import PathLike, replacing, require_writable

_POPULATION_KEYS = ("states", "next_states", "populations")
_DETAILS = ("offsets", "weights", "context", "allowed")
_KNOWN_KEYS = (
    *_POPULATION_KEYS,
    *("actions", "rewards", "terminals", "episodes"),
    *(f"{name}_{detail}" for name in _POPULATION_KEYS for detail in _DETAILS),
)
_USUAL_MISNAMINGS = {"done": "terminals", "dones": "terminals", "terminated": "terminals"} | {
    detail: f"states_{detail}" for detail in _DETAILS
}


def read_log(path: PathLike) -> Log:
    """The batch at `path`, or that of all the shards in it."""
    if shards := _shards(Path(path)):
        return join(lambda: ((str(shard), _read_shard(shard)) for shard in shards))
    return _log(path, _read_arrays(path))


def log_of_arrays(name: str, arrays: Mapping[str, Any]) -> Log:
    """From arrays that are named as in a file."""
    known = {key: arrays[key] for key in arrays if _is_known(name, str(key))}
    with naming(name):
        return _log("it", known)


def read_populations(path: PathLike) -> Iterator[Populations]:
    """The `states` or `populations` of a batch or of each of its shards, or a single .npy array."""
    for each in _shards(Path(path)) or [Path(path)]:
        arrays = _read_arrays(each)
        name = "populations" if _holds_trajectories(arrays) else "states"
        _require_keys(each, arrays, name)
        yield _populations(name, arrays)


@contextmanager
def naming(where: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"in {where}, {error}") from None


def _shards(path: Path) -> list[Path]:
    """A folder's .npz files and folders of .npy files, unless it holds a batch itself."""
    if not path.is_dir() or any((path / f"{key}.npy").exists() for key in _POPULATION_KEYS):
        return []
    found = [
        entry
        for entry in sorted(path.iterdir())
        if not entry.name.startswith(".")
        and (entry.suffix.lower() == ".npz" or any(entry.glob("*.npy")))
    ]
    # Numbers in names count as numbers, so part2 comes before part10.
    return sorted(found, key=lambda entry: re.sub(r"\d+", lambda n: n[0].zfill(20), entry.name))


def _read_shard(path: Path) -> Log:
    arrays = _read_arrays(path)
    with naming(path):
        return _log("it", arrays)


def _holds_trajectories(arrays: dict[str, Any]) -> bool:
    return "populations" in arrays and "states" not in arrays


def _log(where: object, arrays: dict[str, Any]) -> Log:
    if _holds_trajectories(arrays):
        _require_keys(where, arrays, "actions", "rewards", "episodes")
        return trajectories(
            _populations("populations", arrays),
            arrays["actions"],
            arrays["rewards"],
            arrays["episodes"],
            arrays.get("terminals"),
        )
    _require_keys(where, arrays, "states", "actions", "rewards", "next_states")
    return independent(
        _populations("states", arrays),
        arrays["actions"],
        arrays["rewards"],
        _populations("next_states", arrays),
        arrays.get("terminals"),
        arrays.get("episodes"),
    )


def require_destination(path: PathLike) -> None:
    """Refuse a place where `write_arrays` would fail or mix old arrays with new ones."""
    path = Path(path)
    if path.suffix.lower() == ".npz":
        require_writable(path)
    elif path.is_file() or any(path.glob("*.npy")):
        raise InputError(f"{path} already holds data; name a new folder or a file ending in .npz.")
    elif path.suffix[1:].isalpha() and not path.is_dir():
        raise InputError(f"cannot write {path.suffix} files; name an .npz file or a new folder.")


def write_arrays(path: PathLike, arrays: dict[str, np.ndarray]) -> None:
    """Write one file if `path` ends in .npz, and a new folder of .npy files otherwise."""
    path = Path(path)
    if path.suffix.lower() == ".npz":
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
        return
    require_destination(path)
    path.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        with replacing(path / f"{name}.npy") as scratch, scratch.open("wb") as file:
            np.save(file, array, allow_pickle=False)


def _read_arrays(path: PathLike) -> dict[str, np.ndarray]:
    path = Path(path)
    if path.is_dir():
        files = [file for file in sorted(path.glob("*.npy")) if not file.name.startswith(".")]
        return {file.stem: _map_array(file) for file in files if _is_known(path, file.stem)}
    if not path.exists():
        raise InputError(
            f"{path} does not exist; give an .npz file, or a folder of arrays or shards."
        )
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return {"states": _map_array(path)}
        file.seek(0)
        with _reading(path), np.load(file, allow_pickle=False) as archive:
            return {key: archive[key] for key in archive if _is_known(path, key)}


def _map_array(path: Path) -> np.ndarray:
    with _reading(path):
        return np.lib.format.open_memmap(path, mode="r")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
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


def _is_known(path: object, key: str) -> bool:
    """A misspelt optional array must not be dropped in silence."""
    if key in _KNOWN_KEYS:
        return True
    close = difflib.get_close_matches(key.lower(), _KNOWN_KEYS, n=1, cutoff=0.8)
    meant = close[0] if close else _USUAL_MISNAMINGS.get(key.lower())
    hint = f"; if it is meant as {meant!r}, rename it" if meant else ""
    warn(f"{path}: the array {key!r} is ignored{hint}.", UserWarning)
    return False


def _require_keys(path: object, arrays: dict[str, np.ndarray], *keys: str) -> None:
    if missing := [key for key in keys if key not in arrays]:
        raise InputError(
            f"{path} has no array named {' or '.join(missing)}; it needs {', '.join(keys)}."
        )


def _populations(name: str, arrays: dict[str, np.ndarray]) -> Populations:
    details = {key: arrays[f"{name}_{key}"] for key in _DETAILS if f"{name}_{key}" in arrays}
    if not details:
        return as_populations(name, arrays[name])
    with naming(name):
        return Populations(arrays[name], **details)
