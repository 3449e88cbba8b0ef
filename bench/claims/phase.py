"""The phase transition: error over (n, N), under the paper's ridge and under the tuned one."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

import mf_scale as mf
from bench.claims.drawing import panels
from bench.claims.estimates import mean_and_error, slopes
from bench.claims.populations import whole
from bench.claims.records import Row
from bench.claims.scoring import Probes, regret
from bench.common import print_table

# h is 1 for the RBF kernel. Nobody knows b and c: these are a moderate decay, and the least
# smoothness, at which the paper's two statements of its threshold agree.
H, B, C = 1, 2, 1
THRESHOLD = H * (C + 1 / B) / (C + 3)
_FEW_AGENTS = 256
_ERRORS = {"regret": "Regret", "q_error": "Q error"}


class Plan(NamedTuple):
    problems: tuple[str, ...] = ("herding", "polarisation")
    seeds: tuple[int, ...] = (1, 2, 3)
    n: tuple[int, ...] = (16, 64, 256, 1024)
    agents: tuple[int, ...] = (4, 32, 256, 2048, 16_384, 131_072)
    most_agents: int = 2**24  # n N.
    episodes: int = 64


FULL, QUICK = Plan(), Plan(("epidemic",), (1,), n=(16,), agents=(4, 2048), episodes=2)


def scheduled_ridge(n: int, agents: int) -> float:
    if n > agents**THRESHOLD:
        return (math.log(n) / agents) ** (H / (C + 3))
    return n ** (-B / (B * C + 1))


def in_turns(actions: np.ndarray) -> np.ndarray:
    """An order of the rows in which the actions take turns, so that a short log lacks none."""
    return np.argsort(pd.Series(actions).groupby(actions).cumcount().to_numpy(), kind="stable")


def measure(plan: Plan) -> Iterator[Row]:
    for problem, seed in product(plan.problems, plan.seeds):
        env = mf.envs.make(problem)
        probes = Probes(env, 128, seed)
        for agents in plan.agents:
            sizes = [n for n in plan.n if n * agents <= plan.most_agents]
            log = env.sample(max(sizes), agents, seed)
            batch = mf.embed(log, seed=seed)[in_turns(log.actions)]
            for n in sizes:
                tuned = mf.MFFQI(env.gamma, variant="paper", seed=seed).fit(batch[:n])
                # The kernels stay as tuned, so the two fits differ only in the ridge.
                settings = tuned.settings_ | {"ridge": scheduled_ridge(n, agents)}
                scheduled = mf.MFFQI(**settings).fit(batch[:n])
                for ridge, model in (("scheduled", scheduled), ("tuned", tuned)):
                    yield {
                        "problem": problem,
                        "seed": seed,
                        "n": n,
                        "agents": agents,
                        "ridge": ridge,
                        "lambda": model.settings_["ridge"],
                        "converged": model.summary()["iteration"]["converged"],
                        "q_error": probes.q_error(model),
                        "regret": regret(env, model, whole(env), plan.episodes, seed),
                    }


def report(rows: pd.DataFrame) -> Figure:
    maps = rows.groupby(["problem", "ridge"])
    figure, grid = panels(len(maps), len(_ERRORS))
    figure.set_figheight(2.3 * len(maps))
    for line, ((problem, ridge), own) in zip(grid, maps, strict=True):
        for axes, (error, name) in zip(line, _ERRORS.items(), strict=True):
            means = rows.groupby(["problem", "ridge", "n", "agents"])[error].mean()
            _draw_map(axes, own, error, LogNorm(means[means > 0].min(), means.max(), clip=True))
            axes.set_title(f"{name}: {problem}, {ridge} ridge", fontsize=10)
    _print_slopes(rows)
    for ridge, own in rows.groupby("ridge"):
        low, middle, high = own["lambda"].quantile([0, 0.5, 1])
        print(f"The {ridge} ridge runs from {low:.1e} to {high:.1e}, with median {middle:.1e}.")
        print(f"{(~own.converged).sum()} of its {len(own)} fits did not converge.")
    return figure


def _print_slopes(rows: pd.DataFrame) -> None:
    is_above = rows.n > rows.agents**THRESHOLD
    regions = {
        "above": is_above,
        f"above, N ≤ {_FEW_AGENTS}": is_above & (rows.agents <= _FEW_AGENTS),
        f"above, N > {_FEW_AGENTS}": is_above & (rows.agents > _FEW_AGENTS),
        "below": ~is_above,
    }
    table = []
    for region, is_inside in regions.items():
        for names, own in rows[is_inside].groupby(["ridge", "problem"]):
            fits = [slopes(own, error, "n", "agents") for error in _ERRORS]
            cells = [mean_and_error(fit[cause], 2) for fit in fits for cause in fit]
            table.append([region, *names, *cells])
    header = [f"{name} in {cause}" for name in _ERRORS.values() for cause in "nN"]
    print_table(["Region", "Ridge", "Problem", *header], table)


def _draw_map(axes: Axes, rows: pd.DataFrame, error: str, colours: LogNorm) -> None:
    """Each cell shows its mean and standard error, in a frame if it lies below the threshold."""
    cells = rows.groupby(["n", "agents"])[error]
    means = cells.mean().unstack()
    axes.imshow(means, norm=colours, cmap="YlOrRd", alpha=0.7, origin="lower", aspect="auto")
    for (n, agents), values in cells:
        frame = None if n > agents**THRESHOLD else {"fill": False}
        place = means.columns.get_loc(agents), means.index.get_loc(n)
        text = mean_and_error(values).replace(" ± ", "\n±")
        axes.text(*place, text, ha="center", va="center", fontsize=8, bbox=frame)
    axes.set_xticks(range(means.shape[1]), [f"{size:,}" for size in means.columns], fontsize=9)
    axes.set_yticks(range(means.shape[0]), [f"{size:,}" for size in means.index], fontsize=9)
    axes.set(xlabel="Agents, N", ylabel="Transitions, n")
