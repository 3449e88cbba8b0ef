"""Fits of logs that are not in memory: from shards on disk, and from a generator."""

import tempfile
import time
from pathlib import Path

import mf_scale as mf
from bench.common import apart, measured, mebibytes, print_table
from bench.peers import dense
from mf_scale.data.numpy_files import write_arrays

_AGENTS_PER_SHARD, _ROWS_PER_CHUNK = 10**7, 50_000


def write_shards(folder, n, agents):
    env, rows = mf.envs.make("economy"), max(_AGENTS_PER_SHARD // agents, 1)
    for start in range(0, n, rows):
        data = env.sample(min(rows, n - start), agents, seed=start + 1)
        arrays = {"states": dense(data.states), "next_states": dense(data.next_states)}
        write_arrays(
            folder / str(start), arrays | {"actions": data.actions, "rewards": data.rewards}
        )


def fit(folder, agents, memory):
    env, start = mf.envs.make("economy"), time.perf_counter()
    model = mf.MFFQI(env.gamma, memory=memory, device="cpu").fit(mf.Transitions.from_chunks(folder))
    seconds, peak, summary = time.perf_counter() - start, mebibytes("VmHWM"), model.summary()
    return [
        f"{seconds:.0f}",
        ", ".join(f"{stage:.0f}" for stage in summary["seconds"].values()),
        f"{peak:,.0f}",
        f"{env.regret(model, episodes=512, agents=min(agents, 1000)):.3f}",
    ]


def report(shapes, memory):
    print(f'## From disk\n\nAll defaults, with memory="{memory}".\n')
    rows = []
    for n, agents in shapes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_shards(folder, n, agents)
            size = sum(file.stat().st_size for file in folder.rglob("*.npy")) / 2**20
            rows.append(
                [f"{n:,}", f"{agents:,}", f"{size:,.0f}", *apart(fit, folder, agents, memory)]
            )
    stages = "Embed, tune, prepare, iterate"
    print_table(
        ["n", "N", "MiB on disk", "Seconds", stages, "The process's peak MiB", "Loss"], rows
    )


def fit_generated(n, agents):
    env, simulating = mf.envs.make("herding"), 0.0
    mf.MFFQI(env.gamma, device="cpu").fit(env.sample(300, 300))  # Loads all the code.

    def chunks():
        nonlocal simulating
        for first in range(0, n, _ROWS_PER_CHUNK):
            start = time.perf_counter()
            chunk = env.sample(min(_ROWS_PER_CHUNK, n - first), agents, seed=first + 1)
            simulating += time.perf_counter() - start
            yield chunk

    model = mf.MFFQI(env.gamma, device="cpu")
    seconds, memory = measured(lambda: model.fit(mf.Transitions.from_chunks(chunks)))
    seconds -= simulating
    figures = (
        f"{seconds:.1f}",
        f"{1e6 * seconds / n:.1f}",
        f"{memory:,.0f}",
        f"{2**20 * memory / n:,.0f}",
    )
    return [
        f"{n:,}",
        f"{simulating:.0f}",
        *figures,
        f"{env.regret(model, episodes=512, agents=agents):.3f}",
    ]


def report_generated(sizes, agents):
    print(f"## From a generator\n\nHerding with N = {agents}, and all defaults.\n")
    header = [
        "n",
        "Simulating, s",
        "Fitting, s",
        "Microseconds a row",
        "Peak MiB",
        "Bytes a row",
        "Loss",
    ]
    print_table(header, [apart(fit_generated, n, agents) for n in sizes])
