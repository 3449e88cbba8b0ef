"""The pass over the agents. Each step is reduced to a few small matrices."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.features import AgentFeatures
from mf_scale.data.agents import AgentTransitions
from mf_scale.data.arrays import to_numpy
from mf_scale.ridge.algebra import identity
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU, moved_to
from mf_scale.runtime.memory import Budget, large_empty
from mf_scale.runtime.threads import in_parallel
from mf_scale.runtime.transfers import send
from mf_scale.storage.records import stored

_MOST_STEPS, _READ_AHEAD = 256, 8
_CELLS = 2**17  # In a CPU's block. It is fixed, so that memory cannot change the rounding.


@stored()
class RewardUnits(NamedTuple):
    """A logged reward is the origin, plus the scale times the model's."""

    origin: float
    scale: float


@stored()
class StepSums(NamedTuple):
    """For n steps, with D features and A actions. An outcome is a reward, and then the next features.

    The constant feature is always 1, so the reward takes its place there.

    Attributes:
        joint: (n, A, D) the mean embedding of the agents' states and actions.
        grams, outcomes: (n, A, D, D) the means of features times features, and times outcomes, among
            those who stayed.
        squares: (n, D, D) the same for outcomes times outcomes.
        counts: (n,) the effective number of those agents.
        rewards: (n,) the steps' own, or their agents' mean.
    """

    joint: Tensor
    grams: Tensor
    outcomes: Tensor
    squares: Tensor
    counts: Tensor
    rewards: Tensor

    def take(self, steps: slice | Tensor) -> "StepSums":
        return StepSums(*(each[steps] for each in self))

    def without_factors(self, chosen: slice) -> tuple[Tensor, Tensor]:
        """Each action's regression of the `chosen` outcomes on the features, and its noise's covariance."""
        gram = torch.tensordot(self.counts, self.grams, 1)
        moment = torch.tensordot(self.counts, self.outcomes[..., chosen], 1)
        total = torch.tensordot(self.counts, self.squares[:, chosen, chosen], 1)
        weights = torch.linalg.solve(gram + 1e-3 * identity(gram), moment)
        return weights, (total - (moment.mT @ weights).sum(0)) / self.counts.sum()


def step_bytes(width: int, actions: int) -> int:
    return 8 * width**2 * (2 * actions + 1)


def sum_steps(
    data: AgentTransitions,
    steps: np.ndarray,
    features: AgentFeatures,
    units: RewardUnits,
    budget: Budget,
) -> Iterator[StepSums]:
    """Those of the sorted `steps`, some at a time and on the CPU."""
    actions, width, device = len(data.labels), features.width, budget.device
    most_steps = min(_MOST_STEPS, budget.block_rows(4 * step_bytes(width, actions)))
    most_rows, at_once = _CELLS // (features.columns + 1), max(most_steps, torch.get_num_threads())
    if device != CPU:
        most_rows, at_once = min(budget.block_rows(64 * width), 8 * most_rows), _READ_AHEAD
    for own in (steps[span] for span in spans(len(steps), most_steps)):
        blocks = list(_row_blocks(data.states.offsets, own, most_rows))
        read = partial(_read, data, own, units)
        totals = _Totals(len(own), actions, width, device)
        for batch in spans(len(blocks), at_once):
            for groups, grams in _grams(features, read, blocks[batch], device):
                totals.add(groups, grams)
        found = totals.means()
        if not data.has_agent_rewards:
            rewards = (to_numpy(data.rewards)[own].astype(np.float64) - units.origin) / units.scale
            found = found._replace(rewards=torch.from_numpy(rewards))
        yield found


def _row_blocks(offsets: np.ndarray, steps: np.ndarray, most: int) -> Iterator[slice]:
    """Small steps share a block. A large one is cut in the same places, whatever comes before it."""
    start = stop = int(offsets[steps[0]])
    for step in steps:
        for piece in spans(int(offsets[step + 1]), most, int(offsets[step])):
            if piece.start > stop or piece.stop > start + most:
                yield slice(start, stop)
                start = piece.start
            stop = piece.stop
    yield slice(start, stop)


class _Groups(NamedTuple):
    """A block's agents go by step, by action, and then by whether they left.

    Attributes:
        numbers: those of the groups that occur.
        squared_weights: for each step, their sum over those who stayed.
    """

    numbers: np.ndarray
    squared_weights: np.ndarray


