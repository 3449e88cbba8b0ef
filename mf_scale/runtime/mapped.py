"""Reading memory-mapped files a block at a time.

A page that has been touched counts toward the process's memory until it is released, so these
functions release what they read. The system still caches the pages while it has room.
"""

import math
import mmap
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from mf_scale.errors import InputError
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.memory import format_bytes

_WINDOW = 2**23  # Pages are released after this many bytes of a file have been read.
_HUGE_PAGE = 2**21  # Reading one byte can map this many bytes around it.


def is_mapped(array: Any) -> bool:
    return _whole_map(array) is not None


def read(array: Any, rows: slice | np.ndarray) -> Any:
    """array[rows], as a copy if it is mapped."""
    if not isinstance(rows, slice):
        return gather(array, rows)
    block = array[rows]
    if not is_mapped(block):
        return block
    copy = np.empty(block.shape, block.dtype)
    for tile in _tiles(block):
        copy[tile] = block[tile]
        _release(block[tile])
    return copy


def gather(array: Any, rows: Any) -> Any:
    """array[rows], for row numbers in any order."""
    if not is_mapped(array) or not len(rows):
        is_plain = type(array) is np.ndarray and array.flags.c_contiguous
        return array.take(rows, axis=0) if is_plain else array[rows]  # `take` is far faster.
    result = np.empty((len(rows), *array.shape[1:]), array.dtype)
    order = np.argsort(rows, kind="stable")
    windows = rows[order] * abs(array.strides[0]) // _WINDOW
    for places in np.split(order, np.flatnonzero(np.diff(windows)) + 1):
        picked = rows[places]
        for _, *tile in _tiles(array[:1]):
            result[:, *tile][places] = array[:, *tile][picked]
            _release(array[picked[0] : picked[-1] + 1, *tile])
    return result


class Spool:
    """An array that is built by appending to a temporary file in `folder`, and then mapped."""

    def __init__(self, folder: Path, row_shape: tuple[int, ...], dtype: Any) -> None:
        self._folder, self._row_shape, self._dtype = folder, row_shape, np.dtype(dtype)
        self._rows = 0
        # Writing to a file makes a full disk an OSError. Writing to a map would crash.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._close = weakref.finalize(self, self._file.close)

    def append(self, rows: np.ndarray) -> None:
        try:
            self._file.write(np.ascontiguousarray(rows, self._dtype).data)
            self._file.flush()
        except OSError as error:
            reason = f"{error.strerror}, for a scratch file in {self._folder}"
            raise OSError(error.errno, reason) from None
        self._rows += len(rows)

    def finish(self) -> np.ndarray:
        """Map the array. Its file is deleted when the array is garbage-collected."""
        array = np.memmap(self._file, self._dtype, "r", shape=(self._rows, *self._row_shape))
        self._close()
        return array


def require_disk(folder: Path, size: float, remedy: str) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"the embeddings need {format_bytes(size)} of disk in {folder}, which has "
            f"{format_bytes(free)} free; {remedy}."
        )


def rows_per_window(array: Any) -> int:
    return max(_WINDOW // max(math.prod(array.shape[1:]) * array.itemsize, 1), 1)


def _tiles(view: np.ndarray) -> Iterator[tuple[slice, ...]]:
    """Cover `view` with tiles that each lie within a few windows of the file, whatever its strides."""
    steps = [max(_WINDOW // max(abs(stride), 1), 1) for stride in view.strides]
    return product(*map(spans, view.shape, steps))


def _whole_map(array: Any) -> np.memmap | None:
    """The memory map that `array` is a view of, or None. A copied memmap is not backed by one."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


def _release(block: np.ndarray) -> None:
    whole: Any = _whole_map(block)
    # Releasing the pages of a copy-on-write map would discard the user's changes.
    if whole.mode == "c" or not hasattr(mmap, "MADV_DONTNEED") or not block.size:
        return
    origin = np.frombuffer(whole.base, np.uint8).ctypes.data
    low, high = (address - origin for address in byte_bounds(block))
    start = max(low // _HUGE_PAGE - 1, 0) * _HUGE_PAGE
    whole.base.madvise(mmap.MADV_DONTNEED, start, high + _HUGE_PAGE - start)
