"""Simulators, which are Gymnasium environments. For those in `NAMES`, the optimal Q is known."""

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
    """The simulator called `name`: one of `NAMES`, "heating", "season" or "air_conditioners".

    In "beach", "charging" and "contagion", each agent has its own action.
    Values are discounted by `gamma`. As an environment, it observes `agents` agents and cuts an
    episode off after `length` steps. Gymnasium's `render_mode` can only be None.
    By default `gamma` is 0.9 and `length` is 100. For "season" they are 1 and 20.
    """
    given = {"gamma": gamma, "agents": agents, "length": length, "render_mode": render_mode}
    kind = _ALL[one_of("the simulator's name", name, _ALL)]
    return kind(**{key: value for key, value in given.items() if value is not None})
