"""The library against itself on a CPU: backends, solvers, discounts and prediction."""

from functools import partial

import numpy as np
import torch

import mf_scale as mf
from bench.common import best_times, print_table
from mf_scale.backends.products.choose import BACKENDS
from mf_scale.kernels.base import KERNELS


def compare_backends(rows: int, width: int) -> list[object]:
    rng = np.random.default_rng(0)
    points = torch.from_numpy(rng.standard_normal((rows, width)) / width**0.5)
    vectors = torch.from_numpy(rng.standard_normal((rows, 4)))
    keops, tiles = (
        partial(BACKENDS[name](KERNELS["matern32"](), points, torch.float64), points)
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
    # In fitted dynamics, the regression would not grow with the log.
    settings = mf.MFFQI(env.gamma, backup="log", device="cpu").fit(batch).settings_
    models = {name: mf.MFFQI(**settings | {"solver": name}) for name in ("direct", "nystrom", "cg")}
    seconds = best_times({name: partial(model.fit, batch) for name, model in models.items()}, 1)
    exact, *others = (model.q_values(probes) for model in models.values())
    engine = models["cg"].summary()["engine"]
    return [
        f"{rows:,}",
        *(f"{time:.1f}" for time in seconds.values()),
        *(f"{np.abs(other - exact).max() / exact.std():.0e}" for other in others),
        f"{engine['kernel_products'] / engine['solves']:.1f}",
    ]


def compare_discounts(name: str, rows: int) -> list[object]:
    batch = mf.embed(mf.envs.make(name).sample(rows, 200), device="cpu")
    models = {gamma: mf.MFFQI(gamma, backup="log", device="cpu") for gamma in (0.9, 0.99)}
    short, long = best_times(
        {gamma: partial(model.fit, batch) for gamma, model in models.items()}, 2
    ).values()
    steps = [model.summary()["iteration"]["steps"] for model in models.values()]
    return [name, *steps, f"{short:.1f}", f"{long:.1f}", f"{long / short:.1f}"]


def compare_prediction(view: str, rows: int) -> list[object]:
    env = mf.envs.make("economy")
    data, one = env.sample(rows, 200), env.sample(1, 1000, seed=1).states
    model = mf.MFFQI(env.gamma, view=view, device="cpu").fit(data)
    embedding = mf.MeanEmbedding(device="cpu").fit(data.states)
    work = {"predict": partial(model.predict, one), "embed": partial(embedding.transform, one)}
    whole, bare = best_times(work, 200).values()
    return [view, f"{1e3 * whole:.2f}", f"{1e3 * bare:.2f}", f"{whole / bare:.1f}"]


def report(sizes: list[int], widths: list[int]) -> None:
    print(
        f"## Backends\n\nOne Matern 3/2 product in float64, n = {2 * sizes[0]:,}, four columns.\n"
    )
    print_table(
        ["Width", "KeOps, s", "torch, s", "KeOps / torch"],
        [compare_backends(2 * sizes[0], width) for width in widths],
    )
    print("## Solvers\n\nA whole fit on embedded herding data, with the tuned settings given.\n")
    print_table(
        [
            "n",
            "direct, s",
            "nystrom, s",
            "cg, s",
            "nystrom's difference",
            "cg's difference",
            "cg's products per step",
        ],
        [compare_solvers(rows) for rows in sizes],
    )
    print(f"## Discounts\n\nAll defaults on embedded data, n = {sizes[-1]:,}.\n")
    print_table(
        ["Problem", "Steps at 0.9", "Steps at 0.99", "0.9, s", "0.99, s", "Ratio"],
        [compare_discounts(name, sizes[-1]) for name in mf.envs.NAMES],
    )
    print(f"## Prediction\n\nOne population of 1,000, from a model of n = {sizes[-1]:,}.\n")
    print_table(
        ["View", "predict, ms", "Embedding, ms", "Ratio"],
        [compare_prediction(view, sizes[-1]) for view in ("moments", "denoised")],
    )
