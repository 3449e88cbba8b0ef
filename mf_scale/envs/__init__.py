"""Simulators whose optimal Q is known."""

from mf_scale.envs.economy import Economy
from mf_scale.envs.epidemic import Epidemic
from mf_scale.envs.herding import Herding
from mf_scale.envs.polarisation import Polarisation
from mf_scale.envs.simulator import Simulator
from mf_scale.runtime.options import one_of

__all__ = ["NAMES", "make"]

_SIMULATORS: dict[str, type[Simulator]] = {
    "herding": Herding,
    "epidemic": Epidemic,
    "polarisation": Polarisation,
    "economy": Economy,
}
NAMES = tuple(_SIMULATORS)


def make(name: str, *, gamma: float = 0.9) -> Simulator:
    """The simulator called `name`, one of `NAMES`, with Q* for the discount `gamma`."""
    return _SIMULATORS[one_of("the simulator's name", name, _SIMULATORS)](gamma)
