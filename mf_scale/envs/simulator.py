"""Logging from, and judging policies on, a problem whose populations have a few hidden parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.arrays import Array
from mf_scale.data.transitions import Transitions
from mf_scale.errors import InputError
from mf_scale.runtime.devices import CPU, resolve_device
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.options import checked_seed, whole_number

# From (m, k) hidden parameters to (m,) actions.
Chooser = Callable[[np.ndarray], np.ndarray]

_WEIGHT_LEFT_OUT = 1e-3  # Rollouts end when the discount has fallen to this.
_EPISODES_WITHOUT_AGENTS = 4096


class Simulator(ABC):
    """Actions are 0, 1, ... A population is infinite; a policy sees only a sample of its agents."""

    gamma: float
    action_names: tuple[str, ...]

    @abstractmethod
    def optimal_q(self, hidden: np.ndarray) -> np.ndarray:
        """(m, A) values of Q* for (m, k) hidden parameters."""

    @abstractmethod
    def _start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Hidden parameters from the starting distribution."""

    @abstractmethod
    def _advance(
        self, hidden: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """The hidden parameters one step later."""

    @abstractmethod
    def _observe(self, hidden: np.ndarray, agents: int, generator: torch.Generator) -> Tensor:
        """(m, agents, d) independent agents from each population."""

    @abstractmethod
    def _logged_reward(self, states: Tensor, actions: np.ndarray) -> np.ndarray:
        """The reward as measured on the observed agents."""

    def sample(
        self, n: int, agents: int, seed: int = 0, device: str | torch.device = "cpu"
    ) -> Transitions:
        """`n` independent transitions under uniformly random actions, with `agents` seen in each."""
        n, agents = whole_number("n", n), whole_number("agents", agents)
        rng = np.random.default_rng(checked_seed(seed))
        device = resolve_device(device)
        # At least one float32 for each state and each next state.
        if 8 * n * agents > Budget.parse("auto", device).size:
            raise InputError(
                f"{n:,} transitions of {agents:,} agents do not fit in memory; ask for fewer."
            )
        generator = torch.Generator(device).manual_seed(int(rng.integers(2**63)))
        hidden = self._start(n, rng)
        actions = rng.integers(len(self.action_names), size=n)
        states = self._observe(hidden, agents, generator)
        next_states = self._observe(self._advance(hidden, actions, rng), agents, generator)
        rewards = self._logged_reward(states, actions)
        return Transitions(_handed_out(states), actions, rewards, _handed_out(next_states))

    def optimal_value(self) -> float:
        """The mean of V* over the starting distribution."""
        return float(
            self.optimal_q(self._start(2**16, np.random.default_rng(0))).max(axis=1).mean()
        )

    def value(
        self, policy: Any, *, episodes: int = 256, agents: int = 1000, seed: int = 0
    ) -> float:
        """The expected discounted return in closed loop, from the starting distribution.

        `policy` is a fitted model, a function from (m, agents, d) populations to m actions, or one
        action to take always. A model acts in `episodes` runs, seeing `agents` agents at each step.
        """
        episodes, agents = whole_number("episodes", episodes), whole_number("agents", agents)
        seed = checked_seed(seed)
        decide = getattr(policy, "predict", policy)
        if not callable(decide):
            always = np.full(_EPISODES_WITHOUT_AGENTS, policy)
            return self.optimal_value() - self._shortfall(lambda _: always, len(always), seed)
        generator = torch.Generator(CPU).manual_seed(seed)

        def choose(hidden: np.ndarray) -> np.ndarray:
            return np.asarray(decide(self._observe(hidden, agents, generator).numpy()))

        return self.optimal_value() - self._shortfall(choose, episodes, seed)

    def regret(
        self, policy: Any, *, episodes: int = 256, agents: int = 1000, seed: int = 0
    ) -> float:
        """The value lost in closed loop: 0 for the optimum, 1 for uniformly random actions."""
        lost = self.optimal_value() - self.value(
            policy, episodes=episodes, agents=agents, seed=seed
        )
        rng = np.random.default_rng([seed, 2])
        return lost / self._shortfall(
            lambda hidden: rng.integers(len(self.action_names), size=len(hidden)),
            _EPISODES_WITHOUT_AGENTS,
            seed,
        )

    def _shortfall(self, choose: Chooser, episodes: int, seed: int) -> float:
        """V* minus the policy's value, as the discounted sum of V* - Q* along its own runs.

        The two are equal in expectation, and this sum varies far less than a difference of returns.
        """
        rng = np.random.default_rng([seed, 1])  # Not the stream that `sample` logs from.
        hidden = self._start(episodes, rng)
        lost, weight = 0.0, 1.0
        while weight > _WEIGHT_LEFT_OUT:
            actions = choose(hidden)
            if (
                actions.shape != (episodes,)
                or not np.isin(actions, range(len(self.action_names))).all()
            ):
                raise InputError(
                    f"policy must give each population one action from 0 to {len(self.action_names) - 1}."
                )
            actions, q = actions.astype(np.int64), self.optimal_q(hidden)
            lost += weight * float((q.max(axis=1) - q[np.arange(episodes), actions]).mean())
            hidden, weight = self._advance(hidden, actions, rng), weight * self.gamma
        return lost


def _handed_out(states: Tensor) -> Array:
    return states.numpy() if states.device == CPU else states
