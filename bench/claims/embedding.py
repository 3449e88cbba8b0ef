"""The embedding's error against N, beside the paper's bound."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import mf_scale as mf
from bench.claims.drawing import THEORY, add_legend, curve, panels
from bench.claims.estimates import slope_and_error
from bench.claims.populations import sampled, whole
from bench.claims.records import Row
from bench.common import print_table

CONFIDENCE = 0.95


class Plan(NamedTuple):
    problems: tuple[str, ...] = mf.envs.NAMES
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)
    agents: tuple[int, ...] = (1, 10, 100, 1000, 10_000, 100_000)
    populations: int = 16
    true_agents: int = 2**18


FULL, QUICK = Plan(), Plan(("epidemic",), (1, 2), (10, 100), populations=4, true_agents=2**12)


def bound(agents: np.ndarray, confidence: float = CONFIDENCE) -> np.ndarray:
    """For a kernel of at most 1. The paper's e solves confidence = 1 - exp(-2 e)."""
    e = -math.log1p(-confidence) / 2
    return (1 + math.sqrt(e)) * np.sqrt(2 / agents)


def measure(plan: Plan) -> Iterator[Row]:
    for problem, seed in product(plan.problems, plan.seeds):
        env = mf.envs.make(problem)
        hidden = env._start(plan.populations, np.random.default_rng(seed))
        stand_ins = whole(env)(hidden)
        embed = mf.MeanEmbedding(seed=seed).fit(stand_ins).transform
        truth = embed(whole(env, plan.true_agents)(hidden))
        stand_in_errors = np.linalg.norm(embed(stand_ins) - truth, axis=1)
        for agents in plan.agents:
            errors = np.linalg.norm(embed(sampled(env, agents, seed)(hidden)) - truth, axis=1)
            yield {
                "problem": problem,
                "seed": seed,
                "agents": agents,
                "mean": float(errors.mean()),
                "worst": float(errors.max()),
                "stand_in": float(stand_in_errors.mean()),
            }


def report(rows: pd.DataFrame) -> Figure:
    rows = rows.assign(bound=bound(rows.agents))
    problems, table = rows.groupby("problem", sort=False), []
    figure, (line,) = panels(1, len(problems), sharey=True)
    for axes, (problem, own) in zip(line, problems, strict=True):
        by_agents = own.groupby("agents")[["bound", "worst"]].max()
        axes.plot(by_agents["bound"], label=f"the bound, at {CONFIDENCE:.0%}", **THEORY)
        axes.plot(by_agents["worst"], "^", color="C1", markersize=4, label="worst")
        curve(axes, own, "agents", "mean", "mean", color="C0")
        axes.set(title=problem, xscale="log", yscale="log", xlabel="Agents, N")
        one_agent_error = (own["mean"] * np.sqrt(own.agents)).mean()
        table.append(
            [
                problem,
                slope_and_error(own, "mean", "agents"),
                f"{(own['mean'] / own.bound).mean():.2f}",
                f"{(own.worst / own.bound).max():.2f}",
                f"{(one_agent_error / own.stand_in.mean()) ** 2:,.0f}",
            ]
        )
    header = ["Problem", "Slope", "Mean / bound", "Worst / bound", "Agents a stand-in is worth"]
    print_table(header, table)
    line[0].set_ylabel("Distance from the true embedding")
    add_legend(figure)
    return figure
