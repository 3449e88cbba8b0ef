"""Logs of a small Markov chain, whose values are known exactly."""

import numpy as np

import mf_scale as mf

GAMMA = 0.7
# A chain of four states. MOVES[s, a] is the next state's distribution.
MOVES = np.random.default_rng(0).dirichlet(np.ones(4) / 2, size=(4, 2))
REWARDS = np.array([[0.0, 1.0], [1.0, 0.0], [2.0, 0.5], [-1.0, 0.0]])
HABIT = np.array([[0.7, 0.3], [0.5, 0.5], [0.3, 0.7], [0.6, 0.4]])


def exact(policy, is_end=(0, 0, 0, 0)):
    """Each state's value, for (4, 2) probabilities."""
    moves = np.einsum("sa,sat->st", policy, MOVES) * np.logical_not(is_end)
    return np.linalg.solve(np.eye(4) - GAMMA * moves, (policy * REWARDS).sum(1))


def agents_of(states, rng):
    return states[:, None, None] + 0.05 * rng.standard_normal((len(states), 4, 1))


def states_of(populations):
    return populations.mean(axis=(1, 2)).round().astype(int)


def step(states, rng, habit=HABIT):
    actions = (rng.random(len(states)) > habit[states, 0]).astype(int)
    following = (rng.random((len(states), 1)) > MOVES[states, actions].cumsum(1)).sum(1)
    return actions, REWARDS[states, actions] + 0.3 * rng.standard_normal(len(states)), following


def independent(n=600, seed=0, habit=HABIT, is_end=(0, 0, 0, 0)):
    rng = np.random.default_rng(seed)
    states = rng.integers(4, size=n)
    actions, rewards, following = step(states, rng, habit)
    ends = np.array(is_end)[following]
    return mf.Transitions(agents_of(states, rng), actions, rewards, agents_of(following, rng), ends)


def trajectories(episodes=60, length=10, seed=0):
    """They all begin in state 3."""
    rng, states, rows = np.random.default_rng(seed), np.full(episodes, 3), []
    for _ in range(length + 1):
        actions, rewards, following = step(states, rng)
        rows.append((agents_of(states, rng), actions, rewards, np.arange(episodes)))
        states = following
    *columns, labels = map(np.concatenate, zip(*rows, strict=True))
    return mf.Transitions.from_trajectories(*columns, episodes=labels)
