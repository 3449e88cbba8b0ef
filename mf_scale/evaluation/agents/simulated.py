"""Constants and functions in a simulator that takes an action for each agent."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from mf_scale.control.draws import independent_draws
from mf_scale.data.labels import plain_action
from mf_scale.envs.acting import action_names_of
from mf_scale.errors import InputError
from mf_scale.evaluation.agents.functions import as_chances
from mf_scale.evaluation.policies import ConstantPolicy, FunctionPolicy, Policy


def for_each_agent(policy: Policy, actor: Any, env: Any, rng: np.random.Generator) -> Any:
    """The policy's usual `actor`, unless the simulator may have a lever for each agent."""
    space = getattr(env, "action_space", None)
    if not isinstance(space, spaces.MultiDiscrete):
        return actor
    if isinstance(policy, ConstantPolicy) and not np.ndim(policy.label):
        return _Actor(lambda _: plain_action(policy.label), actor, env, rng)
    return _Actor(policy.function, actor, env, rng) if isinstance(policy, FunctionPolicy) else actor


@dataclass(eq=False)
class _Actor:
    """A function that fails on one population is tried on a batch, for which it gives rows of levers."""

    function: Any
    of_levers: Any
    env: Any
    rng: np.random.Generator
    actions_ = None

    def predict(self, agents: np.ndarray, context: Any = None, allowed: Any = None) -> np.ndarray:
        if allowed is not None or self.env.action_space.shape != agents.shape[1:2]:
            return self.of_levers.predict(agents, context, allowed)
        try:
            return self._actions(agents[0], context)[None]
        except Exception as error:
            try:
                rows = self.of_levers.predict(agents, context, allowed)
            except Exception:
                raise error from None
            if rows.shape not in ((1, 1), agents.shape[:2]):
                raise
            return rows

    def _actions(self, agents: np.ndarray, context: Any) -> np.ndarray:
        space, count = self.env.action_space, len(agents)
        given: Any = np.column_stack(
            [agents, *([] if context is None else [context.repeat(count, 0)])]
        )
        if columns := getattr(getattr(self.env, "unwrapped", self.env), "state_names", None):
            import pandas as pd  # Slow to load.

            given = pd.DataFrame(given, columns=list(columns))
        numbers = space.start[0] + np.arange(space.nvec.max())
        answer, names = self.function(given), np.array(action_names_of(self.env))
        try:
            chances = as_chances(answer, count, numbers)
        except InputError:
            if len(names) != len(numbers):
                raise
            chances = as_chances(answer, count, names)
        return numbers[independent_draws(chances, self.rng)]
