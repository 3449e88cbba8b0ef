"""The learners that MF-FQI is set against, and the settings that each may choose from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from bench.claims.networks import Concatenated, DeepSets
from bench.peers import ExtraTrees


class Trees(ExtraTrees):
    """The peers' extra trees on summary statistics, with their settings open.

    They always finish their sweeps, in a time that hardly depends on N, so `seconds` is not read.
    """

    def __init__(self, gamma: float, seconds: float, sweeps: int, seed: int, **forest: Any) -> None:
        super().__init__(gamma, sweeps, seed=seed)
        self.forest = forest

    def regress(self, inputs: np.ndarray, targets: np.ndarray) -> Callable:
        forest = ExtraTreesRegressor(30, random_state=self.seed, **self.forest)
        return forest.fit(inputs, targets).predict


class Rival(NamedTuple):
    make: Callable
    settings: list[dict[str, Any]]


RIVALS = {
    "concatenated": Rival(
        Concatenated,
        [
            {"rate": 0.01, "decay": 0.3, "width": 32},
            {"rate": 0.01, "decay": 0.3, "width": 32, "shuffle": False},
            {"rate": 0.01, "batch": 128},
            {"rate": 0.003, "decay": 1.0, "width": 64, "batch": 128},
            {"rate": 0.003, "decay": 0.1, "width": 128, "batch": 64},
            {"rate": 0.001, "decay": 3.0, "width": 32, "batch": 64},
        ],
    ),
    "deep sets": Rival(
        DeepSets,
        [
            {"rate": 0.01},
            {"rate": 0.01, "depth": 2, "most_agents": 250},
            {"rate": 0.02, "decay": 0.1},
            {"rate": 0.02, "batch": 64, "most_agents": 250},
            {"rate": 0.01, "decay": 0.3, "width": 32, "batch": 64, "most_agents": 250},
            {"rate": 0.003, "width": 32},
        ],
    ),
    "extra trees": Rival(
        Trees,
        [
            {"min_samples_leaf": leaf, "max_features": share}
            for share in (1.0, 0.5)
            for leaf in (2, 5, 12)
        ],
    ),
}
