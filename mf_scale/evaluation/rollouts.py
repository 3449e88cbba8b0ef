"""Estimates from running policies in a simulator."""

from typing import Any

import numpy as np

from mf_scale.envs.collecting import actions_of, discounted_returns
from mf_scale.envs.simulator import Simulator
from mf_scale.errors import InputError
from mf_scale.evaluation.policies import Policy
from mf_scale.evaluation.results import Estimate


def roll_out(policy: Policy, env: Any, gamma: float, episodes: int, seed: int) -> Estimate:
    """Episode k has the same seed for every policy, which pairs them."""
    actor = policy.actor(lambda: actions_of(env), np.random.default_rng([seed, 10]))
    if isinstance(env, Simulator):
        returns = type(env)(gamma).returns(actor.predict, episodes, env.agents, seed)
    else:
        seeds = np.random.default_rng([seed, 11]).integers(2**31, size=episodes).tolist()
        returns = np.concatenate([discounted_returns(env, actor, gamma, 1, each) for each in seeds])
    if not np.isfinite(returns).all():
        raise InputError("the simulator gave a reward that is NaN or infinite; make it finite.")
    return Estimate(policy.name, float(returns.mean()), returns / episodes, {}, "rollouts", [])
