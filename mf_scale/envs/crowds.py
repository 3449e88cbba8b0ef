"""Three problems in which each agent's action affects the others."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mf_scale.envs.flow import Flow


def grid(*axes: range | tuple[float, ...]) -> Tensor:
    return torch.cartesian_prod(
        *(torch.tensor(each, dtype=torch.float64, device="cpu") for each in axes)
    )


def chances_near(targets: Tensor, axis: Tensor, spread: float) -> Tensor:
    """Chances of the values on the `axis`, around each target."""
    return (-((targets[..., None] - axis) / spread).square() / 2).softmax(-1)


class Beach(Flow):
    """Visitors stand at 21 places along a beach. All like the middle, and none likes a crowd nearby."""

    action_names, costs = ("stay", "walk left", "walk right"), (0.0, 1.0, 1.0)
    _states = grid(range(21)).view(-1, 1)

    def _rewards(self, joint: Tensor) -> Tensor:
        places = self._states[:, 0]
        crowding = joint.sum(2) @ (-((places[:, None] - places) / 2).square() / 2).exp()
        pleasure = (-((places - 10) / 5).square() / 2).exp() - 1.5 * crowding
        return pleasure[:, :, None] - 0.05 * joint.new_tensor(self.costs)

    def _moves(self, joint: Tensor) -> Tensor:
        return self._walks

    @cached_property
    def _walks(self) -> Tensor:
        places = self._states[:, 0]
        return chances_near(places[:, None] + places.new_tensor([0, -2, 2]), places, 0.8)[None]


class Charging(Flow):
    """Vehicles have a charge from 0 to 10, and use little or much of it. The price rises with the load.

    The columns are the charge in kWh, read with an error, the kind of user, and an irrelevant number.
    """

    action_names, costs = ("idle", "charge slowly", "charge fast"), (0.0, 1.0, 2.0)
    _states = grid(range(11), (0, 1))

    def _rewards(self, joint: Tensor) -> Tensor:
        (charge, is_heavy), draws = self._states.T, joint.new_tensor(self.costs)
        price = 0.05 + 0.6 * (joint.sum(1) @ draws).square()
        shortage = (1 + is_heavy) * (-charge / 3).exp()
        return -shortage[:, None] - price[:, None, None] * draws

    def _moves(self, joint: Tensor) -> Tensor:
        return self._trips

    @cached_property
    def _trips(self) -> Tensor:
        charge, is_heavy = self._states.T
        targets = (charge - 0.6 - 0.9 * is_heavy)[:, None] + 1.5 * charge.new_tensor(self.costs)
        moves = chances_near(targets, charge, 0.7) * (is_heavy[:, None, None] == is_heavy)
        return (moves / moves.sum(2, keepdim=True))[None]

    def _looks(self, cells: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        charge, is_heavy = np.moveaxis(self._states.numpy()[cells], -1, 0)
        columns = (
            6 * (charge + rng.uniform(-0.5, 0.5, cells.shape)),
            is_heavy,
            rng.lognormal(8, 1, cells.shape),
        )
        return np.stack(columns, axis=-1, dtype=np.float32)


class Contagion(Flow):
    """People are well, ill or immune, and have one of five levels of frailty.

    Those who go out catch the illness from the ill who go out. The columns are flags for being ill and
    immune, and the frailty.
    """

    action_names, costs = ("go out", "stay at home"), (0.0, 1.0)
    _states = grid((0, 1), (0, 1), range(5))[:15]

    def _rewards(self, joint: Tensor) -> Tensor:
        ill, _, frailty = self._states.T
        rewards = -(ill * (0.2 + 0.4 * frailty))[:, None] - 0.3 * joint.new_tensor(self.costs)
        return rewards.expand(len(joint), -1, -1)

    def _moves(self, joint: Tensor) -> Tensor:
        contacts = joint.new_tensor([1, 0.3])
        exposure = 0.02 + 1.6 * (joint @ contacts) @ self._states[:, 0]
        caught = 1 - (-exposure[:, None, None, None] * contacts[:, None]).exp()
        unharmed, change = self._courses
        return unharmed + caught * change

    @cached_property
    def _courses(self) -> tuple[Tensor, Tensor]:
        """The moves if nobody catches it, and what changes if the well do. Health is well, immune, ill."""
        same = self._states.new_ones(5).diag()
        unharmed = same.new_tensor([[1, 0, 0], [0.15, 0.85, 0], [0, 0.3, 0.7]])
        change = same.new_tensor([[-1, 0, 1], [0, 0, 0], [0, 0, 0]])
        return torch.kron(unharmed, same)[:, None], torch.kron(change, same)[:, None]
