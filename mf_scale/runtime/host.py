"""How much more memory this process may take, on Linux."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

# How many ranks of the current job share this host's memory.
processes_on_host = ContextVar("processes_on_host", default=1)

# For each version of cgroups: the mount, the limit's and the usage's files, and the statistics' prefix.
_VERSIONS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_host_bytes(root: Path = Path("/")) -> float:
    """The least that the machine, any cgroup and ulimit leave each rank; infinite if unknown."""
    available = re.findall(r"MemAvailable:\s+(\d+)", _text(root / "proc/meminfo"))
    free = [1024 * int(kibibytes) for kibibytes in available] + list(_left_in_cgroups(root))
    share = min(free, default=math.inf) / processes_on_host.get()
    return max(min([share, *_left_under_ulimit(root)]), 1)


def _left_under_ulimit(root: Path) -> Iterator[int]:
    limits, status = _text(root / "proc/self/limits"), _text(root / "proc/self/status")
    for limit, usage in ("address space", "VmSize"), ("data size", "VmData"):
        most, used = (
            re.search(rf"Max {limit}\s+(\d+)", limits),
            re.search(rf"{usage}:\s+(\d+)", status),
        )
        if most and used:
            yield int(most[1]) - 1024 * int(used[1])


def _left_in_cgroups(root: Path) -> Iterator[int]:
    for controllers, place in re.findall(r"\d+:(.*?):/(.*)", _text(root / "proc/self/cgroup")):
        for name in _VERSIONS.keys() & controllers.split(","):
            mount, limit, usage, prefix = _VERSIONS[name]
            # Check the parents too: schedulers limit a parent cgroup, and containers the root.
            for folder in (root / mount / each for each in (Path(place), *Path(place).parents)):
                with suppress(ValueError):  # The file is missing, or the limit is "max".
                    used = int(_text(folder / usage) or 0)
                    pattern = rf"(?m)^{prefix}(?:in)?active_file (\d+)"
                    cached = sum(map(int, re.findall(pattern, _text(folder / "memory.stat"))))
                    yield int(_text(folder / limit)) - max(used - cached, 0)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
