"""Dials, a deadline and a new rule, on the season simulator: python -m bench.season"""

import time
import warnings
from itertools import product

import numpy as np

import mf_scale as mf
from bench.common import print_table, run_tables

AGENTS = 400
LOGS = (400, AGENTS, 1), (2000, AGENTS, 1), (2000, 4000, 1), (2000, AGENTS, 0.2)


def relogged(data, actions, allowed):
    """The same transitions with other actions, and with masks made from the simulator's."""
    states, next_states = (
        mf.Populations(
            each.values, each.offsets, context=each.context, allowed=allowed(each.allowed)
        )
        for each in (data.states, data.next_states)
    )
    return mf.Transitions(
        states, actions, data.rewards, next_states, episodes=data.episodes, allowed_binds="policy"
    )


class Rounded:
    """The dial is rounded to some levels, and each pair of a level and a switch is a plain label."""

    horizon = 20

    def __init__(self, data, levels):
        self.settings = np.array([*product(np.linspace(0, 1, levels), (0, 1))])
        labels = 2 * np.rint(data.actions[:, 0] * (levels - 1)) + data.actions[:, 1]
        self.switch = np.unique(labels).astype(int) % 2
        data = relogged(data, labels.astype(int), lambda allowed: allowed[:, self.switch])
        self.model = mf.MFFQI(1, horizon=20).fit(data)

    def predict(self, agents, context, allowed, steps_left):
        masks = allowed[:, self.switch]
        return self.settings[self.model.predict(agents, context, masks, steps_left=steps_left)]


def methods(space):
    def full(data):
        return mf.MFFQI(1, horizon=20, action_space=space).fit(data)

    return {
        "Levers, horizon and rule": full,
        **{
            f"The dial rounded to {k} labels": lambda data, k=k: Rounded(data, k)
            for k in (3, 6, 21)
        },
        "gamma 0.95 in place of the horizon": mf.MFFQI(0.95, action_space=space).fit,
        "The rule at prediction alone": lambda data: full(
            relogged(data, data.actions, lambda _: None)
        ),
    }


def regrets(logs=LOGS, seeds=range(31, 37), episodes=96):
    """In brackets is the number of fits that lost over 0.2 and gave no warning."""
    env, columns = mf.envs.make("season"), []
    for n, agents, explore in logs:
        batches = [env.sample_trajectories(n, agents, seed, explore=explore) for seed in seeds]
        columns.append([])
        for fit in methods(env.action_space).values():
            models = list(map(fit, batches))
            found = [env.regret(each, episodes=episodes, agents=agents) for each in models]
            is_silent = [not getattr(each, "model", each).summary()["warnings"] for each in models]
            columns[-1].append(f"{np.mean(found):.3f} ({sum(np.greater(found, 0.2) & is_silent)})")
    header = [f"{n:,} x {agents:,}" + ", operator" * (explore < 1) for n, agents, explore in logs]
    print_table(["Fit", *header], zip(methods(None), *columns, strict=True))


def intervals(n=2000, seeds=range(41, 51)):
    """How often the learned policy's interval holds its true value."""
    env, rows = mf.envs.make("season"), []
    for seed in seeds:
        data = env.sample(n, AGENTS, seed)
        model = mf.MFFQI(1, horizon=20, action_space=env.action_space).fit(data)
        start, found = time.perf_counter(), mf.evaluate(model, data)
        seconds, truth = time.perf_counter() - start, env.value(model, agents=AGENTS)
        held = found.low <= truth <= found.high
        rows.append(
            [found.trusted, held, found.high - found.low, abs(found.value - truth), seconds]
        )
    header = "Trusted", "Held", "Width", "Error", "Seconds"
    print_table(header, [[f"{each:.2f}" for each in np.mean(rows, axis=0)]])


def main():
    tables = {"regrets": regrets, "intervals": intervals}
    warnings.simplefilter("ignore", mf.DataWarning)
    run_tables(tables, __doc__)


if __name__ == "__main__":
    main()
