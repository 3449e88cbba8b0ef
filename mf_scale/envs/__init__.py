"""Simulators, which are Gymnasium environments. For those in `NAMES`, the optimal Q is known."""

from typing import Any

from mf_scale.envs.air_conditioners import AirConditioners
from mf_scale.envs.collecting import collect
from mf_scale.envs.economy import Economy
from mf_scale.envs.epidemic import Epidemic
from mf_scale.envs.herding import Herding
from mf_scale.envs.polarisation import Polarisation
from mf_scale.runtime.options import one_of

__all__ = ["NAMES", "collect", "make"]

_SOLVED = {
    "herding": Herding,
    "epidemic": Epidemic,
    "polarisation": Polarisation,
    "economy": Economy,
}
_ALL: dict[str, type] = {**_SOLVED, "air_conditioners": AirConditioners}
NAMES = tuple(_SOLVED)


def make(
    name: str, *, gamma: float = 0.9, agents: int = 500, length: int = 100, render_mode: None = None
) -> Any:
    """The simulator called `name`: one of `NAMES`, or "air_conditioners".

    Values are discounted by `gamma`. As an environment, it observes `agents` agents and cuts an
    episode off after `length` steps. Gymnasium's `render_mode` can only be None.
    """
    return _ALL[one_of("the simulator's name", name, _ALL)](gamma, agents, length, render_mode)
