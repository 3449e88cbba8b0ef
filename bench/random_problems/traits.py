"""The ways in which problems differ."""

from typing import Any, NamedTuple, Self

import numpy as np


class Traits(NamedTuple):
    """What makes a problem and its log hard.

    Attributes:
        delay: the steps that pass before an action starts to work. It is paid for at once.
        late: the steps that pass before a state's harm is taken from the reward.
        context: "none", "sharp clock", "smooth clock" or "weather".
        period: the steps in one turn of a clock.
        hidden: whether the second coordinate is a cause that no column shows.
        dimensions: of the hidden state, from 2 to 5.
        shocks: whether the first coordinate jumps, about once in 50 steps.
        endings: whether a high first coordinate can end the episode.
        levers: whether an action is a dial and a switch, and not one of three labels.
        signal: "moments" if means and spreads show the state, "embedding" if they are fixed.
        agents: in each step's survey.
        columns: of each agent. There are more if the state needs them.
        shape: the log's runs, and the steps of each. A run starts anew after an ending.
        operator: "good", "biased", "idle" or "random".
        explore: the share of steps at which the operator acts at random.
        sees_truth: whether the operator knows the state, or must track it from the surveys.
    """

    delay: int
    late: int
    context: str
    period: int
    hidden: bool
    dimensions: int
    shocks: bool
    endings: bool
    levers: bool
    signal: str
    agents: int
    columns: int
    shape: tuple[int, int]
    operator: str
    explore: float
    sees_truth: bool

    @classmethod
    def draw(cls, seed: int, **fixed: Any) -> Self:
        """All are drawn whatever is fixed, so that fixing one leaves the others as they were."""
        rng = np.random.default_rng([seed, 0])
        drawn = cls(
            **{
                name: list(odds)[rng.choice(len(odds), p=np.array(list(odds.values())) / 20)]
                for name, odds in _IN_TWENTY.items()
            }
        )
        if fixed.get("levers", drawn.levers):  # Each step of delay makes 12 times as many states.
            drawn = drawn._replace(delay=min(drawn.delay, 1))
        traits = drawn._replace(**fixed)
        for name in ("context", "dimensions", "signal", "operator"):
            if getattr(traits, name) not in _IN_TWENTY[name]:
                raise ValueError(f"{name} must be one of {list(_IN_TWENTY[name])}.")
        return traits

    def __str__(self) -> str:
        context = f"{self.context} of {self.period}" if "clock" in self.context else self.context
        unusual = {
            f"delay {self.delay}": self.delay,
            f"reward {self.late} late": self.late,
            context: context != "none",
            "hidden cause": self.hidden,
            f"{self.dimensions} dimensions": self.dimensions > 2,
            "shocks": self.shocks,
            "endings": self.endings,
            "levers": self.levers,
            "embedding only": self.signal == "embedding",
        }
        system = ", ".join(name for name, holds in unusual.items() if holds) or "plain"
        view = "the truth" if self.sees_truth else "the survey"
        habit = "" if self.operator == "random" else f", explores {self.explore}, sees {view}"
        return (
            f"{system}; N = {self.agents}, {self.columns} columns, "
            f"{self.shape[0]} x {self.shape[1]} steps; {self.operator} operator{habit}"
        )


_IN_TWENTY = {
    "delay": {0: 12, 1: 4, 2: 4},
    "late": {0: 17, 1: 1, 2: 1, 3: 1},
    "context": {"none": 11, "sharp clock": 3, "smooth clock": 3, "weather": 3},
    "period": {7: 8, 12: 4, 24: 8},
    "hidden": {False: 15, True: 5},
    "dimensions": {2: 14, 3: 2, 4: 2, 5: 2},
    "shocks": {False: 17, True: 3},
    "endings": {False: 17, True: 3},
    "levers": {False: 17, True: 3},
    "signal": {"moments": 17, "embedding": 3},
    "agents": {20: 5, 60: 5, 200: 5, 600: 5},
    "columns": {3: 4, 8: 8, 30: 4, 64: 2, 80: 2},
    "shape": {(1, 500): 4, (5, 200): 4, (40, 50): 8, (200, 10): 4},
    "operator": {"good": 8, "biased": 4, "idle": 4, "random": 4},
    "explore": {0.1: 7, 0.2: 7, 0.4: 6},
    "sees_truth": {True: 10, False: 10},
}

# The operator is left to the seed.
PLAIN = {
    "delay": 0,
    "late": 0,
    "context": "none",
    "hidden": False,
    "dimensions": 2,
    "shocks": False,
    "endings": False,
    "levers": False,
    "signal": "moments",
    "agents": 200,
    "columns": 8,
    "shape": (40, 50),
}
_ALONE = {
    "plain": [{}],
    "delay": [{"delay": 1}, {"delay": 2}],
    "sharp clock": [{"context": "sharp clock"}],
    "smooth clock": [{"context": "smooth clock"}],
    "hidden cause": [{"hidden": True}],
    "few agents": [{"agents": 20}],
    "one run": [{"shape": (1, 500)}],
    "many columns": [{"columns": 64}, {"columns": 80}],
    "embedding only": [{"signal": "embedding"}],
    "more dimensions": [{"dimensions": count} for count in (3, 4, 5)],
    "late reward": [{"late": steps} for steps in (1, 2, 3)],
    "weather": [{"context": "weather"}],
    "shocks": [{"shocks": True}],
    "endings": [{"endings": True}],
    "levers": [{"levers": True}],
}
# For each kind, the traits of problems that are plain in every other way.
KINDS = {kind: [PLAIN | change for change in changes] for kind, changes in _ALONE.items()}
