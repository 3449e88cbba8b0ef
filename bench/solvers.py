"""The measurements behind backend="auto" and solver="auto" on a CPU: python -m bench.solvers"""

import argparse
from functools import partial

import numpy as np
import torch

import mf_scale as mf
from bench.common import best_times, print_hardware, print_table
from mf_scale.backends.products import BACKENDS


def compare_backends(rows: int, width: int) -> list[object]:
    rng = np.random.default_rng(0)
    points = torch.from_numpy(rng.standard_normal((rows, width)) / width**0.5)
    vectors = torch.from_numpy(rng.standard_normal((rows, 4)))
    keops, tiles = (
        partial(BACKENDS[name]("matern32", points, torch.float64), points)
        for name in ("keops", "torch")
    )
    torch.testing.assert_close(keops(vectors), tiles(vectors))
    seconds = best_times({"keops": lambda: keops(vectors), "torch": lambda: tiles(vectors)}, 3)
    return [
        width,
        *(f"{time:.3f}" for time in seconds.values()),
        f"{seconds['keops'] / seconds['torch']:.1f}",
    ]


def compare_solvers(rows: int) -> list[object]:
    env = mf.envs.make("herding")
    batch = mf.embed(env.sample(rows, 200), device="cpu")
    probes = env.sample(200, 200, seed=1).states
    settings = mf.MFFQI(env.gamma, device="cpu").fit(batch).settings_
    models = {name: mf.MFFQI(**settings | {"solver": name}) for name in ("direct", "cg")}
    seconds = best_times({name: lambda m=model: m.fit(batch) for name, model in models.items()}, 1)
    difference = np.abs(models["cg"].q_values(probes) - models["direct"].q_values(probes)).max()
    engine = models["cg"].summary()["engine"]
    return [
        f"{rows:,}",
        *(f"{time:.1f}" for time in seconds.values()),
        f"{seconds['cg'] / seconds['direct']:.1f}",
        f"{engine['cg_steps'] / engine['solves']:.1f}",
        f"{difference:.0e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2000, 6000, 12000])
    parser.add_argument("--widths", type=int, nargs="+", default=[4, 8, 64])
    arguments = parser.parse_args()
    print_hardware()
    print(f"One Matern 3/2 product in float64, n = {2 * arguments.rows[0]:,}, four columns.\n")
    print_table(
        ["Width", "KeOps, s", "torch, s", "KeOps / torch"],
        [compare_backends(2 * arguments.rows[0], width) for width in arguments.widths],
    )
    print("A whole fit on embedded herding data, with the tuned settings given.\n")
    print_table(
        ["n", "direct, s", "cg, s", "cg / direct", "CG steps per solve", "Largest difference in Q"],
        [compare_solvers(rows) for rows in arguments.rows],
    )


if __name__ == "__main__":
    main()
