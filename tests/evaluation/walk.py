"""Logs of a linear system with quadratic costs, whose constant policies have known values."""

import numpy as np

import mf_scale as mf

GAMMA, MEMORY, PUSH, SHOCK, AGENTS = 0.8, 0.7, 0.25, 0.3, 25


def exact(push, scatter=0.0):
    """From a standard normal start. `scatter` is the variance that random pushes add."""
    mean, variance, value = 0.0, 1.0, 0.0
    for step in range(100):
        value -= GAMMA**step * ((mean - 0.5) ** 2 + variance)
        mean, variance = MEMORY * mean + push, MEMORY**2 * variance + SHOCK**2 + scatter
    return value


def log(episodes, length, noise, seed=0):
    """Random pushes. Each population's mean is seen with `noise`."""
    rng, rows = np.random.default_rng(seed), []
    x = rng.standard_normal(episodes)
    for _ in range(length + 1):
        agents = x[:, None, None] + noise * AGENTS**0.5 * rng.normal(size=(episodes, AGENTS, 1))
        actions = rng.integers(2, size=episodes)
        rows.append((agents, actions, -((x - 0.5) ** 2), np.arange(episodes)))
        x = MEMORY * x + PUSH * (2 * actions - 1) + SHOCK * rng.standard_normal(episodes)
    *columns, labels = map(np.concatenate, zip(*rows, strict=True))
    return mf.Transitions.from_trajectories(*columns, episodes=labels)
