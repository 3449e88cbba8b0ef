"""The saved-file format: a tree of JSON values and tensors in one safetensors file."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from mf_scale.errors import InputError
from mf_scale.runtime.files import PathLike, replacing

FORMAT_VERSION = 1

Tree = dict[str, Any]


def write_archive(path: PathLike, kind: str, tree: Tree) -> None:
    tensors: dict[str, torch.Tensor] = {}

    def set_aside(tensor: object) -> Tree:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"a {type(tensor).__name__} cannot be saved")
        name = str(len(tensors))
        tensors[name] = tensor.cpu().contiguous()
        return {"$tensor": name}

    text = json.dumps({"kind": kind, **tree}, default=set_aside, allow_nan=False)
    metadata = {"mf_scale": str(FORMAT_VERSION), "tree": text, "crc32": _checksum(text, tensors)}
    with replacing(path) as scratch:
        try:
            save_file(tensors, scratch, metadata)
        except SafetensorError as error:
            raise OSError(f"could not write {path}, which is unchanged: {error}") from error


def read_archive(path: PathLike) -> tuple[str, Tree]:
    """The kind and tree of a saved file. Its tensors are mapped, not copied into memory."""
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file; give the path of a saved mf_scale file.")
    _require_safetensors(path)
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            _require_known_version(path, metadata.get("mf_scale"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(
            f"{path} is truncated or damaged ({error}); copy or save it again."
        ) from None
    text = metadata.get("tree", "")
    if metadata.get("crc32") != _checksum(text, tensors):
        raise InputError(f"{path} is damaged: its checksum does not match; copy or save it again.")
    tree = json.loads(text, object_hook=lambda node: tensors.get(node.get("$tensor"), node))
    return tree.pop("kind"), tree


def is_archive(path: PathLike) -> bool:
    """Whether `path` is a file that begins like one."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return file.read(10)[8:] == b'{"'


def _require_safetensors(path: PathLike) -> None:
    if Path(path).stat().st_size < 10:
        raise InputError(f"{path} is empty or truncated; copy or save it again.")
    if not is_archive(path):
        raise InputError(
            f"{path} is not an mf_scale file; give one written by save() or fit --out."
        )


def _require_known_version(path: PathLike, version: str | None) -> None:
    if version is None:
        raise InputError(
            f"{path} is a safetensors file from another program, not an mf_scale file."
        )
    if version != str(FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}; upgrade mf_scale."
        )


def _checksum(text: str, tensors: dict[str, torch.Tensor]) -> str:
    crc = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.numpy().ravel().data, crc)
    return f"{crc:08x}"
