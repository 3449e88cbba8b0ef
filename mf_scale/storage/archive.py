"""The saved-file format: a tree of JSON values, tensors and arrays in one safetensors file.

Tensors are read back into memory, and NumPy arrays are mapped. The safetensors library checks the
layout, but it would hold a whole file resident, so the bytes are moved here.
"""

import io
import json
from pathlib import Path
from typing import BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open

from mf_scale.errors import InputError, NewerFileError
from mf_scale.storage import Tree
from mf_scale.storage.files import PathLike, replacing
from mf_scale.storage.migrate import FORMAT_VERSION, migrate
from mf_scale.storage.trees import checksum, flatten, pieces, unflatten

_CODES = {"float64": "F64", "float32": "F32", "int64": "I64", "int32": "I32", "bool": "BOOL"}
_DTYPES = {code: np.dtype(name) for name, code in _CODES.items()}


def write_archive(path: PathLike, kind: str, tree: Tree) -> None:
    text, arrays = flatten({"kind": kind, **tree})
    metadata = {"mf_scale": str(FORMAT_VERSION), "tree": text, "crc32": checksum(text, arrays)}
    with replacing(path) as (file,):
        _write(file, arrays, metadata)


def read_archive(path: PathLike, is_fresh: bool = False) -> tuple[str, Tree]:
    """The kind and tree of a saved file. With `is_fresh`, its checksum is not verified."""
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file; give the path of a saved mf_scale file.")
    if Path(path).stat().st_size < 10:
        raise InputError(f"{path} is empty or truncated; copy or save it again.")
    if not is_archive(path):
        raise InputError(
            f"{path} is not an mf_scale file; give one written by save() or fit --out."
        )
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
        version = _known_version(path, metadata.get("mf_scale"))
        _, arrays = _parse(np.memmap(path, np.uint8, "r"))
    except (SafetensorError, KeyError) as error:
        raise InputError(
            f"{path} is truncated or damaged ({error}); copy or save it again."
        ) from None
    text = metadata.get("tree", "")
    if not is_fresh and metadata.get("crc32") != checksum(text, arrays):
        raise InputError(f"{path} is damaged: its checksum does not match; copy or save it again.")
    tree = migrate(unflatten(text, arrays), version)
    return tree.pop("kind"), tree


def to_bytes(tree: Tree) -> bytes:
    """For a message to another process."""
    text, arrays = flatten(tree)
    _write(file := io.BytesIO(), arrays, {"tree": text})
    return file.getvalue()


def from_bytes(message: bytearray) -> Tree:
    metadata, arrays = _parse(np.frombuffer(message, np.uint8))
    return unflatten(metadata["tree"], arrays)


def is_archive(path: PathLike) -> bool:
    """Whether `path` is a file that begins like one."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return file.read(10)[8:] == b'{"'


def _known_version(path: PathLike, version: str | None) -> int:
    if version is None:
        raise InputError(
            f"{path} is a safetensors file from another program, not an mf_scale file."
        )
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise NewerFileError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}; upgrade mf_scale."
        )
    return int(version)


def _write(file: BinaryIO, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    # The widest types go first, which keeps every array aligned.
    ordered = sorted(arrays.items(), key=lambda entry: -entry[1].itemsize)
    header: Tree = {"__metadata__": metadata}
    end = 0
    for name, array in ordered:
        place = [end, end := end + array.nbytes]
        header[name] = {
            "dtype": _CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": place,
        }
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    for _, array in ordered:
        file.writelines(pieces(array))


def _parse(whole: np.ndarray) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    start = 8 + int.from_bytes(whole[:8].tobytes(), "little")
    header = json.loads(whole[8:start].tobytes())
    return header.pop("__metadata__"), {
        name: whole[start:][slice(*entry["data_offsets"])]
        .view(_DTYPES[entry["dtype"]])
        .reshape(entry["shape"])
        for name, entry in header.items()
    }
