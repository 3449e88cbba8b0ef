"""Gymnasium's interface to the simulators."""

from abc import ABCMeta, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete

from mf_scale.errors import InputError
from mf_scale.runtime.options import checked_gamma, whole_number

_BOUND = 1e9  # Larger than any observation. Gymnasium's checker warns of infinite bounds.


class Environment(Env, metaclass=ABCMeta):
    """Observations are (agents, d) float32 populations, and actions are 0, 1, ...

    An episode is cut off after `length` steps. Values are discounted by `gamma`.
    """

    action_names: tuple[str, ...]
    horizon: int | None = None

    def __init__(
        self, gamma: float = 0.9, agents: int = 500, length: int = 100, render_mode: None = None
    ) -> None:
        if render_mode is not None:
            raise InputError(
                f"render_mode is {render_mode!r}, but the simulators draw nothing; leave it out."
            )
        self.gamma = checked_gamma(gamma, self.horizon)
        self.agents, self.length = whole_number("agents", agents), whole_number("length", length)
        self._elapsed: int | None = None

    @abstractmethod
    def _begin(self, rng: np.random.Generator) -> np.ndarray:
        """Start an episode, and return its first observation."""

    @abstractmethod
    def _act(self, action: Any, rng: np.random.Generator) -> tuple[np.ndarray, float, bool]:
        """The next observation, the reward, and whether the episode has terminated."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._elapsed = 0
        return self._begin(self.np_random), self._info()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._elapsed is None:
            raise InputError("the episode has not begun; call reset() before step().")
        observation, reward, terminated = self._act(self._checked(action), self.np_random)
        self._elapsed += 1
        return observation, reward, terminated, self._elapsed >= self.length, self._info()

    def _checked(self, action: Any) -> Any:
        last = len(self.action_names) - 1
        if np.ndim(action) or action not in range(last + 1):
            raise InputError(f"action is {action!r}; give one from 0 to {last}.")
        return int(action)

    def _info(self) -> dict[str, Any]:
        return {}

    @cached_property
    def action_space(self) -> Any:  # type: ignore[override]
        return Discrete(len(self.action_names))

    @cached_property
    def observation_space(self) -> Any:  # type: ignore[override]
        width = type(self)(self.gamma, 1)._begin(np.random.default_rng(0)).shape[1]
        return Box(-_BOUND, _BOUND, (self.agents, width), np.float32)

    @cached_property
    def spec(self) -> Any:  # type: ignore[override]
        """Lets `gymnasium.make(env.spec)` build a copy without registering the environment."""
        options = {"gamma": self.gamma, "agents": self.agents, "length": self.length}
        entry_point = f"{type(self).__module__}:{type(self).__name__}"
        return EnvSpec(f"mf_scale/{type(self).__name__}-v0", entry_point, kwargs=options)
