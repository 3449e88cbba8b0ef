"""The cost model of a Nystrom fit over several ranks, as docs/reference/costs.md states it."""

from typing import NamedTuple

_SAMPLED, _PILOT, _UNCERTAIN = 2 * 4096, 2**15, 512
_ANDERSON_BYTES = 8 * (22 * 22 + 11 + 20)  # Its Gram matrix, its pulls, and some norms.
_FEATURES_PER_COLUMN = 32  # What reading a column and taking its moments costs.
_ROW_BYTES = 8 * 45
_WORKING = 150e6  # Tuning's sample, and temporary blocks.


class Job(NamedTuple):
    """n transitions between 2 n populations of so many agents, with the moments view."""

    n: int
    agents: int
    ranks: int
    columns: int
    width: int
    centres: int
    steps: int
    actions: int = 3
    features: int = 512

    def work(self) -> dict[str, float]:
        """For each rank: features of agents to embed, and multiply-adds in the other stages."""
        rows, centres = self.n / self.ranks, self.centres
        moments = _FEATURES_PER_COLUMN * self.columns
        return {
            "embed": self.agents * (2 * rows * moments + _SAMPLED / self.ranks * self.features),
            "prepare": rows * (centres**2 + _UNCERTAIN**2 + 2 * centres * self.width),
            "iterate": rows * self.steps * centres * (1 + self.actions),
        }

    def exchanged(self) -> dict[str, float]:
        """The bytes that each rank puts into exchanges."""
        populations, features = 2 * self.n, self.features
        return {
            "embed": 4 * features**2 + 8 * self.columns * (_PILOT + features // 2 + populations),
            "sample": 4 * features * min(populations, _SAMPLED),
            "prepare": 8 * self.width * populations + 24 * self.centres**2,
            "iterate": self.steps * (8 * self.centres + _ANDERSON_BYTES),
        }

    def memory(self) -> float:
        """Each rank's bytes beyond the interpreter, in a lean fit that stores both blocks."""
        own = 8 * self.centres + _ROW_BYTES + 24 * self.width
        everyones = 150 + 16 * self.columns + 24 * self.width
        return self.n * (own / self.ranks + everyones) + 40 * self.centres**2 + _WORKING
