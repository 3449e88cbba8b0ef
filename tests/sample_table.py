"""One small log, as a long table and as the arrays that it stands for."""

import warnings

import numpy as np
import pandas as pd

import mf_scale as mf

COLUMNS = {
    "step": "t",
    "state": ["x", "y"],
    "action": "act",
    "reward": "gain",
    "episode": "run",
}
FIXED = {"view": "raw", "features": 32, "rank": 8, "ridge": 1e-3, "iterations": 5}


def frame(runs=4, steps=6, seed=0):
    """Populations of 2 to 5 agents. A run's last step has no action or reward."""
    rng, rows = np.random.default_rng(seed), []
    for run in range(runs):
        for step in range(steps):
            centre, is_last = rng.normal(), step == steps - 1
            action = None if is_last else ("heat", "idle")[rng.integers(2)]
            reward = np.nan if is_last else round(centre * (action == "heat"), 4)
            for _ in range(rng.integers(2, 6)):
                x, y = np.round(centre + rng.normal(size=2), 4)
                rows.append((run, step, x, y, action, reward))
    return pd.DataFrame(rows, columns=["run", "t", "x", "y", "act", "gain"])


def populations(table, columns=("x", "y")):
    cells, groups = table[list(columns)].to_numpy(float), table.groupby(["run", "t"]).indices
    return [cells[groups[key]] for key in sorted(groups)]


def steps_of(table):
    return table.groupby(["run", "t"]).first().reset_index()


def as_arrays(table, visited=None):
    steps = steps_of(table)
    actions = [None if pd.isna(action) else action for action in steps.act]
    visited = populations(table) if visited is None else visited
    return mf.Transitions.from_trajectories(visited, actions, steps.gain, episodes=steps.run)


def read(source, **changes):
    return mf.read_table(source, **COLUMNS | changes)


def fit(data):
    with warnings.catch_warnings():
        # The log and its populations are tiny on purpose, to keep the tests fast.
        warnings.filterwarnings("ignore", "Too few agents|The populations explain", mf.DataWarning)
        return mf.MFFQI(0.8, outer="rbf", **FIXED).fit(data)


def assert_same(found, expected):
    """Up to the order of each population's agents."""
    assert found.actions.tolist() == expected.actions.tolist()
    np.testing.assert_allclose(found.rewards, expected.rewards, rtol=1e-12)
    np.testing.assert_array_equal(found.terminals, expected.terminals)
    for ours, theirs in (
        (found.states, expected.states),
        (found.next_states, expected.next_states),
    ):
        np.testing.assert_array_equal(ours.offsets, theirs.offsets)
        np.testing.assert_allclose(_in_order(ours), _in_order(theirs), rtol=1e-12)
        np.testing.assert_equal(ours.context, theirs.context)
        np.testing.assert_equal(ours.allowed, theirs.allowed)


def _in_order(batch):
    owners = np.arange(len(batch)).repeat(batch.sizes)
    return batch.values[np.lexsort([*batch.values.T, owners])]
