"""From a long Parquet table to embeddings, beside reading it and embedding it from memory."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import mf_scale as mf
from bench.common import apart, mebibytes, print_table

_STATE, _AGENTS, _STEPS, _ROWS_PER_GROUP = ["a", "b", "c", "d"], 1000, 50, 10**6


def write_log(path, rows, order):
    """Runs of 50 steps of 1,000 agents, with the action and reward repeated on every row."""
    rng, steps = np.random.default_rng(0), rows // _AGENTS
    numbers = np.arange(rows) // _AGENTS
    if order == "by agent":
        numbers = np.arange(rows) % steps
    elif order == "shuffled":
        rng.shuffle(numbers)
    actions, rewards = rng.integers(3, size=steps), rng.normal(size=steps)
    tables = (
        pa.table(
            {"run": part // _STEPS, "t": part % _STEPS, "act": actions[part], "gain": rewards[part]}
            | {name: rng.standard_normal(len(part), np.float32) for name in _STATE}
        )
        for part in np.array_split(numbers, -(-rows // _ROWS_PER_GROUP))
    )
    with pq.ParquetWriter(path, (first := next(tables)).schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _warm_up():
    agents = np.ones((2, 9, len(_STATE)), np.float32)
    mf.embed(mf.Transitions(agents, [0, 1], [0, 1], agents))


def in_memory(path):
    """Seconds to read and to embed. Grouping the rows, in between, is not counted."""
    _warm_up()
    start = time.perf_counter()
    table = pq.read_table(path)
    reading = time.perf_counter() - start
    agents = np.column_stack([table[name] for name in _STATE]).reshape(-1, _AGENTS, len(_STATE))
    steps = np.arange(len(agents))
    data = mf.Transitions.from_trajectories(agents, steps % 3, steps, episodes=steps // _STEPS)
    start = time.perf_counter()
    mf.embed(data)
    return reading, time.perf_counter() - start


def streamed(path, memory):
    _warm_up()
    read_table, start = mf.read_table, time.perf_counter()
    data = read_table(
        path, step="t", episode="run", state=_STATE, action="act", reward="gain", memory=memory
    )
    mf.embed(data, memory=memory)
    return time.perf_counter() - start, mebibytes("VmHWM")


def report(rows, memory, orders):
    print(f'## From a table\n\n{rows:,} rows of Parquet, with memory="{memory}".\n')
    lines = []
    for order in orders:
        with tempfile.TemporaryDirectory() as name:
            path = Path(name, "log.parquet")
            write_log(path, rows, order)
            (reading, embedding), (seconds, peak) = (
                apart(in_memory, path),
                apart(streamed, path, memory),
            )
        times = (f"{each:.1f}" for each in (reading, embedding, seconds))
        lines.append([order, *times, f"{seconds / (reading + embedding):.2f}", f"{peak:,.0f}"])
    header = ["Rows", "pyarrow, s", "Embedding from memory, s", "From the file, s", "Ratio"]
    print_table([*header, "The process's peak MiB"], lines)
