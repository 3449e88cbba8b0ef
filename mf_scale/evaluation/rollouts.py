"""Estimates from running policies in a simulator."""

from functools import partial
from typing import Any

import numpy as np

from mf_scale.envs.collecting import actions_of, run
from mf_scale.envs.simulator import Simulator
from mf_scale.errors import InputError
from mf_scale.evaluation.results import Estimate
from mf_scale.evaluation.subjects import LOGGED, Constant, as_probabilities, name_of
from mf_scale.learn.mffqi import MFFQI

_WEIGHT_LEFT_OUT = 1e-3
_METHOD = "rollouts"


def roll_out(policy: Any, env: Any, gamma: float, episodes: int, seed: int) -> Estimate:
    """Episode k has the same seed for every policy, which pairs them."""
    if policy is LOGGED:
        raise InputError("a simulator has no logging policy; evaluate mf.LOGGED on a log.")
    rng = np.random.default_rng([seed, 10])
    if isinstance(env, Simulator):
        choose = partial(_actions, policy, actions_of(env), rng)
        returns = type(env)(gamma)._returns(choose, episodes, env.agents, seed)
    else:
        actor = (
            policy if isinstance(policy, MFFQI) else partial(_action, policy, actions_of(env), rng)
        )
        length = int(np.log(_WEIGHT_LEFT_OUT) / np.log(max(gamma, _WEIGHT_LEFT_OUT))) + 1
        returns = np.zeros(episodes)
        for episode, own in enumerate(
            np.random.default_rng([seed, 11]).integers(2**31, size=episodes)
        ):
            *steps, _ = run(env, actor, None, 1, length, int(own))
            returns[episode] = [step.reward for step in steps] @ gamma ** np.arange(len(steps))
    if not np.isfinite(returns).all():
        raise InputError("the simulator gave a reward that is NaN or infinite; make it finite.")
    return Estimate(name_of(policy), float(returns.mean()), returns / episodes, {}, _METHOD, [])


def _actions(
    policy: Any, labels: np.ndarray, rng: np.random.Generator, populations: np.ndarray
) -> np.ndarray:
    if isinstance(policy, MFFQI):
        return policy.predict(populations)
    if isinstance(policy, Constant):
        return labels[np.full(len(populations), policy.place_in(labels))]
    below = as_probabilities(policy(populations), len(populations), labels).cumsum(axis=1)
    return labels[(rng.random((len(below), 1)) * below[:, -1:] < below).argmax(axis=1)]


def _action(policy: Any, labels: np.ndarray, rng: np.random.Generator, agents: np.ndarray) -> Any:
    return _actions(policy, labels, rng, agents[None])[0]
