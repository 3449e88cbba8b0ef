"""Real processes in a gloo group on loopback. They fork from one that has loaded the library."""

import multiprocessing
import os
import socket
import warnings
from datetime import timedelta

import torch.distributed as dist

import mf_scale as mf

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.parallel.warm"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(size, work, *arguments, frozen=None, **options):
    """Each rank's result, or its exception, or its exit status if it gave neither.

    Every process must end by itself, apart from a `frozen` one.
    """
    port, started = free_port(), []
    for rank in range(size):
        inbox, outbox = _context.Pipe(duplex=False)
        job = rank, size, port, outbox, work, arguments, options
        started.append((_context.Process(target=_main, args=job), inbox))
        started[-1][0].start()
        outbox.close()
    try:
        return [_outcome(*each) for rank, each in enumerate(started) if rank != frozen]
    finally:
        for process, _ in started:
            process.kill()


def _outcome(process, inbox):
    assert inbox.poll(120), "a rank hangs"
    try:
        outcomes = [inbox.recv()]
    except EOFError:
        outcomes = []
    process.join(30)
    assert process.exitcode is not None, "a rank does not exit"
    return [*outcomes, process.exitcode][0]


def _main(rank, size, port, outbox, work, arguments, options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", mf.ConvergenceWarning)
    address, wait = f"tcp://127.0.0.1:{port}", timedelta(seconds=60)
    dist.init_process_group("gloo", address, wait, size, rank)
    try:
        outbox.send(work(*arguments, **options))
    except BaseException as error:
        outbox.send(error)
    dist.destroy_process_group()
