"""How a population's embedding moves, and what it earns, given the joint embedding with its actions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.control.coupling import Coupling
from mf_scale.control.crowding import Quadratic
from mf_scale.control.features import AgentFeatures
from mf_scale.control.regression import (
    RIDGE,
    JointDesign,
    fit_effects,
    fit_sparse,
    normal_equations,
)
from mf_scale.control.sums import StepSums
from mf_scale.ridge.algebra import identity
from mf_scale.storage.records import stored

_DIRECTIONS = 6


def fit_step_reward(
    sums: StepSums, features: AgentFeatures, coupling: Coupling, kernels: Tensor
) -> Quadratic:
    """From whole steps' rewards. It is curved in a few directions, and by the kernels of crowding."""
    flat, design = sums.joint.flatten(1), JointDesign.of(sums.joint, features.blocks)
    centre, shares = flat.mean(0), identity(flat)[:, :: features.width]
    axes = torch.linalg.svd(flat - centre, full_matrices=False)[2][:_DIRECTIONS].T
    directions = torch.cat([shares, coupling.weights[:2].T, axes], dim=1)
    directions /= ((flat - centre) @ directions).std(0).clamp_min(1e-6)
    along, means = (flat - centre) @ directions, (sums.joint - sums.joint.mean(0)).sum(1)
    first, second = torch.triu_indices(*along.shape[1:] * 2, device=flat.device)
    crowds = (means @ kernels * means).sum(2).T
    scales = 3 * crowds.std(0).clamp_min(1e-6)
    table = torch.cat(
        [design.table, along[:, first] * along[:, second] / 3, crowds / scales], dim=1
    )
    # Each square has its own prior, and the other products share one for each first direction.
    blocks = torch.cat(
        [2 * first + (first != second), 2 * len(first) + first.new_tensor(range(len(kernels)))]
    )
    blocks = torch.cat(
        [design.blocks, design.blocks.max() + 1 + blocks.unique(return_inverse=True)[1]]
    )
    fit = fit_sparse(table, blocks, sums.rewards, 0 * sums.rewards)
    linear, products, crowding = fit.weights.split([len(design.blocks), len(first), len(kernels)])
    matrix = directions[:, first] * products / 3 @ directions[:, second].T
    matrix += torch.tensordot(crowding / scales, kernels, 1).repeat(*sums.joint.shape[1:2] * 2)
    weights = design.on_joint(linear).flatten() - (matrix + matrix.T) @ centre
    return Quadratic(weights + (fit.intercept + centre @ matrix @ centre) * shares.sum(1), matrix)


@stored()
@dataclass(frozen=True, eq=False)
class FlowModel:
    """An agent's expected outcome is linear in its features times the coupling's factors.

    Attributes:
        weights: (A D, factors, D). See `StepSums` for the outcomes.
        doubts: (A, D, D) the covariance of the constant factor's weights, for noise of variance one.
        quadratic: the rest of the reward. That is crowding, or all of it if only steps have rewards.
    """

    coupling: Coupling
    weights: Tensor
    doubts: Tensor
    quadratic: Quadratic

    def __call__(self, joint: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The rewards, the next embeddings, and how far each index is beyond the log."""
        factors, beyond = self.coupling(joint)
        each = (joint.flatten(1) @ self.weights.flatten(1)).view(*factors.shape, -1)
        outcomes = (factors[:, :, None] * each).sum(1)
        rewards = outcomes[:, 0] + self.quadratic(joint)
        return rewards, torch.nn.functional.pad(outcomes[:, 1:], (1, 0), value=1.0), beyond

    @classmethod
    def solve(
        cls,
        coupling: Coupling,
        quadratic: Quadratic,
        equations: Tensor,
        noise: Tensor,
        features: AgentFeatures,
    ) -> "FlowModel":
        """`equations` are the total of `flow_equations`, and `noise` is each outcome's deviation."""
        size, width = equations.shape[1], features.width
        system, sides = equations[..., :size], equations[..., size:].clone()
        own = system[:, :width, :width] + RIDGE * identity(noise)
        # Where an action was seldom taken, it is assumed to do what the others do.
        sides[:, :width] += RIDGE * torch.linalg.solve(own.sum(0), sides[:, :width].sum(0))
        weights = (
            noise
            * fit_effects(system, sides / noise, features.blocks, [1, 1 + features.columns])[0]
        )
        weights = weights.unflatten(1, (-1, width)).transpose(1, 2).flatten(0, 1)
        return cls(coupling, weights.contiguous(), torch.linalg.inv(own).contiguous(), quadratic)


def outcome_noise(sums: StepSums) -> Tensor:
    """The deviation of each outcome around a regression without factors."""
    gram, moment, squares = (
        torch.tensordot(sums.counts, each, 1) for each in (sums.grams, sums.outcomes, sums.squares)
    )
    explained = (moment * torch.linalg.solve(gram + identity(gram), moment)).sum((0, 1))
    return ((squares.diagonal() - explained) / sums.counts.sum()).clamp_min(1e-4).sqrt()


def flow_equations(sums: StepSums, coupling: Coupling) -> Tensor:
    """Each action's normal equations, with their right-hand sides as the last columns."""
    counts = sums.counts[:, None, None, None]
    return torch.cat(
        normal_equations(coupling(sums.joint)[0], counts * sums.grams, counts * sums.outcomes),
        dim=2,
    )
