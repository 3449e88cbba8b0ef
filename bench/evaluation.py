"""How often evaluation's intervals hold the truth, its flags, and its cost: python -m bench.evaluation"""

import argparse
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import numpy as np
import torch

import mf_scale as mf
from bench.common import best_times, print_hardware, print_table
from bench.peers import dense

# The share of random actions in trajectories of an otherwise optimal operator.
LOGS = {"independent": None, "random trajectories": 1.0, "operator's trajectories": 0.5}
_LENGTH = 20
_START_STATES = 2**15  # For a true value.
_SHIFT = 3  # In standard deviations among all agents.


def make_log(env, kind, n, agents, seed):
    if kind == "independent":
        return env.sample(n, agents, seed)
    return env.sample_trajectories(n, agents, seed, explore=LOGS[kind], length=_LENGTH)


@cache
def true_values(name, kind):
    """Of the logging policy, and of each constant action."""
    env, rng = mf.envs.make(name), np.random.default_rng(0)
    actions, explore = len(env.action_names), LOGS[kind] or 1

    def operate(hidden):
        at_random = rng.integers(actions, size=len(hidden))
        return np.where(
            rng.random(len(hidden)) < explore, at_random, env.optimal_q(hidden).argmax(1)
        )

    policies = [operate, *(lambda hidden, a=a: np.full(len(hidden), a) for a in range(actions))]
    return [env.optimal_value() - env._shortfall(policy, _START_STATES, 0) for policy in policies]


def repeat(name, kind, n, agents, seed):
    """Fit on one log, and evaluate on that same log."""
    env = mf.envs.make(name)
    batch = mf.embed(make_log(env, kind, n, agents, seed))
    model = mf.MFFQI(env.gamma).fit(batch)
    found = mf.assess(model, batch, seed=seed)
    truths = [env.value(model, episodes=128, agents=agents, seed=seed), *true_values(name, kind)]
    held = [
        each.low <= truth <= each.high for each, truth in zip(found.values, truths, strict=True)
    ]
    best = 2 + np.argmax(truths[2:])
    gain = found.comparisons[best - 1]
    return {
        "learned": held[0],
        "logged": held[1],
        "best": held[best],
        "gain": gain.low <= truths[0] - truths[best] <= gain.high,
        "told apart": gain.low > 0,
        "above": found.learned.low > truths[best],
        "trusted": found.learned.trusted,
        "error": found.learned.value - truths[0],
        "width": found.learned.high - found.learned.low,
        "constants": [
            (is_held, each.trusted)
            for is_held, each in zip(held[2:], found.values[2:], strict=True)
        ],
        **flag_rates(env, model, kind, agents, seed),
    }


def flag_rates(env, model, kind, agents, seed):
    """On new populations, and on those with one column moved past all that were logged."""
    fresh = dense(make_log(env, kind, 100, agents, seed + 10**6).states)
    column = seed % fresh.shape[2]
    shifted = fresh[:40].copy()
    values = fresh[:, :, column]
    edge = values.mean(1).max() + _SHIFT * (values.std() or 1)
    shifted[:, :, column] += edge - shifted[:, :, column].mean(1, keepdims=True)
    return {
        "fresh": model.decide(fresh).flagged.mean(),
        "shifted": model.decide(shifted).flagged.mean(),
    }


def _alone():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")


def coverage(pool, problems, n, agents, seeds):
    print(f"## Intervals\n\nn = {n:,}, N = {agents}, {len(seeds)} repetitions.\n")
    rows, flags, constants = [], [], []
    shares = ("learned", "logged", "best", "gain", "above", "told apart", "trusted")
    for name in problems:
        for kind in LOGS:
            runs = list(
                pool.map(
                    repeat, *zip(*[(name, kind, n, agents, seed) for seed in seeds], strict=True)
                )
            )
            means = {
                key: np.mean([run[key] for run in runs]) for key in runs[0] if key != "constants"
            }
            figures = f"{means['error']:+.2f}", f"{means['width']:.2f}"
            rows.append([f"{name}, {kind}", *(f"{means[key]:.0%}" for key in shares), *figures])
            print(*rows[-1], file=sys.stderr)
            flags.append([f"{name}, {kind}", f"{means['fresh']:.1%}", f"{means['shifted']:.1%}"])
            constants += [pair for run in runs for pair in run["constants"]]
    header = [
        "Learned",
        "Logging",
        "Best constant",
        "Gain over it",
        "Learned above it",
        "Gain above 0",
        "Trusted",
    ]
    print_table(["Problem and log", *header, "Mean error", "Width"], rows)
    held, trusted = np.transpose(constants)
    print(
        f"Of all constant actions, {trusted.mean():.0%} were trusted. Their intervals held the truth "
        f"{held[trusted].sum()} of {trusted.sum()} times, and the others' {held[~trusted].sum()} of "
        f"{(~trusted).sum()}.\n\n## Flags\n"
    )
    print_table(["Problem and log", "Held out", "Shifted"], flags)


def cost(sizes):
    print("## Cost\n\nOn the embedded economy, in fits.\n")
    env, rows = mf.envs.make("economy"), []
    for n in sizes:
        batch = mf.embed(env.sample(2 * n, 100))
        own, other = batch[:n], batch[n:]
        model = mf.MFFQI(env.gamma).fit(own)
        work = {
            "fit": lambda own=own: mf.MFFQI(env.gamma).fit(own),
            "own": lambda model=model, own=own: mf.evaluate(model, own),
            "other": lambda model=model, other=other: mf.evaluate(model, other),
            "all": lambda model=model, own=own: mf.assess(model, own),
        }
        fit, *rest = best_times(work, 2).values()
        rows.append([f"{n:,}", f"{fit:.1f}", *(f"{each / fit:.1f}" for each in rest)])
    print_table(["n", "A fit, s", "Its own log", "Held-out data", "`assess`"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tables", nargs="+", choices=("cost", "coverage"), default=("cost", "coverage")
    )
    parser.add_argument("--problems", nargs="+", choices=mf.envs.NAMES, default=mf.envs.NAMES)
    parser.add_argument("--repetitions", type=int, default=30, help="of each problem and log")
    parser.add_argument("--n", type=int, default=1000)
    parser.add_argument("--agents", type=int, default=500)
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=(1000, 4000, 30_000), help="n in the cost table"
    )
    given = parser.parse_args()
    print_hardware()
    warnings.simplefilter("ignore")
    if "cost" in given.tables:
        cost(given.sizes)
    if "coverage" in given.tables:
        with ProcessPoolExecutor(
            torch.get_num_threads(), multiprocessing.get_context("spawn"), _alone
        ) as pool:
            coverage(pool, given.problems, given.n, given.agents, range(1, given.repetitions + 1))


if __name__ == "__main__":
    main()
