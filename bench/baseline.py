"""This version beside another checkout of mf_scale, such as the last release.

Each side runs this file as a script, so it uses only the public interface.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import mf_scale as mf

_DECISIONS, _SEEDS = 500, (1, 2, 3)


def _timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def small(name, n, agents, seed):
    env = mf.envs.make(name)
    data, model = env.sample(n, agents, seed=seed), mf.MFFQI(env.gamma, device="cpu")
    one = env.sample(1, 400).states.values[None]
    seconds = {"fit": _timed(lambda: model.fit(data))}
    for call in (model.predict, model.decide):
        times = (_timed(lambda call=call: call(one)) for _ in range(_DECISIONS))
        seconds[call.__name__] = statistics.median(times)
    return seconds | {"loss": env.regret(model, episodes=128, agents=agents)}


def from_disk(folder, agents, options):
    env = mf.envs.make("economy")
    model = mf.MFFQI(env.gamma, memory="4GiB", device="cpu", **options)
    seconds = _timed(lambda: model.fit(mf.Transitions.from_chunks(folder)))
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text())[1] if status.exists() else "nan"
    loss = env.regret(model, episodes=512, agents=agents)
    return {"fit": seconds, "MiB": float(peak) / 1024, "loss": loss}


def run(checkout, *task):
    environment = os.environ | {"PYTHONPATH": str(Path(checkout).resolve())}
    # With -P, this folder's modules cannot shadow others of the same name.
    command = [sys.executable, "-P", __file__, json.dumps(task)]
    return json.loads(subprocess.check_output(command, env=environment))


def report(baseline, small_size, large_size):
    """Each size is (n, N)."""
    from bench.common import print_table
    from bench.disk import write_shards

    own, rows = Path(mf.__file__).parents[1], []

    def row(task, new, old, key="fit", unit=1):
        times = (f"{unit * each[key]:.4g}" for each in (new, old))
        losses = (f"{each['loss']:.3f}" if key == "fit" else "" for each in (new, old))
        rows.append([task, *times, f"{old[key] / new[key]:.1f}", *losses])

    print("## Against the baseline\n")
    for name in mf.envs.NAMES:
        # The two take turns, so a slow spell of the machine hits both.
        runs = [
            [run(each, "small", name, *small_size, seed) for each in (own, baseline)]
            for seed in _SEEDS
        ]
        new, old = (
            {key: statistics.mean(each[key] for each in side) for key in side[0]}
            for side in zip(*runs, strict=True)
        )
        row(f"{name}, fit of {small_size[0]:,}, s", new, old)
        for call in ("predict", "decide"):
            row(f"{name}, {call}, ms", new, old, call, 1e3)
    with tempfile.TemporaryDirectory() as folder:
        write_shards(Path(folder), *large_size)
        task, old = (
            f"fit of {large_size[0]:,} from disk, s",
            run(baseline, "from_disk", folder, large_size[1], {}),
        )
        for label, options in (
            ("economy", {}),
            ("economy without dynamics", {"outer": "matern32"}),
        ):
            new = run(own, "from_disk", folder, large_size[1], options)
            row(f"{label}, {task}", new, old)
            row(f"{label}, peak MiB", new, old, "MiB")
    print_table(["Task", "This version", "Baseline", "Ratio", "Loss", "The baseline's loss"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    function, *arguments = json.loads(sys.argv[1])
    mf.MFFQI(device="cpu").fit(mf.envs.make("economy").sample(300, 300))  # Loads all the code.
    print(json.dumps(globals()[function](*arguments)))
