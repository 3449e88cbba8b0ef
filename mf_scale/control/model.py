"""How a population's embedding moves, and what it earns, given the joint embedding with its actions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.control.calibration import Calibration
from mf_scale.control.coupling import Index, factors, find_indices
from mf_scale.control.crowding import Quadratic, SharedReward, fit_crowding, fit_step_reward
from mf_scale.control.features import AgentFeatures
from mf_scale.control.regression import RIDGE, fit_effects, normal_equations
from mf_scale.control.sums import StepSums
from mf_scale.ridge.algebra import identity
from mf_scale.storage.records import stored

_LEAST_BESIDE_CROWDING = 0.1  # Of the strongest index.
FEWEST_STEPS = 20  # That can show an effect on others.
_LENGTHS = 5, 80


def horizon(gamma: float) -> int:
    """How many steps a run in the model has."""
    return min(max(math.ceil(2.5 / (1 - gamma)), _LENGTHS[0]), _LENGTHS[1]) if gamma else 1


@stored()
@dataclass(frozen=True, eq=False)
class FlowModel:
    """An agent's expected outcome is linear in its features times the indices' factors.

    Attributes:
        weights: (A D, factors, D). See `StepSums` for the outcomes.
        quadratic: the rest of the reward. That is crowding, or all of it if only steps have rewards.
    """

    indices: list[Index]
    weights: Tensor
    quadratic: SharedReward

    @property
    def is_coupled(self) -> bool:
        return bool(self.indices) or self.quadratic.is_curved

    def __call__(self, joint: Tensor, felt: Tensor) -> tuple[Tensor, Tensor]:
        """The rewards and the next embeddings, if the agents in `joint` feel those in `felt`."""
        by_factor = (joint.flatten(1) @ self.weights.flatten(1)).unflatten(
            1, self.weights.shape[1:]
        )
        outcomes = (factors(self.indices, felt)[:, :, None] * by_factor).sum(1)
        rewards = outcomes[:, 0] + (joint * self.quadratic.own_weights(felt)).sum((1, 2))
        return rewards, torch.nn.functional.pad(outcomes[:, 1:], (1, 0), value=1.0)

    def at(self, felt: Tensor) -> Tensor:
        """(m, A, D, D) in each population, from an agent's features to its outcomes."""
        weights = torch.einsum("mk,fko->mfo", factors(self.indices, felt), self.weights)
        weights[:, :, 0] += self.quadratic.own_weights(felt).flatten(1)
        return weights.unflatten(1, felt.shape[1:])


@stored()
class Interference(NamedTuple):
    """What a sample of the steps shows about the agents' effects on each other.

    `has_rewards` says that each agent has its own. `noise` is the deviation of each outcome.
    """

    calibration: Calibration
    indices: list[Index]
    quadratic: SharedReward
    has_rewards: bool
    noise: Tensor

    @classmethod
    def fit(cls, sums: StepSums, features: AgentFeatures, has_rewards: bool) -> "Interference":
        noise = sums.without_factors(slice(None))[1].diagonal().clamp_min(1e-4).sqrt()
        if len(sums.counts) < FEWEST_STEPS and has_rewards:
            return cls(
                Calibration.none(sums), [], Quadratic.none(sums), has_rewards=True, noise=noise
            )
        calibration = Calibration.fit(sums)
        calibrated = calibration(sums)
        indices = find_indices(calibrated, features, has_rewards)
        if has_rewards:
            rivals = factors(indices[:1], calibrated.joint)
            if indices:  # It would serve instead, so crowding must explain more than it can.
                rivals = torch.cat(
                    [calibrated.joint[:, :, 0], rivals[:, 1:], rivals[:, 1:] ** 2], dim=1
                )
            quadratic = fit_crowding(calibrated, features, rivals)
        else:
            quadratic = fit_step_reward(sums, features)
        if has_rewards and quadratic.is_curved:
            # What crowding misses would pass for more factors, which mislead outside the log.
            # So another must be strong, and either change how agents move or be the actions' shares.
            least = _LEAST_BESIDE_CROWDING * float(indices[0].strength) if indices else 0
            rest = quadratic.removed(calibrated)
            by_share = rest._replace(joint=rest.joint * (features.blocks == 0))
            indices = find_indices(rest, features, has_rewards=False, least_strength=least)
            indices += find_indices(by_share, features, has_rewards=True, least_strength=least)
        return cls(calibration, indices, quadratic, has_rewards=has_rewards, noise=noise)

    def equations(self, sums: StepSums) -> Tensor:
        """Those steps' part of each action's normal equations, with the right-hand sides last."""
        sums = self.calibration(sums)
        if self.has_rewards:
            sums = self.quadratic.removed(sums)
        counts, own = sums.counts[:, None, None, None], factors(self.indices, sums.joint)
        return torch.cat(normal_equations(own, counts * sums.grams, counts * sums.outcomes), dim=2)

    def model(self, equations: Tensor, features: AgentFeatures) -> FlowModel:
        """From the total of all steps' `equations`."""
        size, width = equations.shape[1], features.width
        system, sides = equations[..., :size], equations[..., size:] / self.noise
        own = system[:, :width, :width] + RIDGE * identity(self.noise)
        # Where an action was seldom taken, it is assumed to do what the others do.
        sides[:, :width] += RIDGE * torch.linalg.solve(own.sum(0), sides[:, :width].sum(0))
        weights = self.noise * fit_effects(system, sides, features.blocks, features.cuts)[0]
        return FlowModel(
            indices=self.indices,
            weights=weights.unflatten(1, (-1, width)).transpose(1, 2).flatten(0, 1).contiguous(),
            quadratic=self.quadratic,
        )


class Modelled(NamedTuple):
    """A model, and the `sums` of the sampled steps."""

    sums: StepSums
    interference: Interference
    model: FlowModel

    def halves(self, features: AgentFeatures) -> Iterator["Modelled"]:
        """Models that each saw only half of those steps."""
        middle = len(self.sums.counts) // 2
        for half in map(self.sums.take, (slice(middle), slice(middle, None))):
            found = Interference.fit(half, features, self.interference.has_rewards)
            yield Modelled(self.sums, found, found.model(found.equations(half), features))
