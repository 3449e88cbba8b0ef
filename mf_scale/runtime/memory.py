"""The memory budget. It sets block sizes and what is cached, never the answer."""

import math
import re
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mf_scale.errors import InputError
from mf_scale.runtime.host import free_host_bytes
from mf_scale.runtime.options import is_auto, positive_number

_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_PLANNED_SHARE = 0.75
_CACHE_LINE = 64
_LARGEST_BLOCK = {"cpu": 2**24}  # Larger temporaries cost more in page faults than they save.


@dataclass(frozen=True)
class Budget:
    """Bytes that the library's own arrays may take on one device."""

    size: float
    device: torch.device

    @classmethod
    def parse(cls, memory: str | float, device: torch.device) -> "Budget":
        """From a count of bytes, text such as "4GiB", or "auto" for what is free."""
        if is_auto(memory):
            return cls(_free_bytes(device), device)
        if isinstance(memory, str):
            match = _SIZE.fullmatch(memory)
            if match is None:
                raise InputError(f"memory is {memory!r}; give a size such as '4GiB' or '500MB'.")
            power = " kmgt".index((match[2] or " ").lower())
            memory = float(match[1]) * (1024 if match[3] else 1000) ** power
        return cls(positive_number("memory", memory), device)

    @classmethod
    def for_blocks(cls, memory: str | float, device: torch.device) -> "Budget":
        """A budget for work that holds one block at a time. On a CPU, "auto" sets no limit."""
        is_ample = is_auto(memory) and device.type == "cpu"
        return cls(math.inf, device) if is_ample else cls.parse(memory, device)

    @property
    def plannable(self) -> float:
        """The bytes that long-lived arrays may take. The rest is for temporary blocks."""
        return _PLANNED_SHARE * self.size

    def require(self, size: float, purpose: str, remedy: str) -> None:
        """Raise if long-lived arrays of `size` bytes would leave no room for temporary blocks."""
        if size > self.plannable:
            raise InputError(
                f"{purpose} needs {format_bytes(1.01 * size / _PLANNED_SHARE)}, but the memory "
                f"budget is {format_bytes(self.size)}; raise memory= or {remedy}."
            )

    def block_rows(self, row_bytes: int) -> int:
        """How many rows of that size one temporary block may hold."""
        block = min(self.size / 16, _LARGEST_BLOCK.get(self.device.type, 2**29))
        return max(1, int(block // row_bytes))


def large_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`. On a CPU it uses NumPy, whose huge pages fill four times faster."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # BLAS may round differently at another alignment.
    raw = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return torch.from_numpy(_aligned(raw)).view(dtype).view(shape)


def aligned_zeros(shape: tuple[int, ...], dtype: type = np.float64) -> np.ndarray:
    """An array that begins at a cache line, for vector loops."""
    raw = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE, np.uint8)
    return _aligned(raw).view(dtype).reshape(shape)


def _aligned(raw: np.ndarray) -> np.ndarray:
    return raw[-raw.ctypes.data % _CACHE_LINE :][: len(raw) - _CACHE_LINE]


def format_bytes(size: float) -> str:
    power = min(max(int(math.log(max(size, 1), 1024)), 1), 4)
    return f"{size / 1024**power:,.1f} {' KMGT'[power]}iB"


def _free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    return free_host_bytes()