class _Agents(NamedTuple):
    """The arguments of `NumbaGrams`."""

    states: np.ndarray
    rewards: np.ndarray
    weights: np.ndarray
    order: np.ndarray
    offsets: np.ndarray


def _read(
    data: AgentTransitions, steps: np.ndarray, units: RewardUnits, block: slice
) -> tuple[_Groups, _Agents]:
    rows = data.read(block)
    states, leaves = np.stack([rows.states, rows.next_states], dtype=np.float64), ~rows.stays
    states[1, leaves] = states[0, leaves]
    rewards = np.nan_to_num((rows.rewards.astype(np.float64) - units.origin) / units.scale)
    places = rows.steps + (steps.searchsorted(rows.steps[0]) - rows.steps[0])
    numbers = 2 * (places * len(data.labels) + rows.actions) + leaves
    sizes = np.bincount(numbers)
    order = numbers.astype(np.int16).argsort(kind="stable")  # That dtype is sorted by radix.
    squares = np.bincount(places, np.square(rows.weights) * ~leaves, len(steps))
    agents = _Agents(states, rewards, rows.weights, order, np.r_[0, sizes[sizes > 0].cumsum()])
    return _Groups(np.flatnonzero(sizes), squares), agents


def _grams(
    features: AgentFeatures,
    read: Callable[[slice], tuple[_Groups, _Agents]],
    blocks: list[slice],
    device: torch.device,
) -> Iterable[tuple[_Groups, Tensor]]:
    """Each block's groups, and what `NumbaGrams` gives for them."""
    if device != CPU:
        features, found = moved_to(features, device), in_parallel(read, blocks)
        return ((groups, _torch_grams(features, agents)) for groups, agents in found)
    from mf_scale.backends.sums.grams_numba import NumbaGrams  # Slow to load.

    grams = NumbaGrams(**{name: to_numpy(each) for name, each in vars(features).items()})

    def multiply(block: slice) -> tuple[_Groups, Tensor]:
        groups, agents = read(block)
        return groups, torch.from_numpy(grams(*agents))

    return in_parallel(multiply, blocks)


def _torch_grams(features: AgentFeatures, agents: _Agents) -> Tensor:
    states, rewards, weights, order = (send(each, features.centre.device) for each in agents[:-1])
    table = features(states[:, order].flatten(0, 1)).unflatten(0, (2, -1))
    table[1, :, 0] = rewards[order]
    table *= weights[order, None].sqrt()
    left, right = table[[0, 0, 1]].mT, table[[0, 1, 1]]
    return torch.stack(
        [left[..., a:b] @ right[:, a:b] for a, b in pairwise(agents.offsets.tolist())]
    )


class _Totals:
    """For each step and action. The first feature is 1, so a product's first row holds plain sums."""

    def __init__(self, steps: int, actions: int, width: int, device: torch.device) -> None:
        # Those who left count only in the plain sums, so their products go to a spare last place.
        shape = steps * actions + 1, 3, width, width
        self._products = large_empty(shape, torch.float64, device).zero_()
        self._plain = self._products.new_zeros(steps * actions, 3, width)
        self._squared_weights = np.zeros(steps)

    def add(self, groups: _Groups, grams: Tensor) -> None:
        places, left = np.divmod(groups.numbers, 2)
        spared = np.where(left, len(self._plain), places)
        self._plain.index_add_(0, send(places, grams.device), grams[:, :, 0])
        self._products.index_add_(0, send(spared, grams.device), grams)
        self._squared_weights += groups.squared_weights

    def means(self) -> StepSums:
        squared = torch.from_numpy(self._squared_weights)
        products, plain = (
            each.cpu().unflatten(0, (len(squared), -1))
            for each in (self._products[:-1], self._plain)
        )
        stayed, (everyone, earned) = products[:, :, 0, 0, 0].sum(1), plain[:, :, :2, 0].sum(1).T
        products /= stayed.clamp_min(1e-300)[:, None, None, None, None]
        return StepSums(
            joint=plain[:, :, 0] / everyone[:, None, None],
            grams=products[:, :, 0],
            outcomes=products[:, :, 1],
            squares=products[:, :, 2].sum(1),
            counts=stayed.square() / squared.clamp_min(1e-300),
            rewards=earned / everyone,
        )
