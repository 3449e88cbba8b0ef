"""How far a model is from the optimum."""

import math
from functools import cache
from typing import Any

import numpy as np

from bench.claims.populations import WHOLE, Observer, whole
from mf_scale.envs.simulator import Chooser, Simulator

_WEIGHT_LEFT_OUT = 0.01
_RANDOM_EPISODES = 2**14
# Streams apart from each other, and from those that the logs are drawn from.
_RUNS, _PROBES = 11, 12


def value_lost(
    env: Simulator, choose: Chooser, hidden: np.ndarray, rng: np.random.Generator
) -> float:
    """V* minus the policy's value, as the discounted sum of V* - Q* along runs from `hidden`.

    Unlike `env.value`, this thins the runs as the discount falls, so that large populations are
    drawn mostly for the steps that count. It is for problems without terminal states.
    """
    episodes, lost, weight = len(hidden), 0.0, 1.0
    while weight > _WEIGHT_LEFT_OUT:
        hidden = hidden[: math.ceil(episodes * weight)]
        actions, q = choose(hidden), env.optimal_q(hidden)
        lost += weight * np.mean(q.max(axis=1) - q[np.arange(len(q)), actions])
        hidden, weight = env._advance(hidden, actions, rng), weight * env.gamma
    return float(lost)


def regret(env: Simulator, model: Any, observe: Observer, episodes: int, seed: int) -> float:
    """On the scale of `env.regret`: 0 for the optimum, and 1 for uniformly random actions."""
    rng = np.random.default_rng([seed, _RUNS])
    lost = value_lost(env, _acting(model, observe), env._start(episodes, rng), rng)
    return lost / _lost_at_random(env)


def policy_gap(env: Simulator, model: Any, episodes: int, seed: int) -> float:
    """The paper's error: the mean of Q* less the greedy policy's Q, over the logged pairs' law."""
    rng = np.random.default_rng([seed, _RUNS])
    actions = _at_random(env, rng)(starts := env._start(episodes, rng))
    after = env._advance(starts, actions, rng)
    return env.gamma * value_lost(env, _acting(model, whole(env)), after, rng)


class Probes:
    """Whole populations from the starting distribution, and Q* there."""

    def __init__(self, env: Simulator, count: int, seed: int, agents: int = WHOLE) -> None:
        hidden = env._start(count, np.random.default_rng([seed, _PROBES]))
        self.populations, self.truth = whole(env, agents)(hidden), env.optimal_q(hidden)

    def distance(self, q: np.ndarray, other: np.ndarray) -> float:
        """The root mean squared difference, over Q*'s standard deviation."""
        return float(np.sqrt(np.mean((q - other) ** 2)) / self.truth.std())

    def q_error(self, model: Any) -> float:
        return self.distance(model.q_values(self.populations), self.truth)


def _acting(model: Any, observe: Observer) -> Chooser:
    return lambda hidden: model.predict(observe(hidden))


def _at_random(env: Simulator, rng: np.random.Generator) -> Chooser:
    return lambda hidden: rng.integers(len(env.action_names), size=len(hidden))


@cache
def _lost_at_random(env: Simulator) -> float:
    rng = np.random.default_rng(0)
    return value_lost(env, _at_random(env, rng), env._start(_RANDOM_EPISODES, rng), rng)
