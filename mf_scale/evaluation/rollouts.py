"""Estimates from running policies in a simulator."""

from typing import Any

import numpy as np

from mf_scale.envs.acting import actions_of, has_levers, stepper
from mf_scale.envs.collecting import discounted_returns, steps_that_count
from mf_scale.envs.simulator import Simulator
from mf_scale.errors import InputError
from mf_scale.evaluation.agents.simulated import for_each_agent
from mf_scale.evaluation.policies import Policy
from mf_scale.evaluation.results import Estimate, exceeds
from mf_scale.evaluation.returns import horizon_of

_MOST_LEFT_OUT = 0.01  # As a share of the weight that an endless run gives its rewards.


def roll_out(
    policy: Policy, env: Any, gamma: float, horizon: int | None, episodes: int, seed: int
) -> Estimate:
    """Episode k has the same seed for every policy, which pairs them."""
    rng = np.random.default_rng([seed, 10])
    actor = policy.actor(lambda: None if has_levers(env) else actions_of(env), rng)
    actor = for_each_agent(policy, actor, env, rng)
    left_out = np.zeros(episodes)
    if isinstance(env, Simulator) and not horizon:
        returns = type(env)(gamma).returns(stepper(actor), episodes, env.agents, seed)
    else:
        seeds = np.random.default_rng([seed, 11]).integers(2**31, size=episodes).tolist()
        runs = [discounted_returns(env, actor, gamma, 1, each, horizon) for each in seeds]
        returns, left_out = np.concatenate(runs, axis=1)
    if not np.isfinite(returns).all():
        raise InputError("the simulator gave a reward that is NaN or infinite; make it finite.")
    doubts = _cut_short(float(left_out.mean()), horizon or steps_that_count(gamma))
    value, said = float(returns.mean()), horizon_of(gamma, horizon)
    shares, rounding = returns / episodes, 1e-12 * abs(value)
    return Estimate(policy.name, value, shares, {}, "rollouts", doubts, said, rounding=rounding)


def _cut_short(left_out: float, steps: int) -> list[str]:
    if not exceeds(left_out, _MOST_LEFT_OUT):
        return []
    doubt = (
        f"The episodes were cut short: the environment truncated them with {left_out:.0%} of the "
        f"discounted weight still to come, and those rewards are not counted. Let them run for "
        f"{steps:,} steps, or report a real end as terminated."
    )
    return [doubt]
