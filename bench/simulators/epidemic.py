"""Starsim's SIS epidemic on a random contact network, with weekly orders to keep apart.

The disease and the network are Starsim's. The seasons, the slow compliance and the costs are set here.
Neither compliance nor immunity shows in the survey.
"""

from collections.abc import Sequence

import numpy as np

from bench.simulators.episodes import STEPS

_PEOPLE, _SURVEYED, _YEAR = 2000, 150, 52
_DISTANCING, _COSTS = (0, 0.3, 0.6), (0, 0.4, 1.2)
_UPTAKE, _CAPACITY, _IMPORTS = 0.3, 0.06, 2


class Epidemic:
    """An agent is whether a surveyed person is infected, their age and sex. The context is the week."""

    # The prevalence that brings mild orders, how much more brings strict ones, and the weight and
    # lead in weeks of the season.
    HABIT = (0.1, 0.1, 0, 0)
    GRID = ((0.01, 0.025, 0.045, 0.07), (0.025, 0.05, 0.1), (0, 0.015, 0.03, 0.06), (0, 5, 10))

    def __init__(self, seed: int) -> None:
        import starsim as ss  # Only this benchmark needs it.

        self.rng = np.random.default_rng(seed)
        disease = ss.SIS(
            beta=ss.perweek(0.075),
            init_prev=ss.bernoulli(p=self.rng.uniform(0.01, 0.1)),
            dur_inf=ss.lognorm_ex(mean=ss.weeks(2), std=ss.weeks(1)),
            waning=ss.perweek(0.08),
        )
        self.sim = ss.Sim(
            n_agents=_PEOPLE,
            diseases=disease,
            networks=ss.RandomNet(),
            dt=ss.weeks(1),
            dur=ss.weeks(STEPS + 1),
            rand_seed=seed,
            verbose=0,
        ).init()
        self.disease, self.ids = self.sim.diseases.sis, ss.uids
        self.week, self.compliance = int(self.rng.integers(_YEAR)), 0.0

    def look(self) -> tuple[np.ndarray, list[float]]:
        people, asked = self.sim.people, self.rng.choice(_PEOPLE, _SURVEYED, replace=False)
        columns = self.disease.infected, people.age, people.female
        return np.column_stack([each.values[asked] for each in columns]), [self.week]

    def act(self, action: int) -> float:
        self.compliance += _UPTAKE * (_DISTANCING[action] - self.compliance)
        self.disease.rel_trans[:] = (1 + 0.35 * _season(self.week)) * (1 - self.compliance)
        self.sim.run_one_step()
        # Travellers keep the disease from dying out, which would end the problem.
        travellers = self.ids(np.sort(self.rng.choice(_PEOPLE, _IMPORTS, replace=False)))
        self.disease.set_prognoses(travellers[self.disease.susceptible[travellers]])
        self.week = (self.week + 1) % _YEAR
        return -((self.disease.infected.values.mean() / _CAPACITY) ** 2) - _COSTS[action]

    @staticmethod
    def rule(settings: Sequence[float], agents: np.ndarray, context: np.ndarray) -> np.ndarray:
        mild, gap, weight, lead = settings
        alarm = agents[..., 0].mean(1) + weight * _season(context[:, 0] + lead)
        return np.digitize(alarm, [mild, mild + gap])


def _season(week: np.ndarray | int) -> np.ndarray:
    return np.cos(2 * np.pi * week / _YEAR)
