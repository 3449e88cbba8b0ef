"""How right and how sharp evaluation is, beside two peers: python -m bench.evaluation"""

import argparse
import multiprocessing
import os
import sys
import warnings
from functools import cache, partial

import numpy as np
from scipy import stats

import mf_scale as mf
from bench.common import best_times, print_hardware, print_table
from bench.evaluation_logs import ALL_PROBLEMS, LOGS, constant_values, logged_value
from bench.evaluation_peers import by_importance_sampling, with_extra_trees
from bench.peers import dense
from bench.policy import start_worker
from mf_scale.config import Config
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.offline import estimate_offline
from mf_scale.evaluation.policies import as_policy

_SHIFT = 3  # In standard deviations among all agents.
_SLIPS = 0, 0.2, 0.4, 0.6, 0.8  # The candidates' shares of random actions.


def repeat(name, kind, n, agents, seed):
    """Fit on one log, and assess on that same log. Each estimate comes with its true value."""
    env = ALL_PROBLEMS[name]()
    batch = mf.embed(LOGS[kind].make(env, n, agents, seed))
    model = mf.MFFQI(env.gamma).fit(batch)
    found = mf.assess(model, batch, seed=seed)
    own = env.value(model, episodes=96, agents=agents, seed=seed)
    others = np.array([logged_value(name, kind, agents), *constant_values(name)])
    gains = list(zip(found.comparisons, own - others, strict=True))
    return {
        "values": list(zip(found.values, [own, *others], strict=True)),
        "gains": gains,
        "over the best": gains[1 + others[1:].argmax()],
        "gap": env.optimal_value() - logged_value(name, "covered", agents),
        **flag_rates(env, model, kind, agents, seed),
    }


def flag_rates(env, model, kind, agents, seed):
    """On new populations, and on those with one column moved past all that were logged."""
    fresh = dense(LOGS[kind].make(env, 100, agents, seed + 10**6).states)
    column = seed % fresh.shape[2]
    shifted = fresh[:40].copy()
    values = fresh[:, :, column]
    edge = values.mean(1).max() + _SHIFT * (values.std() or 1)
    shifted[:, :, column] += edge - shifted[:, :, column].mean(1, keepdims=True)
    return {
        "fresh": model.decide(fresh).flagged.mean(),
        "shifted": model.decide(shifted).flagged.mean(),
    }


def held(pairs):
    """For each trusted estimate, whether its interval holds the truth."""
    return [each.low <= truth <= each.high for each, truth in pairs if each.trusted]


def share(flags):
    return f"{np.mean(flags):.0%}" if len(flags) else "none"


def width_over_spread(pairs):
    spread = np.std([each.value - truth for each, truth in pairs], ddof=1)
    return f"{np.median([each.high - each.low for each, _ in pairs]) / (3.92 * spread):.2f}"


def coverage(cells, run):
    rows, every, told, flags = [], [], [], []
    for name, kind in cells:
        runs = run(repeat, name, kind)
        learned, over_logged = ([each[key][0] for each in runs] for key in ("values", "gains"))
        best = [each["over the best"] for each in runs]
        values, gains = (held(p for each in runs for p in each[key]) for key in ("values", "gains"))
        apart = [g.trusted and g.low > 0 for g, truth in best if truth > runs[0]["gap"] / 5]
        trusted = [[each.trusted for each, _ in pairs] for pairs in (over_logged, best)]
        shares = values, gains, *map(held, (learned, over_logged, best)), *trusted, apart
        widths = map(width_over_spread, (learned, over_logged, best))
        rows.append([f"{name}, {kind}", *map(share, shares), *widths])
        print(*rows[-1], file=sys.stderr)
        every, told = every + values + gains, told + apart
        flags.append([np.mean([each[key] for each in runs]) for key in ("fresh", "shifted")])
    three = "learned", "gain L", "gain C"
    header = ["All values", "All gains", *three, "Trusted L", "Trusted C", "Told apart"]
    print_table(["Problem and log", *header, *(f"Width, {each}" for each in three)], rows)
    fresh, shifted = np.transpose(flags)
    print(
        f"Trusted intervals held the truth {sum(every):,} of {len(every):,} times. The learned policy "
        f"was told from the best constant in {sum(told)} of {len(told)} runs. `decide` flagged at most "
        f"{fresh.max():.1%} of held-out populations, and at least {shifted.min():.1%} of shifted ones.\n"
    )


