"""Per-agent logs in which any policy's value is known."""

import numpy as np
import pandas as pd

import mf_scale as mf

# Customers are cold, warm or keen. A call costs 0.3 and warms them up, but some of the keen leave.
REWARDS = np.array([0.0, 1.0, 3.0])[:, None] + [1, 0.7]
MOVES = np.array(
    [
        [[0.9, 0.1, 0.0, 0.0], [0.3, 0.6, 0.1, 0.0]],
        [[0.4, 0.5, 0.1, 0.0], [0.1, 0.4, 0.5, 0.0]],
        [[0.1, 0.4, 0.5, 0.0], [0.0, 0.1, 0.7, 0.2]],
    ]
)
FIRST = np.array([0.7, 0.2, 0.1])


def trial(count=3000, effect=1.0, seed=0, steepness=0.0, **options):
    """Treatment adds `effect` where column 0 is positive. Its chance may rise with column 1."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 3))
    treated = rng.logistic(size=count) < steepness * x[:, 1] - 1
    rewards = 2 * x[:, 1] + effect * treated * (x[:, 0] > 0) + rng.normal(size=count)
    return mf.AgentTransitions(x, treated.astype(int), rewards, **options)


def voter_table(count=4000, seed=0):
    """A letter adds 1 for renters over 50, and a call adds 0.3 for anyone."""
    rng = np.random.default_rng(seed)
    age, home = rng.integers(20, 80, count), rng.choice(["owns", "rents"], count)
    arm = rng.choice(["call", "letter", "none"], count)
    lift = (arm == "letter") * (age >= 50) * (home == "rents") + 0.3 * (arm == "call")
    votes = lift + 0.5 * rng.normal(size=count)
    return pd.DataFrame({"age": age, "home": home, "arm": arm, "votes": votes})


def voters(count=4000, seed=0):
    table = voter_table(count, seed)
    return mf.read_table(table, state=["age", "home"], action="arm", reward="votes")


def customers(episodes=10, length=6, count=150, variation=1.0, seed=0):
    rng, steps = np.random.default_rng(seed), []
    for _ in range(episodes):
        mood = rng.choice(3, count, p=FIRST)
        for _ in range(length):
            calls = (rng.logistic(size=count) < variation * rng.normal() + 0.5 * mood - 1).astype(
                int
            )
            after = (rng.random((count, 1)) > MOVES[mood, calls].cumsum(1)).sum(1)
            rewards = REWARDS[mood, calls] + 0.3 * rng.normal(size=count)
            steps.append(
                (mood[:, None], calls, rewards, np.where(after < 3, after, np.nan)[:, None])
            )
            mood = np.where(after < 3, after, 0)  # A cold newcomer replaces each one who left.
    columns = map(np.array, zip(*steps, strict=True))
    return mf.AgentTransitions(*columns, episodes=np.arange(episodes).repeat(length))


def value_of(calls, gamma, leaving):
    """From the first populations, for an action in each mood."""
    rewards, moves = REWARDS[range(3), calls], MOVES[range(3), calls]
    if leaving == "ignore":
        moves = moves / moves[:, :3].sum(1, keepdims=True)
    else:
        rewards = rewards + gamma * moves[:, 3] * leaving / (1 - gamma)
    return FIRST @ np.linalg.solve(np.eye(3) - gamma * moves[:, :3], rewards)
