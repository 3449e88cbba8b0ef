"""The memory budget. It sets block sizes and what is cached, never the answer."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from mf_scale.errors import InputError
from mf_scale.runtime.options import is_auto, positive_number

_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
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

    def require(self, size: int, purpose: str, remedy: str) -> None:
        if size > self.size:
            raise InputError(
                f"{purpose} needs {size / 2**20:,.1f} MiB, but the memory budget is "
                f"{self.size / 2**20:,.1f} MiB; raise memory= or {remedy}."
            )

    def block_rows(self, row_bytes: int) -> int:
        """How many rows of that size one temporary block may hold."""
        block = min(self.size / 8, _LARGEST_BLOCK.get(self.device.type, 2**29))
        return max(1, int(block // row_bytes))


def _free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    limits = [math.inf]
    with suppress(OSError):
        available = re.findall(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())
        limits += [1024 * int(kibibytes) for kibibytes in available]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
