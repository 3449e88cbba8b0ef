"""Timing, memory and printing."""

import argparse
import ctypes
import math
import multiprocessing
import os
import platform
import re
import time
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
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


def apart(function: Callable, *arguments: object) -> object:
    """Run in a fresh process, which has a peak memory and thread pools of its own."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _quieten) as pool:
        return pool.submit(function, *arguments).result()


def _quieten() -> None:
    os.dup2(2, 1)  # KeOps announces itself among the tables.
    warnings.simplefilter("ignore")


def mebibytes(field: str, file: str = "self/status") -> float:
    """One of Linux's memory figures, such as VmHWM for the peak. Elsewhere, NaN."""
    path = Path("/proc", file)
    return (
        int(re.search(rf"{field}:\s*(\d+)", path.read_text())[1]) / 1024
        if path.exists()
        else math.nan
    )


def measured(run: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and how far the resident memory rose, in MiB."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # Or freed memory would be reused unseen.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = mebibytes("VmRSS"), time.perf_counter()
    run()
    return time.perf_counter() - start, mebibytes("VmHWM") - before


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def print_table(header: list[str], rows: list[list[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print_row(row)
    print()


def print_hardware() -> None:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    memory = mebibytes("MemTotal", "meminfo") / 1024
    print(
        f"{names[0] if names else platform.processor()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, {memory:.0f} GiB, torch {torch.__version__}\n"
    )


def run_tables(tables: dict[str, Callable[[], object]], description: str) -> None:
    """Make those that the command line names, and by default all."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    names = parser.parse_args().tables
    print_hardware()
    for name in names:
        tables[name]()
