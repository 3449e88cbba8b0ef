"""Estimates from running policies in a simulator."""

from typing import Any

import numpy as np

from mf_scale.data.labels import Constant
from mf_scale.data.populations import Populations
from mf_scale.envs.collecting import actions_of, run
from mf_scale.envs.simulator import Simulator
from mf_scale.errors import InputError
from mf_scale.estimators.mffqi import MFFQI
from mf_scale.evaluation.policies import LOGGED, as_probabilities, name_of
from mf_scale.evaluation.results import Estimate

_WEIGHT_LEFT_OUT = 1e-3
_METHOD = "rollouts"


def roll_out(policy: Any, env: Any, gamma: float, episodes: int, seed: int) -> Estimate:
    """Episode k has the same seed for every policy, which pairs them."""
    if policy is LOGGED:
        raise InputError("a simulator has no logging policy; evaluate mf.LOGGED on a log.")
    rng = np.random.default_rng([seed, 10])
    actor = policy if isinstance(policy, MFFQI) else _Actor(policy, actions_of(env), rng)
    if isinstance(env, Simulator):
        returns = type(env)(gamma)._returns(actor.predict, episodes, env.agents, seed)
    else:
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


class _Actor:
    """A constant or a function with a model's interface, so that it gets context and masks too."""

    def __init__(self, policy: Any, labels: np.ndarray, rng: np.random.Generator) -> None:
        self._policy, self.actions_, self._rng = policy, labels, rng

    def predict(self, agents: np.ndarray, context: Any = None, allowed: Any = None) -> np.ndarray:
        labels, count = self.actions_, len(agents)
        if isinstance(self._policy, Constant):
            return labels[np.full(count, self._policy._place_in(labels))]
        is_plain = context is None and allowed is None
        given = agents if is_plain else Populations(agents, context=context, allowed=allowed)
        below = as_probabilities(self._policy(given), count, labels).cumsum(axis=1)
        return labels[(self._rng.random((count, 1)) * below[:, -1:] < below).argmax(axis=1)]
