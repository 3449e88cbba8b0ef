"""A fleet of air conditioners whose set-point the grid operator shifts. Its optimum is unknown."""

from typing import Any

import numpy as np
import torch

from mf_scale.data.transitions import Transitions
from mf_scale.envs.collecting import collect, discounted_returns, steps_that_count
from mf_scale.envs.environment import Environment
from mf_scale.runtime.devices import resolve_device

_SHIFTS = (0.0, -1.5, 1.5)  # In degrees Celsius, like all temperatures here.
# A unit that is always on keeps its house _COOLING degrees colder than outdoors.
_DEADBAND, _COOLING = 0.5, 24.0
_TICKS, _TICK_HOURS = 6, 1 / 12
_PEAK_HOUR, _PEAK_WIDTH, _PEAK_PRICE, _DISCOMFORT = 18, 1.5, 4.0, 0.08


class AirConditioners(Environment):
    """Every half hour, the operator sets one shift for all thermostats.

    Columns: the degrees above the household's preferred temperature, whether the unit runs, that
    preferred temperature, the house's time constant in hours, the outdoor temperature, and the
    cosine and sine of the time of day. Power costs most in the evening, and discomfort always.
    """

    action_names = ("normal", "pre-cool", "ease off")

    def sample(
        self, n: int, agents: int, seed: int = 0, device: str | torch.device = "cpu"
    ) -> Transitions:
        """`n` transitions under uniformly random actions, as NumPy arrays whatever the `device`."""
        resolve_device(device)
        return collect(type(self)(self.gamma, agents, self.length), n=n, seed=seed)

    def value(self, policy: Any, *, episodes: int = 32, agents: int = 1000, seed: int = 0) -> float:
        """The mean discounted return of `policy`, which can be anything that `collect` accepts."""
        env = type(self)(self.gamma, agents, steps_that_count(self.gamma))
        return float(discounted_returns(env, policy, self.gamma, episodes, seed)[0].mean())

    def _begin(self, rng: np.random.Generator) -> np.ndarray:
        self._hour, self._heat_wave = rng.integers(48) / 2, 2 * rng.standard_normal()
        self._preferred = rng.uniform(21, 25, self.agents)
        self._inertia = rng.lognormal(np.log(8), 0.3, self.agents)
        common, own = rng.uniform(-1.5, 1.5), rng.uniform(-0.5, 0.5, self.agents)
        self._indoors = self._preferred + common + own
        self._is_on = rng.random(self.agents) < 0.3
        return self._observation()

    def _act(self, action: int, rng: np.random.Generator) -> tuple[np.ndarray, float, bool]:
        cost, leak = 0.0, -np.expm1(-_TICK_HOURS / self._inertia)
        for _ in range(_TICKS):
            excess = self._indoors - self._preferred - _SHIFTS[action]
            self._is_on = np.where(self._is_on, excess > -_DEADBAND, excess > _DEADBAND)
            self._indoors += leak * (self._outdoors() - _COOLING * self._is_on - self._indoors)
            self._indoors += 0.03 * rng.standard_normal(self.agents)
            self._hour = (self._hour + _TICK_HOURS) % 24
            from_peak = (self._hour - _PEAK_HOUR) / _PEAK_WIDTH
            price = 0.3 + _PEAK_PRICE * np.exp(-0.5 * from_peak**2)
            discomfort = np.square(self._indoors - self._preferred).mean()
            cost += price * self._is_on.mean() + _DISCOMFORT * discomfort
        self._heat_wave = 0.98 * self._heat_wave + 0.4 * rng.standard_normal()
        return self._observation(), -float(cost) / _TICKS, False

    def _outdoors(self) -> float:
        return 30 + self._heat_wave + 4 * np.cos(2 * np.pi * (self._hour - 15) / 24)

    def _observation(self) -> np.ndarray:
        angle = 2 * np.pi * self._hour / 24
        own = self._indoors - self._preferred, self._is_on, self._preferred, self._inertia
        shared = self._outdoors(), np.cos(angle), np.sin(angle)
        return np.column_stack(np.broadcast_arrays(*own, *shared)).astype(np.float32)
