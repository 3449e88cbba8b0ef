"""Timing and printing."""

import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch


def best_times(work: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each entry's best time. Entries take turns, so a slow spell of the machine hits them all."""
    best = dict.fromkeys(work, float("inf"))
    for _ in range(rounds):
        for name, run in work.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def print_table(header: list[str], rows: list[list[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def print_hardware() -> None:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    print(
        f"{names[0] if names else platform.processor()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}\n"
    )
