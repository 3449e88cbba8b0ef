"""What kind of problem a seed gives."""

from typing import NamedTuple

import numpy as np

MOST_ROWS = 200_000


class Traits(NamedTuple):
    """An action's effect on the agent itself varies by about 1, and `strength` is in that unit.

    Attributes:
        coupling: how agents affect each other.
        crowd: who bears a price or makes a crowd: the "takers" of action 1, or "everyone".
        shape: how crowding depends on the density.
        noise: that of the rewards, over the spread of the effects.
        roles: one for each column that matters. A "trait" or "area" is fixed. A "level", "place" or
            "illness" moves.
        costs: those of the actions, if there is a `budget`. Action 0 does nothing and is free.
        varies: what the operator changes between steps, and `drift` by how much.
        length: that of an episode.
    """

    coupling: str
    crowd: str
    shape: str
    strength: float
    gamma: float
    timing: str
    effects: str
    roles: tuple[str, ...]
    irrelevant: int
    noise: float
    costs: tuple[float, ...]
    budget: float | None
    operator: str
    varies: str
    drift: float
    steps: int
    agents: int
    length: int

    @classmethod
    def draw(cls, seed: int) -> "Traits":
        rng = np.random.default_rng([seed, 0])

        def pick(*options):
            return options[rng.integers(len(options))]

        def between(low, high):
            return float(f"{np.exp(rng.uniform(np.log(low), np.log(high))):.2g}")

        coupling = pick(*["none"] * 4, *["price"] * 2, *["contagion"] * 2, *["crowding"] * 4)
        crowd, roles = pick("takers", "everyone"), []
        if coupling == "contagion":
            roles = ["illness", "trait"]
        elif coupling == "crowding":
            roles = ["place" if crowd == "everyone" else "area"] * pick(1, 1, 2)
        acts_later = bool({"illness", "place"} & set(roles))
        gamma = pick(*[0.0] * (not acts_later), 0.5, 0.7, 0.8, 0.9)
        timing = (
            pick(*["immediate"] * (not acts_later), "delayed", "both") if gamma else "immediate"
        )
        if timing != "immediate" and not acts_later:
            roles.append("level")
        roles += [pick("trait", "level") for _ in range(pick(1, 2, 2, 3, 3) - len(roles))]
        steps = pick(100, 200, 300, 400)
        return cls(
            coupling=coupling,
            crowd=crowd,
            shape=pick("linear", "logarithmic", "sharing", "threshold"),
            strength=between(0.3, 2),
            gamma=gamma,
            timing=timing,
            effects=pick("linear", "threshold", "interaction"),
            roles=tuple(roles),
            irrelevant=pick(*range(6)),
            noise=between(0.2, 4),
            costs=(0.0, 1.0, *(pick(0.0, 1.0, 1.0, 1.0, 2.0) for _ in range(pick(0, 0, 1, 2)))),
            budget=pick(None, between(0.01, 0.1)),
            operator=pick("sensible", "sensible", "mistaken"),
            varies=pick("nothing", "shares", "both"),
            drift=between(0.3, 1),
            steps=steps,
            agents=min(pick(200, 300, 500, 1000), MOST_ROWS // steps // 100 * 100),
            length=pick(10, 20),
        )

    def __str__(self) -> str:
        coupling = {
            "none": "no coupling",
            "price": f"a price on {self.crowd} of {self.strength}",
            "contagion": f"contagion of {self.strength}",
            "crowding": f"{self.shape} crowding by {self.crowd} of {self.strength}",
        }
        parts = [
            coupling[self.coupling],
            f"{len(self.costs)} actions" + (f", budget {self.budget}" if self.budget else ""),
            f"{self.effects} effects ({self.timing}), noise {self.noise}",
            f"{', '.join(self.roles)} and {self.irrelevant} irrelevant",
            f"{self.operator} operator varies {self.varies}",
            f"gamma {self.gamma}, {self.steps} x {self.agents}",
        ]
        return "; ".join(parts)
