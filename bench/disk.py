"""Fits from shards on disk, within a memory budget."""

import tempfile
import time
from pathlib import Path

import mf_scale as mf
from bench.common import apart, mebibytes, print_table
from bench.peers import dense
from mf_scale.data.numpy_files import write_arrays

_AGENTS_PER_SHARD = 10**7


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
