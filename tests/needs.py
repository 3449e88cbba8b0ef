"""A need that builds up unseen, until a costly action relieves it."""

import numpy as np

import mf_scale as mf

GAMMA = 0.9


def run(choose, episodes, steps, seed=0, stake=3):
    """Agents, actions and rewards, by step. The agents show only a level that no action moves."""
    rng, rows = np.random.default_rng(seed), []
    need, level = rng.uniform(0, 0.4, episodes), rng.normal(size=episodes)
    for _ in range(steps):
        agents = level[:, None, None] + rng.normal(size=(episodes, 30, 1))
        actions = np.asarray(choose(agents, need))
        harm = stake * np.clip(need - 0.8, 0, 1)  # The operator never lets it get so far.
        rewards = 0.3 * level - 0.3 * actions - harm + 0.05 * rng.normal(size=episodes)
        rows.append((agents, actions, rewards))
        need = np.where(actions, 0, need + rng.uniform(0.05, 0.15, episodes))
        level = 0.8 * level + 0.6 * rng.normal(size=episodes)
    return [np.stack(each) for each in zip(*rows, strict=True)]


def log(is_deliberate=True, hold=1):
    """The operator sees the need, or else acts at random where the need does no harm.

    It keeps each action for `hold` steps.
    """
    rng, taken = np.random.default_rng(1), []

    def operator(agents, need):
        is_random = rng.random(len(need)) < (0.2 if is_deliberate else 1)
        fresh = np.where(is_random, rng.integers(2, size=len(need)), need > 0.3)
        taken.append(taken[-1] if len(taken) % hold else fresh)
        return taken[-1]

    agents, actions, rewards = (
        np.concatenate(each) for each in run(operator, 10, 61, stake=3 * is_deliberate)
    )
    return mf.Transitions.from_trajectories(
        agents, actions, rewards, episodes=np.tile(np.arange(10), 61)
    )