@cache
def candidates(name, agents):
    """A policy from another log with more and more random actions, and their true values."""
    env = ALL_PROBLEMS[name]()
    model = mf.MFFQI(env.gamma).fit(env.sample(2000, agents, 0))
    every = np.eye(len(env.action_names))

    def chances(slip, populations):
        return (1 - slip) * every[model.predict(populations)] + slip / len(every)

    functions = [partial(chances, slip) for slip in _SLIPS]
    env.agents = agents
    return functions, [mf.evaluate(each, env, episodes=256).value for each in functions]


def rank(name, kind, n, agents, seed):
    """Each method's rank correlation with the truth, and its mean error."""
    env, (functions, truths) = ALL_PROBLEMS[name](), candidates(name, agents)
    data, constants = LOGS[kind].make(env, n, agents, seed), constant_values(name)
    best, every = int(np.argmax(constants)), np.eye(len(constants))
    functions = [*functions, lambda populations: every[[best] * len(populations)]]
    truths = np.array([*truths, constants[best], logged_value(name, kind, agents)])
    # One call shares the tuning, and gives what `mf.evaluate` gives for each.
    log = EvaluationData.of(data, Config.parse({"gamma": env.gamma}), None)
    own = [each.value for each in estimate_offline([*map(as_policy, [*functions, mf.LOGGED])], log)]
    tables = [*([f(data.states), f(data.next_states)] for f in functions), None]
    peers = with_extra_trees, by_importance_sampling
    found = own, *(peer(data, tables, env.gamma) for peer in peers)
    return [[stats.spearmanr(each, truths)[0], np.abs(each - truths).mean()] for each in found]


def ranking(cells, run):
    rows = []
    for name, kind in cells:
        means = np.mean(run(rank, name, kind), axis=0)
        rows.append([f"{name}, {kind}", *(f"{rho:.2f} ({error:.2f})" for rho, error in means)])
    print_table(["Problem and log", "mf_scale", "Extra trees", "Importance sampling"], rows)


def against_the_mean(name, kind, n, agents, seed):
    data = LOGS[kind].make(ALL_PROBLEMS[name](), n, agents, seed)
    found, first = mf.evaluate(mf.LOGGED, data, gamma=0), data.rewards[data._steps.first_rows()]
    low, high = stats.ttest_1samp(first, 0).confidence_interval()
    return (found.high - found.low) / (high - low)


def means(cells, run):
    ratios = [ratio for cell in cells for ratio in run(against_the_mean, *cell)]
    print(
        f"`mf.LOGGED` at gamma 0: {min(ratios):.2f} to {max(ratios):.2f} of the mean's interval.\n"
    )


def cost(sizes=(1000, 4000, 30_000)):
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


def cost_of_actions(n=5000):
    rows, rng = [], np.random.default_rng(0)
    for count in (1, 16, 256):
        before, actions = rng.normal(size=(n, 1, 2)), rng.integers(count, size=n)
        after = rng.normal(0.8 * before + 0.3 * np.sin(actions)[:, None, None], 0.3)
        states, following = rng.normal([before, after], size=(2, n, 30, 2))
        rewards = np.cos(actions) - before[:, 0, 0] ** 2
        batch = mf.embed(mf.Transitions(states, actions, rewards, following))
        work = partial(mf.assess, mf.MFFQI(0.9).fit(batch), batch)
        rows.append([count, f"{best_times({'assess': work}, 1)['assess']:.1f}"])
    print_table(["Actions", "`assess`, s"], rows)


TABLES = {"coverage": (coverage, 40), "ranking": (ranking, 2), "means": (means, 2)}


def main():
    parser, tables = argparse.ArgumentParser(description=__doc__), [*TABLES, "cost"]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--problems", nargs="+", choices=ALL_PROBLEMS, default=mf.envs.NAMES)
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS)[:-1])
    parser.add_argument("--repetitions", type=int, help="of each problem and log")
    parser.add_argument("--first-seed", type=int, default=81)
    parser.add_argument("--n", type=int, default=1000)
    parser.add_argument("--agents", type=int, default=500)
    given = parser.parse_args()
    print_hardware()
    warnings.simplefilter("ignore")
    if "cost" in given.tables:
        cost()
        cost_of_actions()
    cells = [(name, kind) for name in given.problems for kind in given.logs]
    with multiprocessing.get_context("spawn").Pool(os.cpu_count(), start_worker) as pool:

        def run(count, work, *cell):
            seeds = range(given.first_seed, given.first_seed + count)
            return pool.map(partial(work, *cell, given.n, given.agents), seeds, chunksize=1)

        for table, count in (TABLES[each] for each in given.tables if each in TABLES):
            table(cells, partial(run, given.repetitions or count))


if __name__ == "__main__":
    main()
