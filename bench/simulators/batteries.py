"""CityLearn's 17 homes of the 2022 challenge, whose batteries all get one order each hour.

The loads, the sun, the prices and the batteries are CityLearn's. The reward is minus the mean bill.
"""

from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from typing import Any

import numpy as np

from bench.simulators.episodes import STEPS

RATES = (0, 0.1, -0.1)  # Shares of a battery's capacity: rest, charge and discharge.
_HOURS = 8759


@cache
def _district() -> Any:
    from citylearn.citylearn import CityLearnEnv  # Only this benchmark needs it.

    return CityLearnEnv("citylearn_challenge_2022_phase_all", central_agent=False, random_seed=0)


class Batteries:
    """An agent is a home's load, solar power and charge. The context is the hour, from 1 to 24.

    Each seed has three days of the year to itself, so there are 121 seeds.
    """

    # Charge from this hour, for so many hours, if the homes have this much solar power to spare.
    # Discharge from this hour, for so many hours.
    HABIT = (9, 6, -9, 18, 6)
    GRID = ((7, 9, 11), (4, 6, 8), (-9, 0, 0.5, 1), (14, 15, 16, 18), (5, 6, 8, 11))

    def __init__(self, seed: int) -> None:
        start = STEPS * int(np.random.default_rng(0).permutation(_HOURS // STEPS)[seed])
        self.env = deepcopy(_district())
        self.env.episode_time_steps = [[start, start + STEPS]]
        self.env.reset()

    def look(self) -> tuple[np.ndarray, list[float]]:
        now, homes = self.env.time_step, self.env.buildings
        agents = [
            (h.non_shiftable_load[now], -h.solar_generation[now], h.electrical_storage.soc[now])
            for h in homes
        ]
        return np.array(agents), [homes[0].energy_simulation.hour[now]]

    def act(self, action: int) -> float:
        # This is `env.step` less its observations, which take most of its time.
        self.env.next_time_step()
        for home in self.env.buildings:
            home.apply_actions(electrical_storage_action=RATES[action])
        self.env.update_variables()
        now = self.env.time_step
        return -np.mean(
            [max(h.net_electricity_consumption_cost[now], 0) for h in self.env.buildings]
        )

    @staticmethod
    def rule(settings: Sequence[float], agents: np.ndarray, context: np.ndarray) -> np.ndarray:
        charge_from, charge_for, spare, discharge_from, discharge_for = settings
        hour, has_sun = context[:, 0], (agents[..., 1] - agents[..., 0]).mean(1) > spare
        charges = ((hour - charge_from) % 24 < charge_for) & has_sun
        return np.select([charges, (hour - discharge_from) % 24 < discharge_for], [1, 2])
