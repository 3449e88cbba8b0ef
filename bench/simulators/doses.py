"""Starsim's SIS epidemic on a lasting contact network, with a few doses of vaccine each week.

The disease and its waning immunity are Starsim's. The contacts, the ages, the harm and the doses are
set here. Nobody's record shows who their contacts are, or how immune they are.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import networkx as nx
import numpy as np

PEOPLE, DOSES, WEEKS = 1000, 30, 60
COLUMNS = ("age", "contacts", "ill", "weeks since dose or illness", "distance")
_CONTACTS, _WANING, _IMPORTS, _LONG_AGO = 6, 0.08, 2, 52


class Town:
    """The old suffer more, and have fewer contacts. The distance to the clinic plays no part."""

    def __init__(self, seed: int) -> None:
        import starsim as ss  # Only this benchmark needs it.

        self.rng = rng = np.random.default_rng(seed)
        self.age, self.distance = rng.uniform(1, 90, PEOPLE), rng.exponential(5, PEOPLE)
        appeal = rng.lognormal(-self.age / 150, 0.8)
        graph = nx.expected_degree_graph(_CONTACTS * appeal / appeal.mean(), seed, selfloops=False)
        self.contacts = np.array([graph.degree[person] for person in range(PEOPLE)])
        self.sim = ss.Sim(
            n_agents=PEOPLE,
            diseases=ss.SIS(
                beta=ss.perweek(0.2),
                init_prev=ss.bernoulli(p=rng.uniform(0.02, 0.1)),
                dur_inf=ss.lognorm_ex(mean=ss.weeks(2), std=ss.weeks(1)),
                waning=ss.perweek(_WANING),
            ),
            networks=ss.StaticNet(graph),
            dt=ss.weeks(1),
            dur=ss.weeks(WEEKS + 1),
            rand_seed=seed,
            verbose=0,
        ).init()
        self.disease, self.ids = self.sim.diseases.sis, ss.uids
        # The disease is not new, so people start with what is left of an earlier immunity.
        self.weeks = np.where(self.ill, 0, rng.geometric(1 / 15, PEOPLE))
        self.disease.immunity[:] = np.exp(-_WANING * self.weeks)

    @property
    def ill(self) -> np.ndarray:
        return self.disease.infected.values

    def look(self) -> np.ndarray:
        weeks = np.minimum(self.weeks, _LONG_AGO)
        return np.column_stack([self.age, self.contacts, self.ill, weeks, self.distance])

    def act(self, dosed: np.ndarray) -> np.ndarray:
        """Run one week. The reward for being ill at its end is -1 at age 45, and -4.5 at 90."""
        self.disease.immunity[:] = np.maximum(self.disease.immunity.values, dosed)
        self.sim.run_one_step()
        # Travellers keep the disease from dying out, which would end the problem.
        travellers = self.ids(np.sort(self.rng.choice(PEOPLE, _IMPORTS, replace=False)))
        is_caught = self.rng.random(_IMPORTS) < self.disease.rel_sus[travellers]
        self.disease.set_prognoses(travellers[is_caught & self.disease.susceptible[travellers]])
        self.weeks = np.where(self.ill | dosed, 0, self.weeks + 1)
        return -np.exp((self.age - 45) / 30) * self.ill


class Runs(NamedTuple):
    """Each is (towns, weeks, people, ...). States have one more week, for where they ended."""

    states: np.ndarray
    dosed: np.ndarray
    rewards: np.ndarray


def run(dose: Callable[[np.ndarray], np.ndarray], seeds: Iterable[int]) -> Runs:
    """`dose` flags some of each town's people, given their states."""
    towns, states, dosed, rewards = [Town(seed) for seed in seeds], [], [], []
    for week in range(WEEKS + 1):
        states.append(np.array([town.look() for town in towns], "f"))
        if week < WEEKS:
            dosed.append(np.asarray(dose(states[-1]), bool))
            rewards.append([town.act(each) for town, each in zip(towns, dosed[-1], strict=True)])
    return Runs(*(np.stack(part, 1) for part in (states, dosed, rewards)))


def returns(dose: Callable[[np.ndarray], np.ndarray], seeds: range) -> np.ndarray:
    """Each town's total reward per person, within the weekly supply."""
    runs = run(dose, seeds)
    if (most := runs.dosed.sum(2).max()) > DOSES:
        raise ValueError(f"a policy gave {most} doses in a week, but there are only {DOSES}.")
    return runs.rewards.mean(2).sum(1)


def first(priorities: np.ndarray, supply: int | np.ndarray = DOSES) -> np.ndarray:
    """Flags each town's people of the highest priority."""
    return (-priorities).argsort(1).argsort(1) < supply


def operator(states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Priorities by which the chance of a dose doubles with every 14 years of age."""
    return states[..., 0] / 20 + rng.gumbel(size=states.shape[:2])


def logged(seeds: range) -> Runs:
    """The operator's runs, with a supply that is up to 60% over or under the usual each week."""
    rng = np.random.default_rng([seeds.start, 1])

    def dose(states: np.ndarray) -> np.ndarray:
        supply = np.rint(DOSES * rng.uniform(0.4, 1.6, (len(seeds), 1)))
        return first(operator(states, rng), supply)

    return run(dose, seeds)
