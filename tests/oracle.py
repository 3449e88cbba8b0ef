"""The mathematics in plain float64 NumPy, sharing no code with the library."""

import numpy as np
from scipy.spatial.distance import cdist

KERNEL_NAMES = ("linear", "rbf", "matern12", "matern32", "matern52")


def radial(name, distance):
    if name == "rbf":
        return np.exp(-(distance**2) / 2)
    if name == "matern12":
        return np.exp(-distance)
    if name == "matern32":
        return (1 + 3**0.5 * distance) * np.exp(-(3**0.5) * distance)
    assert name == "matern52"
    return (1 + 5**0.5 * distance + 5 / 3 * distance**2) * np.exp(-(5**0.5) * distance)


def kernel(name, x, y):
    return x @ y.T if name == "linear" else radial(name, cdist(x, y))


def exact_inner_products(populations, name, lengthscale):
    """<mu_p, mu_q> for all p and q: the inner kernel's mean over every pair of agents."""
    scaled = [np.asarray(agents, dtype=np.float64) / lengthscale for agents in populations]
    return np.array([[kernel(name, p, q).mean() for q in scaled] for p in scaled])


def feature_sums(agents, centre, frequencies, weights=None):
    phases = 2 * np.pi * (np.asarray(agents, dtype=np.float64) - centre) @ frequencies
    weights = np.ones(len(agents)) if weights is None else weights
    return np.concatenate([weights @ np.cos(phases), weights @ np.sin(phases)])


def squash(z):
    return z / np.sqrt(1 + z**2 / 9)


def penalties(prior, between, system, logged, actions):
    """The documented pessimism per unit of amplitude, from the exact Gaussian-process deviation.

    `between` is (m, A, n) kernel values and `prior` their (m,) diagonal. `logged` are the rows of
    the training states.
    """
    explained = (between @ np.linalg.inv(system) * between).sum(axis=2)
    deviations = np.sqrt(prior[:, None] - explained)
    own = deviations[logged, actions]
    usual = np.quantile(own, 0.75)
    by_action = [max(np.quantile(own[actions == a], 0.75), usual) for a in np.unique(actions)]
    excess = (deviations - usual).clip(0) + 2 * (deviations - by_action).clip(0)
    return excess - excess.min(axis=1, keepdims=True)


def algorithm_1(
    inner, actions, rewards, *, gamma, outer, lengthscale, ridge, steps, q0=0.0, default=False
):
    """Q at the queries, (m, A), after `steps` steps.

    `inner` holds the inner products of n states, then n next states, then m queries. `default`
    applies the documented departures from the paper.
    """
    n, count = len(actions), actions.max() + 1
    inner = inner / lengthscale**2
    norms = np.diag(inner)

    def against_states(rows, action):
        same = np.reshape(action, (-1, 1)) == actions
        products = inner[rows, :n] * (1 if default else same)
        if outer == "linear":
            values = products + default
        else:
            squared = norms[rows, None] + norms[:n] - 2 * products
            values = radial(outer, np.sqrt(squared.clip(0)))
        return values * np.where(same, 1, 0.8) if default else values

    high = max(rewards.max(), rewards.max() / (1 - gamma))
    low = min(rewards.min(), rewards.min() / (1 - gamma)) if default else -np.inf
    system = against_states(slice(n), actions) + n * ridge * np.eye(n)
    between = np.stack([against_states(slice(None), a) for a in range(count)], axis=1)
    prior = norms + 1 if outer == "linear" else np.ones(len(norms))
    penalty = penalties(prior, between, system, np.arange(n), actions)[n:] if default else 0
    next_q = np.broadcast_to(q0, (n, count))
    for _ in range(steps):
        targets = rewards + gamma * next_q.max(axis=1)
        intercept = targets.mean() if default else 0
        coefficients = np.linalg.solve(system, targets - intercept)
        amplitude = np.sqrt(np.mean(coefficients * (targets - intercept)))
        q = (intercept + between[n:] @ coefficients - amplitude * penalty).clip(low, high)
        next_q = q[:n]
    return q[n:]
