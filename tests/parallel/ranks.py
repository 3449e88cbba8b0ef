"""Real processes in a gloo group on loopback. They fork from one that has loaded the library."""

import multiprocessing
import os
import socket
import warnings
from datetime import timedelta

import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.parallel.warm"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(size, work, *arguments, frozen=None, **options):
    """Each rank's result, or its exception, or its exit status if it gave neither.

    Every process must end by itself, apart from a `frozen` one. They obey the test's warning
    filters, so a warning that would fail the test is a rank's outcome.
    """
    port, started = 0, []
    filters = [each for each in warnings.filters if each[2].__module__.startswith("mf_scale")]
    try:
        for rank in range(size):
            inbox, outbox = _context.Pipe(duplex=False)
            job = rank, size, port, filters, outbox, work, arguments, options
            started.append((_context.Process(target=_main, args=job), inbox))
            started[-1][0].start()
            outbox.close()
            # A rank that found nobody listening would sleep before it tried again.
            port = port or inbox.recv()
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


def _main(rank, size, port, filters, outbox, work, arguments, options):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    warnings.filters[:0] = filters
    wait = timedelta(seconds=60)
    store = dist.TCPStore("127.0.0.1", port, size, rank == 0, wait, wait_for_workers=False)
    if rank == 0:
        outbox.send(store.port)
    dist.init_process_group("gloo", timeout=wait, world_size=size, rank=rank, store=store)
    dist.barrier()  # A rank with no work must not leave while another is still connecting.
    try:
        outbox.send(work(*arguments, **options))
    except BaseException as error:
        outbox.send(error)
    dist.destroy_process_group()
