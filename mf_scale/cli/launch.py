"""Joining the process group that torchrun describes in the environment."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from mf_scale.errors import InputError


@contextmanager
def launched(device: str, checkpoint: Path | None) -> Iterator[bool]:
    """Run the block as one job across all ranks. Yields whether this rank writes and prints."""
    from mf_scale.parallel.distributed import together

    is_leader = True
    try:
        with _process_group(device), together() as ranks:
            yield (is_leader := ranks.is_leader)
    except (KeyboardInterrupt, SystemExit, InterruptedError):
        if checkpoint is not None and is_leader:
            print(f"Stopped. The same command goes on from {checkpoint}.", file=sys.stderr)
        raise


@contextmanager
def _process_group(device: str) -> Iterator[None]:
    import torch
    import torch.distributed as dist

    from mf_scale.parallel.heartbeat import timeout_seconds

    is_launched = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    if not is_launched or dist.is_initialized():
        yield
        return
    on_gpu = device.startswith("cuda") or (device == "auto" and torch.cuda.is_available())
    if on_gpu:
        local, cards = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if device not in ("auto", "cuda") or local >= cards:
            raise InputError(
                f"each rank takes its own GPU, and this host has {cards}; give --device cuda and "
                "no more ranks per host than that, or --device cpu."
            )
        torch.cuda.set_device(local)
    try:
        # Starting Python from a shared disk can take some ranks far longer than others.
        wait = timedelta(seconds=5 * timeout_seconds())
        dist.init_process_group("nccl" if on_gpu else "gloo", timeout=wait)
    except (RuntimeError, ValueError) as error:
        raise ConnectionError(f"the ranks could not meet: {error}") from None
    try:
        yield
    finally:
        dist.destroy_process_group()
