"""One job under torchrun on one and two ranks, and the cost model beside what was measured."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch.distributed as dist

import mf_scale as mf
from bench.common import measured, print_table
from bench.costs import Job
from bench.disk import write_shards

_COLUMNS = 6
_SAME = 2e-3  # Twice the default tol.


def work(folder):
    """What each rank runs. The leader prints its figures."""
    dist.init_process_group("gloo")
    env = mf.envs.make("economy")
    model = mf.MFFQI(env.gamma, backup="log", device="cpu")  # Then all stages are shared.
    with mf.alone():
        model.fit(env.sample(200, 10))  # Loads the compiled loops.
    dist.barrier()
    seconds, memory = measured(lambda: model.fit(mf.Transitions.from_chunks(folder)))
    if dist.get_rank() == 0:
        q = model.q_values(env.sample(100, 100, seed=0).states).tolist()
        width = model.fitted_.function.spec.view.width
        print(json.dumps(model.summary() | {"fit": seconds, "MiB": memory, "q": q, "width": width}))
    dist.destroy_process_group()


def launch(folder, n, agents, ranks):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "-m", "bench.ranks", folder]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "ignore"}
    settings |= dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    start = time.perf_counter()
    printed = subprocess.check_output(command, env=os.environ | settings)
    run = json.loads(printed) | {"whole": time.perf_counter() - start}
    centres, steps = run["engine"]["centers"] or n, run["iteration"]["steps"]
    return Job(n, agents, ranks, _COLUMNS, run["width"], centres, steps), run


def report(small, large):
    """Each size is (n, N). The small job on one rank gives the model its rates."""
    runs = []
    for size in (small, large):
        with tempfile.TemporaryDirectory() as folder:
            write_shards(Path(folder), *size)
            runs += [launch(folder, *size, ranks) for ranks in (1, 2)]
    print("## Ranks\n\nOne thread each, with all defaults.\n")
    rows = []
    for (job, run), (_, alone) in zip(runs, [runs[0]] * 2 + [runs[2]] * 2, strict=True):
        exchanged = run["job"]["exchanged_bytes"]["iterate"] if job.ranks > 1 else 0
        difference = np.abs(np.subtract(run["q"], alone["q"])).max() / np.std(alone["q"])
        if difference > _SAME:
            sys.exit(f"Q on {job.ranks} ranks is off by {difference:.1e} of its spread.")
        rows.append(
            [
                *(f"{each:,}" for each in (job.n, job.agents, job.ranks, job.centres)),
                f"{run['fit']:.1f}",
                f"{alone['fit'] / run['fit']:.2f}",
                f"{alone['whole'] / run['whole']:.2f}",
                f"{exchanged / job.steps:,.0f}",
                f"{difference:.0e}",
            ]
        )
    header = ["n", "N", "Ranks", "Centres", "Seconds", "Speed-up", "With start-up"]
    print_table([*header, "Bytes a step", "Difference in Q"], rows)
    _compare(*runs[0], *runs[3])


def report_long(sizes):
    """Two cores may not do twice the work of one, so two whole jobs also run side by side."""
    rows = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
            write_shards(Path(folder), *size)
            one, two = (launch(folder, *size, ranks)[1]["fit"] for ranks in (1, 2))
            both = [run["fit"] for _, run in pool.map(partial(launch, folder, *size), (1, 1))]
        ratios = one / two, 2 * one / np.mean(both)
        rows.append([*size, f"{one:.0f}", f"{two:.0f}", *(f"{each:.2f}" for each in ratios)])
    print_table(["n", "N", "One rank, s", "Two ranks, s", "Speed-up", "The machine's most"], rows)


def _compare(known, timed, job, run):
    rates = {stage: work / timed["seconds"][stage] for stage, work in known.work().items()}
    print("Rates:", ", ".join(f"{stage} {rate:.1e}" for stage, rate in rates.items()), "\n")
    rows = [
        [f"{stage}, seconds", f"{work / rates[stage]:.1f}", f"{run['seconds'][stage]:.1f}"]
        for stage, work in job.work().items()
    ]
    rows += [
        [f"{stage}, kB", f"{size / 1e3:,.0f}", f"{run['job']['exchanged_bytes'][stage] / 1e3:,.0f}"]
        for stage, size in job.exchanged().items()
    ]
    rows.append(["memory, MiB", f"{job.memory() / 2**20:,.0f}", f"{run['MiB']:,.0f}"])
    print_table([f"n = {job.n:,} on two ranks", "Model", "Measured"], rows)


if __name__ == "__main__":
    work(sys.argv[1])
