"""Each agent's own action, against rivals and a known optimum: python -m bench.per_agent"""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

import mf_scale as mf
from bench.common import best_times, measured, print_table, run_tables
from bench.per_agent_problems import Fishing, Heating, Resort, Taxis
from mf_scale.envs.crowds import Beach, Charging, Contagion

BUILT_IN, OTHERS = (Beach, Charging, Contagion), (Heating, Fishing, Resort, Taxis)
BUDGETS = {Beach: 0.1, Charging: 0.25, Contagion: 0.2}
SEEDS, STEPS, AGENTS = range(101, 106), 400, 200


class Independent:
    """Fitted Q-iteration with extra trees, for one agent who ignores the others."""

    def __init__(self, data, gamma, costs=None, budget=None, iterations=20, every=2):
        self.actions_, self.budget, rows = data.labels, budget, slice(0, None, every)
        self.costs = np.array([(costs or {}).get(each, 0) for each in self.actions_])
        states, after = (each.values[rows] for each in (data.states, data.next_states))
        pairs, later = np.column_stack([states, data.actions[rows]]), 0
        self.trees = ExtraTreesRegressor(6, min_samples_leaf=60, random_state=0)
        for _ in range(iterations):
            self.trees.fit(pairs, data.rewards[rows] + gamma * later)
            q = self.q(after)
            later = (q * self.chances(q, np.ones(len(q)))).sum(axis=1)

    def q(self, states):
        pairs = (np.column_stack([states, np.full(len(states), each)]) for each in self.actions_)
        return np.column_stack(list(map(self.trees.predict, pairs)))

    def chances(self, q, weights):
        """Each agent's best action, at the least price that keeps the budget. Ties share what is left."""

        def best(price):
            return (q - price * self.costs).argmax(axis=1)

        def cost(price):
            return np.average(self.costs[best(price)], weights=weights)

        certain = np.eye(len(self.actions_))
        if self.budget is None or cost(0) <= self.budget:
            return certain[best(0)]
        low, high = 0, 2 * np.ptp(q) / self.costs[self.costs > 0].min()
        for _ in range(25):
            middle = (low + high) / 2
            low, high = (middle, high) if cost(middle) > self.budget else (low, middle)
        share = (self.budget - cost(high)) / (cost(low) - cost(high))
        return share * certain[best(low)] + (1 - share) * certain[best(high)]

    def predict_proba(self, populations):
        columns = self.q(populations.values), populations.weights
        parts = (np.split(each, populations.offsets[1:-1]) for each in columns)
        return np.concatenate(list(map(self.chances, *parts)))


def fitted(env, seed, steps=STEPS, varies="both", by_step=False, **options):
    data = env.sample(steps, AGENTS, seed, varies=varies)
    if by_step:
        totals = data.rewards.reshape(steps, -1).mean(axis=1)
        data = mf.AgentTransitions(data.states, data.actions, totals, data.next_states)
    return mf.MeanFieldControl(env.gamma, **options).fit(data)


def cell(env, seeds, **options):
    """The mean regret, the worst, and how many fits warned."""
    models = [fitted(env, seed, **options) for seed in seeds]
    found = list(map(env.regret, models))
    warned = sum(bool(m.summary()["warnings"]) for m in models)
    return f"{np.mean(found):.3f} ({max(found):.2f}, {warned})"


def logged(env, seeds, varies):
    return (
        f"{np.mean([env.regret_of(env.logged_value(seed, varies=varies)) for seed in seeds]):.2f}"
    )


def table(rows, kinds):
    envs = [kind() for kind in kinds]
    print_table(
        ["", *(type(env).__name__ for env in envs)],
        [[k, *map(row, envs)] for k, row in rows.items()],
    )


def rivals(kinds=BUILT_IN, seeds=SEEDS):
    def independent(env):
        models = (Independent(env.sample(STEPS, AGENTS, seed), env.gamma) for seed in seeds)
        return f"{np.mean(list(map(env.regret, models))):.2f}"

    rows = {
        "mf_scale": partial(cell, seeds=seeds),
        "Selfish equilibrium": lambda env: (
            f"{env.regret_of(env.planned_value(is_selfish=True)):.2f}"
        ),
        "Best blind plan": lambda env: f"{env.regret_of(env.planned_value(is_blind=True)):.2f}",
        "Independent Q-learning": independent,
        "The logging rule": partial(logged, seeds=seeds, varies="both"),
    }
    table(rows, kinds)


def cases(kinds=BUILT_IN, seeds=SEEDS):
    rows = {
        "Four times the episodes": partial(cell, seeds=seeds, steps=4 * STEPS),
        "A budget": lambda env: cell(
            env, seeds, costs=dict(enumerate(env.costs)), budget=BUDGETS[type(env)]
        ),
        "Rewards per step only": partial(cell, seeds=seeds, by_step=True),
        "One fixed logging rule": partial(cell, seeds=seeds, varies="nothing"),
        "That rule itself": partial(logged, seeds=seeds, varies="nothing"),
    }
    table(rows, kinds)


def cost(sizes=(10**6, 10**7, 10**8), steps=1000, decided=10**6):
    """The log is read from disk. It repeats 200 agents of each step, which does not change the work."""
    small, rows = Charging().sample(steps, AGENTS), []
    capped = mf.MeanFieldControl(0.9, {1: 1, 2: 2}, 0.5).fit(small)  # This also loads all code.
    arrays = (
        small.states.values,
        small.actions.astype(np.int8),
        small.rewards,
        small.next_states.values,
    )
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{k}.npy") for k in range(4)]
            for path, array in zip(paths, arrays, strict=True):
                each = array.reshape(steps, AGENTS, *array.shape[1:])
                np.save(path, each.repeat(max(size // steps // AGENTS, 1), axis=1))
            data = mf.AgentTransitions(*(np.load(path, mmap_mode="r") for path in paths))
            model = mf.MeanFieldControl(0.9, memory="1GiB")
            seconds, mebibytes = measured(partial(model.fit, data))
        rows.append(
            [
                f"{size:,}",
                f"{model.summary()['seconds']['embed']:.1f}",
                f"{seconds:.1f}",
                f"{mebibytes:.0f}",
            ]
        )
    print_table(["Agent rows", "Reading them, s", "Whole fit, s", "Peak MiB"], rows)
    agents = Charging().sample(1, decided, length=1).states
    embedding = mf.MeanEmbedding().fit(small.states)
    work = embedding.transform, model.predict, capped.predict
    times = best_times({k: partial(each, agents) for k, each in enumerate(work)}, 3)
    print_table(
        ["Embedding, s", "A decision", "With a budget"],
        [[f"{each:.3f}" for each in times.values()]],
    )


def small_logs(kinds=BUILT_IN + OTHERS):
    def seconds(env):
        fit = partial(mf.MeanFieldControl(env.gamma).fit, env.sample(STEPS, AGENTS, SEEDS[0]))
        return f"{best_times({'fit': fit}, 2)['fit']:.1f}"

    table({"Seconds": seconds}, kinds)


def main():
    tables = {
        "rivals": rivals,
        "cases": cases,
        "others": partial(rivals, OTHERS, SEEDS[:3]),
        "cost": cost,
        "small": small_logs,
    }
    warnings.simplefilter("ignore", mf.DataWarning)
    run_tables(tables, __doc__)


if __name__ == "__main__":
    main()
