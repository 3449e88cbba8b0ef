"""Run a simulator's episodes side by side, log them, and tune a rule in them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

STEPS, ACTIONS = 72, 3
Step = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Simulator(Protocol):
    """One episode of `STEPS` steps.

    Attributes:
        HABIT: the settings of `rule` that someone might choose without a simulator.
        GRID: the values to try for each setting.
    """

    HABIT: ClassVar[tuple[float, ...]]
    GRID: ClassVar[tuple[Sequence[float], ...]]

    def __init__(self, seed: int) -> None: ...

    def look(self) -> tuple[np.ndarray, list[float]]:
        """The agents and the context."""

    def act(self, action: int) -> float:
        """Take one step, and return its reward."""

    @staticmethod
    def rule(settings: Sequence[float], agents: np.ndarray, context: np.ndarray) -> np.ndarray:
        """An action for each episode."""


class Episodes(NamedTuple):
    """Each is (episodes, steps, ...). Agents and context have one more step, for where it ended."""

    agents: np.ndarray
    context: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray

    @property
    def returns(self) -> np.ndarray:
        return self.rewards.sum(1)


def run(simulator: type[Simulator], step: Step, seeds: range) -> Episodes:
    episodes, looks, actions, rewards = [simulator(seed) for seed in seeds], [], [], []

    def look() -> list[np.ndarray]:
        return [np.array(part, "f") for part in zip(*(e.look() for e in episodes), strict=True)]

    for _ in range(STEPS):
        looks.append(look())
        actions.append(np.asarray(step(*looks[-1]), int))
        rewards.append([each.act(a) for each, a in zip(episodes, actions[-1], strict=True)])
    parts = *zip(*looks, look(), strict=True), actions, rewards
    return Episodes(*(np.stack(part, 1) for part in parts))


def follow(
    simulator: type[Simulator], settings: Sequence[float], seeds: range, explore: float = 0
) -> Episodes:
    """The rule's episodes, with a share `explore` of its actions drawn at random."""
    rng = np.random.default_rng([seeds.start, 1])

    def step(agents: np.ndarray, context: np.ndarray) -> np.ndarray:
        usual, count = simulator.rule(settings, agents, context), len(agents)
        return np.where(rng.random(count) < explore, rng.integers(ACTIONS, size=count), usual)

    return run(simulator, step, seeds)


def tune(simulator: type[Simulator], seeds: range) -> tuple[float, ...]:
    """Start from the habit, and change one setting at a time until no change on the grid pays."""

    @cache
    def worth(settings: tuple[float, ...]) -> float:
        return follow(simulator, settings, seeds).returns.mean()

    best, before = simulator.HABIT, None
    while best != before:
        before = best
        for at, values in enumerate(simulator.GRID):
            best = max([best, *((*best[:at], v, *best[at + 1 :]) for v in values)], key=worth)
    return best
