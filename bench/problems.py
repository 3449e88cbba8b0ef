"""More problems with a known optimum, and poor operators to log them."""

from copy import copy

import numpy as np
import torch

from mf_scale.envs.herding import Herding
from mf_scale.envs.simulator import Simulator


class Drift(Herding):
    """Three more columns have means that wander from step to step, and mean nothing."""

    def _start(self, count, rng):
        return np.c_[super()._start(count, rng), rng.standard_normal((count, 3))]

    def _advance(self, hidden, actions, rng):
        after, memory = super()._advance(hidden, actions, rng), np.array([0, 0.7, 0.95])
        shocks = rng.standard_normal((len(hidden), 3))
        after[:, 2:] = memory * after[:, 2:] + np.sqrt(1 - memory**2) * shocks
        return after

    def _observe(self, hidden, draw):
        idle = torch.stack([mean + draw.normal() for mean in hidden[2:]], dim=2)
        return torch.cat([super()._observe(hidden, draw), idle], dim=2)

    def _logged_reward(self, hidden, states, actions):
        return super()._logged_reward(hidden, states[:, :, :1], actions)


class Correlation(Simulator):
    """Three standard normal columns. The state is the first one's correlation with the others."""

    action_names = ("wait", "loosen", "tighten")
    _axes = (np.linspace(-0.65, 0.65, 79), np.linspace(-0.65, 0.65, 79))
    _shocks = 2

    def _start(self, count, rng):
        return rng.uniform(-0.65, 0.65, size=(count, 2))

    def _move(self, hidden, actions, shocks):
        first, second = hidden.T
        push = np.array([0, -0.2, 0.2])[actions]
        moved = np.c_[first + 0.15 * second + push, 0.9 * second + 0.25 * push]
        return (moved + 0.06 * shocks).clip(-0.65, 0.65)

    def _reward(self, hidden, actions):
        return -2 * (hidden[:, 0] - 0.1) ** 2 - 0.08 * (actions > 0)

    def _observe(self, hidden, draw):
        one, other = draw.normal(), draw.normal()
        own = (1 - hidden[0] ** 2 - hidden[1] ** 2).sqrt() * draw.normal()
        return torch.stack([hidden[0] * one + hidden[1] * other + own, one, other], dim=2)


class FiveDimensions(Simulator):
    """A level, its trend, and three kinds of wear. All five bear on the reward.

    Each of the five columns is a mixture of them. Q* is linear in the wear, so two grid points and
    no shocks are enough for each kind.
    """

    action_names = ("wait", "lower", "raise", "repair")
    _axes = (np.linspace(-4, 4, 65), np.linspace(-3, 3, 25), *[np.array([-20.0, 20.0])] * 3)
    _shocks, _nodes = 2, 3
    _PUSH = np.array(
        [[0, 0, 0, 0, 0], [-0.5, 0, 0.1, 0, 0], [0.5, 0, 0, 0.1, 0], [0, 0, -0.2, -0.1, -0.3]]
    )
    _MIX = torch.tensor(np.linalg.qr(np.random.default_rng(0).normal(size=(5, 5)))[0]).float()

    def _start(self, count, rng):
        return rng.uniform(-1.5, 1.5, size=(count, 5))

    def _move(self, hidden, actions, shocks):
        moved = hidden * (0.95, 0.85, 0.9, 0.8, 0.85) + self._PUSH[actions]
        moved[:, 0] += 0.2 * hidden[:, 1]
        moved[:, 2] += 0.05 * hidden[:, 4]
        moved[:, :2] += 0.15 * shocks
        return moved

    def _advance(self, hidden, actions, rng):
        after = super()._advance(hidden, actions, rng)
        after[:, 2:] += 0.15 * rng.standard_normal((len(hidden), 3))
        return after

    def _reward(self, hidden, actions):
        wear = hidden[:, 2:] @ (0.15, 0.15, 0.1)
        return -np.sqrt(0.25 + hidden[:, 0] ** 2) - wear - np.array([0, 0.05, 0.05, 0.3])[actions]

    def _observe(self, hidden, draw):
        return torch.stack([mean + draw.normal() for mean in hidden], dim=2) @ self._MIX


