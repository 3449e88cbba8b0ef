"""A tree as JSON text and named arrays, and the checksum of the two."""

import json
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import spans
from mf_scale.storage import Tree


def digest(tree: Tree) -> str:
    """Equal for equal trees, and for others only by a chance of one in 2^32."""
    return checksum(*flatten(tree))


def flatten(tree: Tree) -> tuple[str, dict[str, np.ndarray]]:
    arrays: dict[str, np.ndarray] = {}

    def set_aside(leaf: object) -> Tree:
        if not isinstance(leaf, torch.Tensor | np.ndarray):
            raise TypeError(f"a {type(leaf).__name__} cannot be saved")
        name = str(len(arrays))
        arrays[name] = leaf if isinstance(leaf, np.ndarray) else leaf.numpy(force=True)
        return {"$array" if isinstance(leaf, np.ndarray) else "$tensor": name}

    return json.dumps(tree, default=set_aside, allow_nan=False), arrays


def unflatten(text: str, arrays: dict[str, np.ndarray]) -> Tree:
    def put_back(node: Tree) -> Any:
        if "$tensor" in node:
            return torch.from_numpy(np.array(arrays[node["$tensor"]])).clone()  # Aligned.
        return arrays[node["$array"]] if "$array" in node else node

    return json.loads(text, object_hook=put_back)


def pieces(array: np.ndarray) -> Iterator[memoryview]:
    array = np.atleast_1d(array)
    for rows in spans(len(array), mapped.rows_per_window(array)):
        yield mapped.read(array, rows).ravel().data


def checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    crc = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name}torch.{array.dtype}{array.shape}".encode(), crc)
        for piece in pieces(array):
            crc = zlib.crc32(piece, crc)
    return f"{crc:08x}"
