"""More problems for `MeanFieldControl`, with kinds of coupling that the built-in ones lack."""

import numpy as np
import torch

from mf_scale.envs.crowds import Beach, chances_near, grid
from mf_scale.envs.flow import Flow


class Taxis(Flow):
    """Taxis on a 5 x 5 map share each cell's fares. Their positions are read with an error."""

    action_names, costs = ("wait", "north", "south", "east", "west"), (0.0, 1.0, 1.0, 1.0, 1.0)
    _states = grid(range(5), range(5))
    _steps = torch.tensor([[0, 0], [0, 1], [0, -1], [1, 0], [-1, 0]])
    _fares = 0.02 + 0.1 * (-(_states - torch.tensor([1, 3])).square().sum(1) / 3).exp()
    _drives = (-(_states[:, None, None] + _steps[:, None] - _states).square().sum(3) / 0.4).softmax(
        2
    )

    def _rewards(self, joint):
        return (self._fares / (joint.sum(2) + 0.05))[:, :, None] - 0.05 * joint.new_tensor(
            self.costs
        )

    def _moves(self, joint):
        return self._drives[None]

    def _looks(self, cells, rng):
        return (self._states.numpy()[cells] + rng.uniform(-0.3, 0.3, (*cells.shape, 2))).astype(
            np.float32
        )


class Heating(Flow):
    """Houses heat from one supply. Past its capacity, each of them gets less."""

    action_names, costs = ("off", "on"), (0.0, 1.0)
    _states = grid(range(14, 25), (0, 1, 2))

    def _rewards(self, joint):
        cold = (21 - self._states[:, 0]).relu() ** 2 / 10 * (0.5 + 0.5 * self._states[:, 1])
        return (-cold[:, None] - 0.1 * joint.new_tensor(self.costs)).expand(len(joint), -1, -1)

    def _moves(self, joint):
        (degrees, kind), load = self._states.T, joint[:, :, 1].sum(1)
        gains = (
            3
            * (1 - 0.8 * ((load - 0.5) / 0.1).sigmoid())[:, None, None]
            * joint.new_tensor(self.costs)
        )
        moves = chances_near((degrees - 0.2 * (degrees - 14))[:, None] + gains, degrees, 0.7)
        moves = moves * (kind[:, None, None] == kind)
        return moves / moves.sum(3, keepdim=True)


class Fishing(Flow):
    """Boats far out catch more, but all catches fall with the effort of the whole fleet out there."""

    action_names, costs = ("rest", "fish"), (0.0, 1.0)
    _states = grid(range(15)).view(-1, 1)

    def _rewards(self, joint):
        reach = 0.3 + self._states[:, 0] / 14
        stock = (-3 * joint[:, :, 1] @ reach).exp()
        return (4 * stock[:, None] * reach - 0.4)[:, :, None] * joint.new_tensor(self.costs)

    def _moves(self, joint):
        places = self._states[:, 0]
        return chances_near(places[:, None] + places.new_tensor([1, -2]), places, 1)[None]


class Resort(Beach):
    """The beach again. Walking gets dearer and slower as more people walk."""

    def _rewards(self, joint):
        walking = joint[:, :, 1:].sum((1, 2))[:, None, None]
        return super()._rewards(joint) - 0.4 * walking * joint.new_tensor(self.costs)

    def _moves(self, joint):
        speeds = 3 - 2 * joint[:, :, 1:].sum((1, 2))[:, None, None]
        places = self._states[:, 0]
        return chances_near(places[:, None] + speeds * places.new_tensor([0, -1, 1]), places, 0.8)
