"""Logs to evaluate on, and the true values of the policies that made them."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

import mf_scale as mf
from bench.policy import HELD_OUT, PROBLEMS
from bench.problems import Outbreak

ALL_PROBLEMS = PROBLEMS | HELD_OUT | {"outbreak": Outbreak}
_START_STATES = 2**15  # For a true value.


class Log(NamedTuple):
    """A share `explore` of the actions is random. The rest are optimal, or follow a threshold rule."""

    explore: float
    length: int | None
    has_rule: bool = False

    def make(self, env, n, agents, seed):
        if self.length is None:
            return env.sample(n, agents, seed)
        if not self.has_rule:
            return env.sample_trajectories(
                n, agents, seed, explore=self.explore, length=self.length
            )
        rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
        hidden, rows = env._start(n // self.length, rng), []
        for _ in range(self.length + 1):
            seen = env._agents(hidden, agents, generator).numpy()
            actions = self._explored(_rule(seen[:, :, 0].mean(1)), env, rng)
            rows.append((seen, actions, env._reward(hidden, actions), np.arange(len(hidden))))
            hidden = env._advance(hidden, actions, rng)
        *columns, episodes = map(np.concatenate, zip(*rows, strict=True))
        return mf.Transitions.from_trajectories(*columns, episodes=episodes)

    def act(self, env, hidden, agents, rng):
        if self.has_rule:
            return self._explored(_rule(rng.binomial(agents, hidden[:, 0]) / agents), env, rng)
        return self._explored(env.optimal_q(hidden).argmax(1), env, rng)

    def _explored(self, actions, env, rng):
        at_random = rng.integers(len(env.action_names), size=len(actions))
        return np.where(rng.random(len(actions)) < self.explore, at_random, actions)


LOGS = {
    "covered": Log(1.0, None),
    "operator": Log(0.5, 20),
    "short episodes": Log(1.0, 4),
    "rule": Log(0.5, 20, has_rule=True),
}


def _rule(ill):
    """For the outbreak, from the share of the survey that is ill."""
    return np.select([ill > 0.08, ill > 0.03], [5, 3], 0)


@cache
def logged_value(name, kind, agents):
    env, rng = ALL_PROBLEMS[name](), np.random.default_rng(0)
    return _value(env, lambda hidden: LOGS[kind].act(env, hidden, agents, rng))


@cache
def constant_values(name):
    env = ALL_PROBLEMS[name]()
    return [_value(env, lambda h, a=a: np.full(len(h), a)) for a in range(len(env.action_names))]


def _value(env, policy):
    return env.optimal_value() - env._shortfall(policy, _START_STATES, 0)
