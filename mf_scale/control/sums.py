"""The pass over the agents. Each step is reduced to a few small matrices."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mf_scale.control.features import AgentFeatures
from mf_scale.data.agents import AgentRows, AgentTransitions
from mf_scale.data.arrays import to_floats, to_numpy
from mf_scale.ridge.algebra import by_action, identity
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import moved_to
from mf_scale.runtime.memory import Budget
from mf_scale.storage.records import stored

_MOST_STEPS, _MOST_ROWS = 256, {"cpu": 2**12}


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
    features, actions, width = moved_to(features, budget.device), len(data.labels), features.width
    most_rows = min(
        budget.block_rows(16 * width * (actions + 8)), _MOST_ROWS.get(budget.device.type, 2**20)
    )
    for span in spans(len(steps), min(_MOST_STEPS, budget.block_rows(step_bytes(width, actions)))):
        own = steps[span]
        sums = features.centre.new_zeros(len(own), (actions + 1) * width + 1, 2 * width + 3)
        for rows in _row_blocks(data.states.offsets, own, most_rows):
            _add(sums, own, data.read(rows), features, units, actions)
        found = _means(sums.cpu(), actions, width)
        if not data.has_agent_rewards:
            totals = (to_numpy(data.rewards)[own].astype(np.float64) - units.origin) / units.scale
            found = found._replace(rewards=torch.from_numpy(totals))
        yield found


def _row_blocks(offsets: np.ndarray, steps: np.ndarray, most: int) -> Iterator[slice]:
    for run in np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1):
        yield from spans(int(offsets[run[-1] + 1]), most, int(offsets[run[0]]))


def _add(
    sums: Tensor,
    steps: np.ndarray,
    rows: AgentRows,
    features: AgentFeatures,
    units: RewardUnits,
    actions: int,
) -> None:
    """One product for each step gives all its sums: see `_means` for their places."""
    device, stays = sums.device, rows.stays
    reached = np.where(stays[:, None], rows.next_states, rows.states)
    before, outcomes = (features(to_floats(each).to(device)) for each in (rows.states, reached))
    rewards = np.nan_to_num((rows.rewards.astype(np.float64) - units.origin) / units.scale)
    columns = np.column_stack([rows.weights, stays, rewards])
    weights, kept, rewards_column = torch.from_numpy(columns).to(device).split(1, dim=1)
    outcomes[:, :1] = rewards_column
    taken = one_hot(torch.from_numpy(rows.actions).to(device), actions) * weights
    left = torch.cat([by_action(before, taken), outcomes * weights, weights], dim=1)
    right = torch.cat(
        [before * kept, outcomes * kept, before[:, :1], weights * kept, rewards_column], dim=1
    )
    found, firsts = np.unique(rows.steps, return_index=True)
    sizes = np.diff(firsts, append=len(rows.steps)).tolist()
    for place, own, other in zip(
        np.searchsorted(steps, found), left.split(sizes), right.split(sizes), strict=True
    ):
        sums[place] += own.T @ other


def _means(sums: Tensor, actions: int, width: int) -> StepSums:
    pairs, outcomes, totals = sums[:, : actions * width], sums[:, actions * width : -1], sums[:, -1]
    stayed, (everyone, squared, earned) = totals[:, 0], totals[:, -3:].T
    scale = 1 / stayed.clamp_min(1e-300)[:, None, None]
    grams, moments = (pairs[:, :, :-3] * scale).unflatten(1, (actions, width)).chunk(2, dim=3)
    return StepSums(
        joint=(pairs[:, :, -3] / everyone[:, None]).unflatten(1, (actions, width)),
        grams=grams.contiguous(),
        outcomes=moments.contiguous(),
        squares=outcomes[:, :, width:-3] * scale,
        counts=stayed.square() / squared.clamp_min(1e-300),
        rewards=earned / everyone,
    )