class Clinics(Simulator):
    """Patients' counts of visits, and their skewed waiting times. Staff costs money and leaves."""

    action_names = ("hold", "hire", "divert")
    _axes = (np.linspace(0.2, 6, 88), np.linspace(0.1, 1, 46))
    _shocks = 2

    def _start(self, count, rng):
        return rng.uniform((0.5, 0.2), (5, 1), size=(count, 2))

    def _move(self, hidden, actions, shocks):
        load, staff = hidden.T
        load = load * np.exp(0.15 - 0.35 * staff + 0.1 * shocks[:, 0]) + 0.15 - 0.6 * (actions == 2)
        staff = 0.93 * staff + 0.2 * (actions == 1) + 0.02 * shocks[:, 1]
        return np.c_[load.clip(0.2, 6), staff.clip(0.1, 1)]

    def _reward(self, hidden, actions):
        return -0.06 * hidden[:, 0] ** 2 - np.array([0, 0.5, 0.45])[actions]

    def _observe(self, hidden, draw):
        visits = (-hidden[0] * (1 - draw.uniform()).log()).floor()
        wait = 30 * (0.6 * draw.normal()).exp() * (1 + hidden[0]) / (1 + 4 * hidden[1])
        return torch.stack([visits, wait, (5 * draw.uniform()).floor()], dim=2)


class Flock(Simulator):
    """Birds on a ring, seen as points in the plane. Their heading should be 0, and they scatter."""

    action_names = ("wait", "turn left", "turn right", "call")
    _axes = (np.linspace(-np.pi, np.pi, 121), np.linspace(0.2, 1.2, 41))
    _shocks = 1

    def _start(self, count, rng):
        return rng.uniform((-np.pi, 0.2), (np.pi, 1.2), size=(count, 2))

    def _move(self, hidden, actions, shocks):
        heading = hidden[:, 0] + np.array([0.1, 0.6, -0.4, 0.1])[actions] + 0.15 * shocks[:, 0]
        scatter = hidden[:, 1] + np.where(actions == 3, -0.35, 0.05)
        return np.c_[(heading + np.pi) % (2 * np.pi) - np.pi, scatter.clip(0.2, 1.2)]

    def _reward(self, hidden, actions):
        aligned = np.cos(hidden[:, 0]) * np.exp(-(hidden[:, 1] ** 2) / 2)
        return aligned - np.array([0, 0.1, 0.1, 0.3])[actions]

    def _observe(self, hidden, draw):
        angle, radius = hidden[0] + hidden[1] * draw.normal(), 1 + 0.2 * draw.normal()
        return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=2)


class Outbreak(Simulator):
    """Weekly surveys of an epidemic that starts small, with a distancing level and a testing switch."""

    action_names = ("open", "open, test", "distance", "distance, test", "close", "close, test")
    _axes = (np.linspace(0, 0.8, 81) ** 2, np.linspace(0, 1, 41))
    _shocks = 1

    def _start(self, count, rng):
        return rng.uniform((0.01, 0), (0.06, 0.1), size=(count, 2))

    def _move(self, hidden, actions, shocks):
        ill, immune = hidden.T
        contact = np.array([1.1, 0.7, 0.3])[actions // 2] * np.exp(0.15 * shocks[:, 0])
        caught = (1 - ill - immune).clip(min=0) * -np.expm1(-contact * (ill + 0.004))
        healed = (0.4 + 0.15 * (actions % 2)) * ill
        return np.c_[ill + caught - healed, 0.96 * immune + healed]

    def _reward(self, hidden, actions):
        ill, cost = hidden[:, 0], np.array([0, 0.08, 0.15, 0.23, 0.45, 0.53])[actions]
        return -3 * ill - 8 * (ill - 0.1).clip(min=0) - cost

    def _observe(self, hidden, draw):
        status = draw.uniform()
        ill, recovered = status < hidden[0], status > 1 - hidden[1]
        return torch.stack([ill.float(), recovered.float(), 45 + 15 * draw.normal()], dim=2)


def biased(env):
    """The scores of an operator who misreads the first hidden parameter by its starting spread."""
    starts = env._start(4096, np.random.default_rng(0))
    bias = starts[:, 0].std() * np.eye(starts.shape[1])[0]
    return lambda hidden: env.optimal_q(hidden - 0.6 * bias)


def idle(env):
    """The scores of an operator who always takes the first action, which is to do nothing."""
    return lambda hidden: np.tile(-np.arange(len(env.action_names)), (len(hidden), 1))


def logged_by(operator, env, n, agents, seed):
    """Episodes in which the operator takes the action that it scores best, nine times in ten."""
    twin = copy(env)
    twin.optimal_q = operator(env)
    return twin.sample_trajectories(n, agents, seed)


def loss_of(operator, env, seed):
    """The operator's own loss, with its exploration."""
    scores, rng, runs = operator(env), np.random.default_rng(seed), 2048

    def choose(hidden, explore):
        at_random = rng.integers(len(env.action_names), size=runs)
        return np.where(rng.random(runs) < explore, at_random, scores(hidden).argmax(1))

    own, chance = (env._shortfall(lambda h, e=e: choose(h, e), runs, seed) for e in (0.1, 1))
    return own / chance
