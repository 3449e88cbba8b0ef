"""Simulators whose optimal Q is known."""

from mf_scale.envs.herding import Herding
from mf_scale.envs.simulator import Simulator
from mf_scale.runtime.options import one_of

__all__ = ["make"]

_SIMULATORS: dict[str, type[Simulator]] = {"herding": Herding}


def make(name: str) -> Simulator:
    """The simulator called `name`."""
    return _SIMULATORS[one_of("the simulator's name", name, _SIMULATORS)]()
