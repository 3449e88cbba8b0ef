"""Simulators, which are Gymnasium environments. For those in `NAMES`, the optimal Q is known.

Attributes:
    NAMES: the four basic simulators, each of which is a `Simulator`.

Example:
    >>> {name: mf.envs.make(name).action_space.n.item() for name in mf.envs.NAMES}
    {'herding': 4, 'epidemic': 2, 'polarisation': 4, 'economy': 3}
"""

from typing import Any

from mf_scale.envs.air_conditioners import AirConditioners
from mf_scale.envs.collecting import collect
from mf_scale.envs.crowds import Beach, Charging, Contagion
from mf_scale.envs.economy import Economy
from mf_scale.envs.epidemic import Epidemic
from mf_scale.envs.heating import Heating
from mf_scale.envs.herding import Herding
from mf_scale.envs.polarisation import Polarisation
from mf_scale.envs.season import Season
from mf_scale.runtime.options import one_of

__all__ = ["NAMES", "collect", "make"]

_SOLVED = {
    "herding": Herding,
    "epidemic": Epidemic,
    "polarisation": Polarisation,
    "economy": Economy,
}
_PER_AGENT = {"beach": Beach, "charging": Charging, "contagion": Contagion}
_ALL: dict[str, type] = {
    **_SOLVED,
    "air_conditioners": AirConditioners,
    "heating": Heating,
    "season": Season,
    **_PER_AGENT,
}
NAMES = tuple(_SOLVED)


def make(
    name: str,
    *,
    gamma: float | None = None,
    agents: int = 500,
    length: int | None = None,
    render_mode: None = None,
) -> Any:
    """Make a built-in simulator.

    Args:
        name: one of `NAMES`, "heating", "season" or "air_conditioners". In "beach", "charging" and
            "contagion", each agent has its own action.
        gamma: the discount of its values. The default is 0.9, or 1 for "season".
        agents: how many it observes at each step.
        length: the steps after which it cuts an episode off: 100, or 20 for "season".
        render_mode: Gymnasium's, which can only be None.

    Returns:
        A Gymnasium environment. For `NAMES` and "heating", it is a `Simulator`.
    """
    given = {"gamma": gamma, "agents": agents, "length": length, "render_mode": render_mode}
    kind = _ALL[one_of("the simulator's name", name, _ALL)]
    return kind(**{key: value for key, value in given.items() if value is not None})
