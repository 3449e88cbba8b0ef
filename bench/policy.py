"""Closed-loop policy quality with all defaults, over several seeds: python -m bench.policy"""

import argparse
import math
import multiprocessing
import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import mf_scale as mf
from bench import control, hard_cases, problems
from bench.common import print_table
from bench.peers import ExtraTrees
from mf_scale.envs.simulator import Simulator

LEARNERS = {
    "default": lambda gamma, seed: mf.MFFQI(gamma, seed=seed),
    "paper": lambda gamma, seed: mf.MFFQI(gamma, variant="paper", seed=seed),
    "trees": lambda gamma, seed: ExtraTrees(gamma, min(math.ceil(3 / (1 - gamma)), 100), seed=seed),
}


class Case(NamedTuple):
    name: str
    make: Callable
    log: Callable = Simulator.sample
    n: int = 2000
    agents: int = 500


class Result(NamedTuple):
    loss: float
    q_error: float
    has_warned: bool


def on_each_problem(label, gamma=0.9, **details):
    return [
        Case(f"{name}, {label}", partial(mf.envs.make, name, gamma=gamma), **details)
        for name in mf.envs.NAMES
    ]


MAIN = on_each_problem("well covered") + on_each_problem(
    "operator", log=Simulator.sample_trajectories
)
HARD = [
    *on_each_problem("gamma = 0.99", gamma=0.99),
    *on_each_problem("n = 200", n=200),
    *on_each_problem("rare action", log=hard_cases.with_rare_action),
    Case("herding, terminal states", hard_cases.Cliff),
    Case("herding, heavy tails", hard_cases.HeavyTails),
    Case("herding, 3% subgroup", hard_cases.Subgroup),
    *on_each_problem("N = 10", agents=10),
]
PROBLEMS = {name: partial(mf.envs.make, name) for name in mf.envs.NAMES} | {
    "drifting columns": problems.Drift,
    "15% subgroup": hard_cases.Minority,
    "correlations": problems.Correlation,
    "five dimensions": problems.FiveDimensions,
}
# Run these only to confirm a finished change, so that no default is tuned to them.
HELD_OUT = {"clinics": problems.Clinics, "flock": problems.Flock}
LOGS = {
    "Well covered": Simulator.sample,
    "Good operator": Simulator.sample_trajectories,
    "Biased operator": partial(problems.logged_by, problems.biased),
    "Idle operator": partial(problems.logged_by, problems.idle),
}
TASKS = [(control.CartPole, 8000)]
TASKS += [(task, 2000) for task in (control.CartPole, control.Pendulum, control.MountainCar)]
SIZES = 2000, 20_000, 200_000


def judge(case, learner, seed):
    env = case.make()
    model = LEARNERS[learner](env.gamma, seed).fit(case.log(env, case.n, case.agents, seed))
    hidden = env._start(500, np.random.default_rng([seed, 7]))
    probes = env._agents(hidden, case.agents, torch.Generator().manual_seed(seed)).numpy()
    truth = env.optimal_q(hidden)
    return Result(
        env.regret(model, episodes=round(1280 * (1 - env.gamma)), agents=case.agents, seed=seed),
        np.sqrt(np.mean((model.q_values(probes) - truth) ** 2)) / truth.std(),
        learner != "trees" and bool(model.summary()["warnings"]),
    )


def play(task, n, learner, seed):
    task = task()
    model = LEARNERS[learner](task.gamma, seed).fit(task.play_at_random(n, seed))
    return task.mean_return(model.predict, seed)


def mean_and_worst(values, worst=max, digits=3):
    return f"{np.mean(values):.{digits}f} ({worst(values):.{digits}f})"


def main_table(over_seeds):
    rows = []
    for case in MAIN:
        results = {learner: over_seeds(judge, case, learner) for learner in LEARNERS}
        losses = [mean_and_worst([run.loss for run in runs]) for runs in results.values()]
        rows.append(
            [case.name, *losses, f"{np.mean([run.q_error for run in results['default']]):.2f}"]
        )
    print_table(["Problem and log", "mf_scale", "Paper variant", "Extra trees", "Q error"], rows)


def hard_table(over_seeds):
    rows = []
    for case in HARD:
        losses, q_errors, warned = zip(*over_seeds(judge, case, "default"), strict=True)
        rows.append([case.name, mean_and_worst(losses), f"{np.mean(q_errors):.2f}", sum(warned)])
    print_table(["Case", "Loss", "Q error", "Seeds that warned"], rows)


def logs_table(makers, over_seeds):
    rows, runs = [], []
    for name, make in makers.items():
        results = [over_seeds(judge, Case(name, make, log), "default") for log in LOGS.values()]
        env, runs = make(), runs + [run for each in results for run in each]
        own = (problems.loss_of(each, env, seed=0) for each in (problems.biased, problems.idle))
        losses = [mean_and_worst([run.loss for run in each]) for each in results]
        rows.append([name, *losses, "{:.2f}, {:.2f}".format(*own)])
    print_table(["Problem", *LOGS, "Those two operators' own"], rows)
    groups = {
        "Over 0.2": [run.has_warned for run in runs if run.loss > 0.2],
        "Under 0.05": [run.has_warned for run in runs if run.loss < 0.05],
    }
    print_table(["Regret", "Runs", "Warned"], [[k, len(v), sum(v)] for k, v in groups.items()])


def sizes_table(over_seeds):
    rows = []
    for name in mf.envs.NAMES:
        cases = (Case(name, PROBLEMS[name], n=n, agents=100) for n in SIZES)
        results = (over_seeds(judge, case, "default") for case in cases)
        rows.append([name, *(mean_and_worst([run.loss for run in each]) for each in results)])
    print_table(["Problem, N = 100", *(f"n = {n:,}" for n in SIZES)], rows)


def control_table(over_seeds):
    rows = [
        [f"{task.__name__}, n = {n:,}"]
        + [mean_and_worst(over_seeds(play, task, n, name), min, 0) for name in ("default", "trees")]
        for task, n in TASKS
    ]
    print_table(["Task", "mf_scale's return", "Extra trees' return"], rows)


TABLES = {"main": main_table, "hard": hard_table, "sizes": sizes_table, "control": control_table}
TABLES |= {"logs": partial(logs_table, PROBLEMS), "held-out": partial(logs_table, HELD_OUT)}


def start_worker():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)  # They are counted from the summaries.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES)[:-1])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    given = parser.parse_args()
    print("The mean over the seeds, and the worst seed in brackets.\n")
    workers = min(os.cpu_count(), len(given.seeds))
    with multiprocessing.get_context("spawn").Pool(workers, start_worker) as pool:
        for table in given.tables:
            TABLES[table](
                lambda run, *what: pool.map(partial(run, *what), given.seeds, chunksize=1)
            )


if __name__ == "__main__":
    main()
