"""Logs in coordinates whose true law is known."""

import numpy as np
import torch

from mf_scale.data.actions import ActionSet
from mf_scale.dynamics.learning.learn import learn
from mf_scale.dynamics.model.chains import Chains, are_first
from mf_scale.dynamics.model.local_noise import LocalNoise
from mf_scale.dynamics.model.observed import Design, Layout, Observed
from mf_scale.embedding.views.polynomials import squashed_polynomial

PUSH, SHOCK = 0.3, 0.2


def observed(before, after, actions, rewards, noise):
    before, after, rewards, actions = map(torch.tensor, (before, after, rewards, actions))
    return Observed(
        before,
        after,
        actions.long(),
        rewards,
        torch.ones_like(rewards),
        torch.ones(len(rewards), 2, dtype=torch.bool),
        noise**2 * torch.eye(before.shape[1]).double(),
        Design.of(ActionSet(np.arange(2))),
        Layout(before.shape[1]),
    )


def walk(noise, explore=1.0, is_followed=False, count=4000, seed=0):
    """x' = 0.9 x ± PUSH, seen with `noise`. The operator sees x itself, and pushes toward 0."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    actions = np.where(rng.random(count) < explore, rng.integers(2, size=count), x < 0)
    y = 0.9 * x + PUSH * (2 * actions - 1) + SHOCK * rng.normal(size=count)
    errors = noise * rng.normal(size=(2, count))
    seen = x + errors[0], y + errors[0 if is_followed else 1]
    return observed(seen[0][:, None], seen[1][:, None], actions, -(x**2), noise)


def runs(noise, explore=1.0, delay=0, cause=0.0, keep=0.9, on_sample=False, shape=(30, 50), seed=0):
    """Episodes of such a walk. A push may work late, and a slow `cause` may push unseen."""
    rng, (count, steps), rows = np.random.default_rng(seed), shape, []
    x, hidden = rng.normal(size=(2, count))
    pushes = list(rng.choice([-PUSH, PUSH], (delay, count)))
    for _ in range(steps + 1):
        seen = x + noise * rng.normal(size=count)
        usual = (seen if on_sample else x) < 0
        up = np.where(rng.random(count) < explore, rng.integers(2, size=count), usual)
        rows.append((seen, up, -(x**2) + 0.05 * rng.normal(size=count)))
        pushes.append(PUSH * (2 * up - 1))
        x = keep * x + pushes.pop(0) + cause * hidden + SHOCK * rng.normal(size=count)
        hidden = 0.9 * hidden + 0.19**0.5 * rng.normal(size=count)
    seen, actions, rewards = np.transpose(rows, (1, 2, 0))
    before, after = seen[:, :-1].reshape(-1, 1), seen[:, 1:].reshape(-1, 1)
    rewards = (rewards[:, :-1].ravel() - rewards.mean()) / rewards.std()
    return observed(before, after, actions[:, :-1].ravel(), rewards, noise)


def even_noise(covariance):
    """The same in every state. It is that of one agent."""
    terms = squashed_polynomial(covariance, 3).shape[1]
    weights = torch.eye(terms, 1).double().expand(-1, len(covariance))
    return LocalNoise(covariance, weights, 1.0)


def chains_of(log):
    is_first = are_first(log.before, log.after, (log.continues == 0).numpy())
    return Chains.of(log, is_first, torch.ones(len(log), 2).double())


def learned(log):
    return next(learn(chains_of(log), even_noise(log.noise), seed=0))
