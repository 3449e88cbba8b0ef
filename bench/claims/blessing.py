"""The blessing of many agents: regret against N, with the number of transitions fixed."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

import mf_scale as mf
from bench.claims.drawing import add_legend, curve, label_regrets, panels
from bench.claims.estimates import mean_and_error, slope_and_error
from bench.claims.populations import sampled, whole
from bench.claims.records import Row
from bench.claims.scoring import regret
from bench.common import print_table

VARIANTS = ("paper", "default")
# A policy that acts on N agents gains from N even if it learned nothing more. One that is shown
# the whole population gains only through its log, which is what the paper claims.
_SIGHTS = {"whole": ("the whole population", "-"), "sampled": ("N agents", ":")}
_MANY = 1000  # Agents. Slopes are fitted up to here, and from here on.


class Plan(NamedTuple):
    problems: tuple[str, ...] = ("herding", "polarisation")
    seeds: tuple[int, ...] = (1, 2, 3)
    agents: tuple[int, ...] = (10, 100, 1000, 10_000, 100_000)
    n: int = 1000
    episodes: int = 256
    most_starting_agents: int = 3_200_000  # Over all episodes, which are fewer for the largest N.


FULL, QUICK = Plan(), Plan(("epidemic",), (1,), agents=(10,), n=40, episodes=2)


def measure(plan: Plan) -> Iterator[Row]:
    for problem, seed in product(plan.problems, plan.seeds):
        env = mf.envs.make(problem)
        for agents in plan.agents:
            batch = mf.embed(env.sample(plan.n, agents, seed), seed=seed)
            affordable = min(plan.episodes, plan.most_starting_agents // agents)
            for variant in VARIANTS:
                model = mf.MFFQI(env.gamma, variant=variant, seed=seed).fit(batch)
                yield {
                    "problem": problem,
                    "seed": seed,
                    "agents": agents,
                    "variant": variant,
                    "converged": model.summary()["iteration"]["converged"],
                    "whole": regret(env, model, whole(env), plan.episodes, seed),
                    "sampled": regret(env, model, sampled(env, agents, seed), affordable, seed),
                }


def report(rows: pd.DataFrame) -> Figure:
    problems, sizes, table = rows.groupby("problem", sort=False), rows.agents.unique(), []
    figure, (line,) = panels(1, len(problems), sharey=True)
    for axes, (problem, of_problem) in zip(line, problems, strict=True):
        for (colour, variant), sight in product(enumerate(VARIANTS), _SIGHTS):
            own, (seen, dashes) = of_problem[of_problem.variant == variant], _SIGHTS[sight]
            label = f"{variant}, shown {seen}"
            curve(axes, own, "agents", sight, label, color=f"C{colour}", linestyle=dashes)
            regrets = [mean_and_error(own[own.agents == size][sight]) for size in sizes]
            halves = own[own.agents <= _MANY], own[own.agents >= _MANY]
            fitted = [slope_and_error(half, sight, "agents") for half in halves]
            table.append([problem, variant, seen, *regrets, *fitted])
        axes.set(title=problem, xscale="log", xlabel="Agents, N")
        label_regrets(axes)
    header = [*(f"N = {size:,}" for size in sizes), f"Slope to {_MANY:,}", "Slope beyond"]
    print_table(["Problem", "Variant", "Shown", *header], table)
    print(f"{(~rows.converged).sum()} of {len(rows)} fits did not converge.")
    add_legend(figure, columns=2)
    return figure
