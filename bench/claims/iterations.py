"""Error against the number of steps kappa, beside gamma^kappa."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import mf_scale as mf
from bench.claims.drawing import THEORY, add_legend, curve, panels
from bench.claims.estimates import mean_and_error, slopes
from bench.claims.records import Row
from bench.claims.scoring import Probes, policy_gap
from bench.common import print_table

_STEPS_TO_THE_LIMIT = 200


class Plan(NamedTuple):
    problems: tuple[str, ...] = mf.envs.NAMES
    seeds: tuple[int, ...] = (1, 2, 3)
    steps: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 48, 64)
    n: int = 600
    agents: int = 1000
    episodes: int = 128


FULL, QUICK = Plan(), Plan(("epidemic",), (1,), steps=(1, 8), n=40, agents=20, episodes=2)


def iteration_term(gamma: float, steps: int, largest_reward: float) -> float:
    """The part of the paper's bound that more steps remove."""
    q_max = largest_reward / (1 - gamma)
    return 4 * gamma ** (steps + 1) * q_max / (1 - gamma)


def measure(plan: Plan) -> Iterator[Row]:
    for problem, seed in product(plan.problems, plan.seeds):
        env = mf.envs.make(problem)
        log, probes = env.sample(plan.n, plan.agents, seed), Probes(env, 128, seed)
        batch, largest_reward = mf.embed(log, seed=seed), float(np.abs(log.rewards).max())
        last = mf.MFFQI(env.gamma, variant="paper", iterations=_STEPS_TO_THE_LIMIT, seed=seed)
        limit = last.fit(batch).q_values(probes.populations)
        for steps in plan.steps:
            model = mf.MFFQI(**last.settings_ | {"iterations": steps}).fit(batch)
            q = model.q_values(probes.populations)
            yield {
                "problem": problem,
                "seed": seed,
                "gamma": env.gamma,
                "steps": steps,
                "from_limit": float(np.abs(q - limit).mean()),
                "from_optimum": float(np.abs(q - probes.truth).mean()),
                "gap": policy_gap(env, model, plan.episodes, seed),
                "term": iteration_term(env.gamma, steps, largest_reward),
            }


def report(rows: pd.DataFrame) -> Figure:
    problems, table = rows.groupby("problem", sort=False), []
    figure, (line,) = panels(1, len(problems), sharey=True)
    for axes, (problem, own) in zip(line, problems, strict=True):
        axes.plot(
            own.groupby("steps").term.mean(), label=r"the bound's $\gamma^\kappa$ term", **THEORY
        )
        curve(axes, own, "steps", "from_limit", "Q from its limit")
        curve(axes, own, "steps", "from_optimum", "Q from Q*")
        curve(axes, own, "steps", "gap", "the greedy policy's Q from Q*")
        axes.set(title=problem, yscale="log", xlabel=r"Steps, $\kappa$")
        factors = np.exp(slopes(own, "from_limit", "steps", log_causes=False).steps)
        first, last = (own[own.steps == steps] for steps in (own.steps.min(), own.steps.max()))
        table.append(
            [
                problem,
                mean_and_error(factors),
                mean_and_error(first.gap),
                mean_and_error(last.gap),
                mean_and_error(last.from_optimum),
                f"{(own.gap / own.term).max():.2f}",
            ]
        )
    header = ["Factor per step", "First gap", "Last gap", "Last Q from Q*", "Worst gap / term"]
    print_table(["Problem", *header], table)
    line[0].set_ylabel("Mean absolute difference")
    add_legend(figure)
    return figure
