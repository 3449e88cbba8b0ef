"""Gymnasium's interface to the simulators. Without Gymnasium, all but the spaces still work."""

from abc import ABCMeta, abstractmethod
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from mf_scale.errors import InputError
from mf_scale.runtime.options import checked_gamma, whole_number

if TYPE_CHECKING or find_spec("gymnasium"):
    from gymnasium import Env
else:
    Env = object

_BOUND = 1e9  # Beyond any observation. Gymnasium's checker frowns on an infinite one.


class Environment(Env, metaclass=ABCMeta):
    """Observations are (agents, d) float32 populations, and actions are 0, 1, ...

    An episode is cut off after `length` steps. `gamma` is the discount that values are taken at.
    """

    action_names: tuple[str, ...]

    def __init__(self, gamma: float = 0.9, agents: int = 500, length: int = 100) -> None:
        self.gamma = checked_gamma(gamma)
        self.agents, self.length = whole_number("agents", agents), whole_number("length", length)
        self._np_random: np.random.Generator | None = None
        self._elapsed: int | None = None

    @abstractmethod
    def _begin(self, rng: np.random.Generator) -> np.ndarray:
        """Start an episode, and return its first observation."""

    @abstractmethod
    def _act(self, action: int, rng: np.random.Generator) -> tuple[np.ndarray, float, bool]:
        """The next observation, the reward, and whether the episode has terminated."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        if Env is not object:
            super().reset(seed=seed)
        if self._np_random is None or (seed is not None and Env is object):
            self._np_random = np.random.default_rng(seed)
        self._elapsed = 0
        return self._begin(self._np_random), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._elapsed is None or self._np_random is None:
            raise InputError("the episode has not begun; call reset() before step().")
        if np.ndim(action) or action not in range(len(self.action_names)):
            raise InputError(
                f"action is {action!r}; give one from 0 to {len(self.action_names) - 1}."
            )
        observation, reward, terminated = self._act(int(action), self._np_random)
        self._elapsed += 1
        return observation, reward, terminated, self._elapsed >= self.length, {}

    @cached_property
    def action_space(self) -> Any:  # type: ignore[override]
        from gymnasium.spaces import Discrete

        return Discrete(len(self.action_names))

    @cached_property
    def observation_space(self) -> Any:  # type: ignore[override]
        from gymnasium.spaces import Box

        width = type(self)(self.gamma, 1)._begin(np.random.default_rng(0)).shape[1]
        return Box(-_BOUND, _BOUND, (self.agents, width), np.float32)

    @cached_property
    def spec(self) -> Any:  # type: ignore[override]
        """Lets `gymnasium.make(env.spec)` build another, with nothing added to its registry."""
        from gymnasium.envs.registration import EnvSpec

        options = {"gamma": self.gamma, "agents": self.agents, "length": self.length}
        entry_point = f"{type(self).__module__}:{type(self).__name__}"
        return EnvSpec(f"mf_scale/{type(self).__name__}-v0", entry_point, kwargs=options)
