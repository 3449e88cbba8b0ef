"""Exchanges between ranks through torch.distributed, none of which can hang."""

import ctypes
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mf_scale.parallel.heartbeat import Heartbeat, timeout_seconds
from mf_scale.parallel.ranks import SOLO, Ranks, Reduction, chosen_ranks, using
from mf_scale.storage import Tree
from mf_scale.storage.archive import from_bytes, to_bytes

_LONGEST_WAIT = timedelta(days=20)  # A live rank may have far more work than the others.
_LONGEST_POLL = 0.02


class Distributed(Ranks):
    def __init__(self, group: Any, heartbeat: Heartbeat) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group, self._heartbeat = group, heartbeat
        self._work: Any = None
        self._has_used_gpu = False

    def reduce(self, part: Tensor, how: Reduction = "SUM") -> Tensor:
        if part.is_cuda and not self._has_used_gpu:
            self._has_used_gpu = True
            # NCCL's first call blocks while it connects, and would miss a dead rank.
            self.barrier()
        part = part.contiguous()  # gloo would silently get a strided view wrong.
        self._exchange(dist.all_reduce, part, getattr(dist.ReduceOp, how))
        return part

    def broadcast(self, make: Callable[[], Tree], leader: int = 0) -> Tree:
        packed = to_bytes(make()) if self.rank == leader else b""
        length = int(self.reduce(torch.tensor([len(packed)], device="cpu")))
        buffer = bytearray(packed or length)
        self._exchange(dist.broadcast, torch.frombuffer(buffer, dtype=torch.uint8), leader)
        return from_bytes(buffer)

    def check(self) -> None:
        self._heartbeat.check()

    def barrier(self) -> None:
        self.reduce(torch.zeros(1, device="cpu"))

    def abandon(self) -> None:
        self._group.abort()
        if self._work is not None and not self._work.is_completed():
            # Leak the group. Its destructor would wait for the exchange and hang the process.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))

    def _exchange(self, collective: Callable[..., Any], tensor: Tensor, argument: Any) -> None:
        self.exchanged += tensor.nbytes
        start = time.perf_counter()
        try:
            self._work = work = collective(tensor, argument, group=self._group, async_op=True)
            while not work.is_completed() and self._heartbeat.failure() is None:
                time.sleep(min((time.perf_counter() - start) / 16, _LONGEST_POLL))
            if work.is_completed():
                work.wait()
                return
        except RuntimeError as error:
            self._heartbeat.report_broken_exchange(error)
        self.check()


@contextmanager
def together() -> Iterator[Ranks]:
    """All ranks of torch's default process group, if there is one. If one fails, all do."""
    if (ranks := chosen_ranks.get()) is not None:
        yield ranks
    elif dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        with _joined() as ranks, using(ranks):
            yield ranks
    else:
        yield SOLO


@contextmanager
def _joined() -> Iterator[Ranks]:
    """Join the ranks in a new process group, so that a failure leaves the user's group usable."""
    rank, seconds = dist.get_rank(), timeout_seconds()
    heartbeat = Heartbeat(_own_store(rank), rank, dist.get_world_size(), seconds)
    ranks = group = None
    try:
        heartbeat.wait_for_all()
        backend = "cpu:gloo,cuda:nccl" if "nccl" in dist.get_backend_config() else "gloo"
        group = dist.new_group(backend=backend, timeout=timedelta(seconds=seconds))
        group.set_timeout(_LONGEST_WAIT)
        ranks = Distributed(group, heartbeat)
        host = {"name": socket.gethostname()}
        ranks.on_this_host = ranks.gathered(host).count(host)
        yield ranks
        ranks.barrier()
        heartbeat.close()
        ranks.barrier()  # Keeps the store's host alive until the others have finished with it.
    except BaseException as error:
        heartbeat.close(error)
        if ranks is not None:
            ranks.abandon()
        raise
    finally:
        if group is not None:
            dist.destroy_process_group(group)


def _own_store(rank: int) -> "dist.Store":
    """A store with keys that no earlier job has used, on a connection that nothing else blocks."""
    world: Any = dist.group.WORLD
    store = world.get_group_store().clone()
    attempt = f"mf_scale/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    while True:
        own = dist.PrefixStore(f"{attempt}/{store.add(f'{attempt}/jobs of {rank}', 1)}", store)
        # Skip a job that the others abandoned while they waited for this rank.
        if not own.check(["failure"]):
            return own
