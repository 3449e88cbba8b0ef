"""The curse of many agents: MF-FQI beside other learners on the same logs, as N grows."""

import time
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

import mf_scale as mf
from bench.claims.drawing import add_legend, curve, label_regrets, panels
from bench.claims.estimates import mean_and_error
from bench.claims.populations import sampled
from bench.claims.records import Row
from bench.claims.rivals import RIVALS
from bench.claims.scoring import regret
from bench.common import print_table
from mf_scale.envs.simulator import Simulator

OURS = "MF-FQI"
_TUNING_SEED = 0


class Plan(NamedTuple):
    problems: tuple[str, ...] = ("herding", "polarisation")
    seeds: tuple[int, ...] = (1, 2, 3)
    agents: tuple[int, ...] = (10, 100, 1000)
    n: int = 1000
    episodes: int = 256
    candidates: int = 6  # Settings that each rival tries, for each problem and N.
    seconds: float = 5  # Of CPU time, for each fit.
    sweeps: int = 20
    longer: int = 4  # At the largest N, deep sets also get this many times the seconds.


FULL = Plan()
QUICK = Plan(("epidemic",), (1,), (10,), n=40, episodes=2, candidates=1, seconds=0.03, sweeps=2)


def measure(plan: Plan) -> Iterator[Row]:
    _warm_up(mf.envs.make(plan.problems[0]))
    for problem, agents in product(plan.problems, plan.agents):
        env = mf.envs.make(problem)
        for row in _contest(env, agents, plan):
            yield {"problem": problem, "agents": agents} | row


def _warm_up(env: Simulator) -> None:
    """Or each learner's first fit would pay for imports and compiling."""
    log = env.sample(40, 10)
    mf.MFFQI(env.gamma).fit(log)
    for rival in RIVALS.values():
        rival.make(env.gamma, seconds=0, sweeps=1, seed=0).fit(log)


def _contest(env: Simulator, agents: int, plan: Plan) -> Iterator[Row]:
    def trial(learner: Any, seed: int) -> Row:
        log, start = env.sample(plan.n, agents, seed), time.process_time()
        learner.fit(log)
        return {
            "seed": seed,
            "seconds": time.process_time() - start,
            "regret": regret(env, learner, sampled(env, agents, seed), plan.episodes, seed),
        }

    def rival_trial(name: str, setting: Row, seconds: float, seed: int) -> Row:
        learner = RIVALS[name].make(env.gamma, seconds, plan.sweeps, seed, **setting)
        return {"learner": name, "setting": setting} | trial(learner, seed)

    for seed in plan.seeds:
        yield {"learner": OURS} | trial(mf.MFFQI(env.gamma, seed=seed), seed)
    for name, rival in RIVALS.items():
        # Rivals are tuned on their true regret, which no user could know. That errs in their favour.
        settings = rival.settings[: plan.candidates]
        tried = [rival_trial(name, each, plan.seconds, _TUNING_SEED) for each in settings]
        yield from tried
        best = min(tried, key=lambda row: row["regret"])["setting"]
        for seed in plan.seeds:
            yield rival_trial(name, best, plan.seconds, seed)
            if name == "deep sets" and agents == max(plan.agents):
                longer = rival_trial(name, best, plan.longer * plan.seconds, seed)
                yield longer | {"learner": f"{name}, {plan.longer} times as long"}


def report(rows: pd.DataFrame) -> Figure:
    is_tuning = rows.seed == _TUNING_SEED
    tuning = rows[is_tuning].groupby(["problem", "learner", "agents"]).seconds.sum()
    problems, table = rows[~is_tuning].groupby("problem", sort=False), []
    figure, (line,) = panels(1, len(problems) + 1)
    *regret_axes, time_axes = line
    for axes, (problem, of_problem) in zip(regret_axes, problems, strict=True):
        for learner, own in of_problem.groupby("learner", sort=False):
            curve(axes, own, "agents", "regret", learner)
            for agents, runs in own.groupby("agents"):
                spent = (
                    f"{runs.seconds.mean():.1f}",
                    f"{tuning.get((problem, learner, agents), 0):.0f}",
                )
                table.append([problem, learner, f"{agents:,}", mean_and_error(runs.regret), *spent])
        axes.set(title=problem, xscale="log", xlabel="Agents, N")
        label_regrets(axes)
    for learner, own in rows[~is_tuning].groupby("learner", sort=False):
        by_seed = own.groupby(["agents", "seed"], as_index=False).seconds.mean()
        curve(time_axes, by_seed, "agents", "seconds", learner)
    time_axes.set(title="one fit", xscale="log", xlabel="Agents, N", ylabel="CPU seconds", ylim=0)
    print_table(["Problem", "Learner", "N", "Regret", "Seconds a fit", "Seconds of tuning"], table)
    add_legend(figure, columns=5)
    return figure
