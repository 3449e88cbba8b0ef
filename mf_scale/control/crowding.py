"""Finds rewards that depend on how many agents are nearby, as in congestion.

Such an effect runs through as many numbers as there are places, which is too many for a few factors.
But it is the same at every place, so a kernel and one coefficient describe it.
"""

from dataclasses import dataclass
from itertools import product

import torch
from scipy.optimize import nnls
from torch import Tensor

from mf_scale.control.features import AgentFeatures
from mf_scale.control.regression import JointDesign, StepRegression, normal_equations
from mf_scale.control.sums import StepSums
from mf_scale.data.agents import AgentRows
from mf_scale.data.arrays import to_floats
from mf_scale.ridge.algebra import identity, least_squares, residuals
from mf_scale.storage.records import stored

_WIDTHS = 0.14, 0.22, 0.35, 0.55, 0.9  # In deviations of a column.
_MOST_COLUMNS, _AGENTS, _RIDGE = 4, 1024, 0.01
_TERMS_PER_ROUND, _BY_ACTION = 2, 0.5
_LEAST_SCORE = 5.0  # In standard errors, which are clustered by step.
_DIRECTIONS = 6


@stored()
@dataclass(frozen=True, eq=False)
class Quadratic:
    """A reward whose weights on an agent's features are linear in the joint embedding."""

    weights: Tensor
    matrix: Tensor

    def own_weights(self, joint: Tensor) -> Tensor:
        return (self.weights + joint.flatten(1) @ self.matrix.T).view_as(joint)

    def __call__(self, joint: Tensor) -> Tensor:
        return (joint * self.own_weights(joint)).sum((1, 2))

    def removed(self, sums: StepSums) -> StepSums:
        """The sums for the rest of the agents' rewards."""
        own, outcomes = self.own_weights(sums.joint), sums.outcomes.clone()
        squares = sums.squares.clone()
        squares[:, 0] -= torch.einsum("nad,nado->no", own, outcomes)
        outcomes[..., 0] -= (sums.grams @ own[..., None])[..., 0]
        squares[:, :, 0] -= torch.einsum("nad,nado->no", own, outcomes)
        return sums._replace(outcomes=outcomes, squares=squares)


def nearness(sample: AgentRows, features: AgentFeatures) -> Tensor:
    """(J, D, D) Gaussian kernels between two agents, as bilinear forms in their features.

    They see the most relevant columns, alone or together. Each comes in three forms: plain, divided by
    the usual density, which suits its logarithm, and then times the usual reward, which suits sharing.
    """
    states = to_floats(sample.states[:_AGENTS])
    standard, own = features.standardised(states), features(states)
    standard = standard / standard.std(0).clamp_min(1e-6)
    projection, forms = least_squares(own, identity(own.T)), []
    rewards = own @ projection @ to_floats(sample.rewards[:_AGENTS]).double().nan_to_num()
    rewards = (rewards - rewards.quantile(0.02)).relu()
    columns = features.rates.argsort(descending=True, stable=True)[:_MOST_COLUMNS].tolist()
    sets = {(k,) for k in columns} | {tuple(columns[:k]) for k in range(2, len(columns) + 1)}
    for chosen, width in product(sorted(sets), _WIDTHS):
        points = standard[:, chosen] / width
        kernel = (-torch.cdist(points, points).square() / 2).clamp_min(-50).exp()
        smoothed, usual = kernel @ projection.T, kernel.mean(1)
        forms += [
            projection * each @ smoothed for each in (1 / usual.mean(), 1 / usual, rewards / usual)
        ]
    return torch.stack(forms)


def fit_step_reward(sums: StepSums, features: AgentFeatures, kernels: Tensor) -> Quadratic:
    """From whole steps' rewards. It is curved in a few directions, and by the kernels of crowding."""
    flat, design = sums.joint.flatten(1), JointDesign.of(sums.joint, features.blocks)
    centre, shares = flat.mean(0), identity(flat)[:, :: features.width]
    axes = torch.linalg.svd(flat - centre, full_matrices=False)[2][:_DIRECTIONS].T
    directions = torch.cat([shares, axes], dim=1)
    directions /= ((flat - centre) @ directions).std(0).clamp_min(1e-6)
    along, means = (flat - centre) @ directions, (sums.joint - sums.joint.mean(0)).sum(1)
    first, second = torch.triu_indices(along.shape[1], along.shape[1], device=flat.device)
    # Each square has its own prior, and the other products share one for each first direction.
    widths = (2 * first + (first != second)).bincount().tolist()
    products = (along[:, first] * along[:, second] / 3).split(widths, dim=1)
    crowds = (means @ kernels * means).sum(2).T
    scales = 3 * crowds.std(0).clamp_min(1e-6)
    blocks = [*design.blocks, *products, *(crowds / scales).split(1, dim=1)]
    fit = StepRegression.fit(blocks, sums.rewards, torch.ones_like(sums.rewards))
    linear, curved, crowding = fit.weights.tensor_split([-len(first) - len(kernels), -len(kernels)])
    matrix = directions[:, first] * curved / 3 @ directions[:, second].T
    actions = sums.joint.shape[1]
    matrix += torch.tensordot(crowding / scales, kernels, 1).repeat(actions, actions)
    weights = design.on_joint(linear) - (matrix + matrix.T) @ centre
    return Quadratic(weights + (fit.intercept + centre @ matrix @ centre) * shares.sum(1), matrix)


def fit_crowding(sums: StepSums, kernels: Tensor, rivals: Tensor) -> Quadratic:
    """There is none, unless a term explains more of the rewards than some (n, K) rival factors do.

    All terms take the sign of the first, which says whether crowds repel or attract.
    Terms of opposite signs could cancel within the log, and not outside it.
    """
    shares, terms = sums.joint[:, :, 0], list[Tensor]()
    gram = torch.tensordot(sums.counts, sums.grams, 1) / len(shares)
    signs = [-1, 1]
    # The rivals may be crowding too, so they are left out once it is found.
    for factors in (torch.cat([shares, rivals], dim=1), shares):
        regression = _Regression(sums, factors)
        changes = residuals(factors, sums.joint.flatten(1)).view_as(sums.joint)
        matrix, left = regression.fit(terms)
        for _ in range(_TERMS_PER_ROUND):
            if (best := _best_term(changes, gram, left, kernels, signs)) is None:
                break
            signs = [best[0]]
            matrix, left = regression.fit(terms := [*terms, best[0] * best[1]])
        if not terms:
            break
    return Quadratic(-matrix @ sums.joint.mean(0).flatten(), matrix)


class _Regression:
    """Of the agents' rewards on terms of crowding, and on their features times some factors."""

    def __init__(self, sums: StepSums, factors: Tensor) -> None:
        self._sums, self._factors, self._counts = sums, factors, sums.counts[:, None, None]
        weighted = factors * sums.counts[:, None].sqrt()
        system, _ = normal_equations(weighted, sums.grams, sums.grams[..., :1])
        self._inverse = torch.linalg.inv(system + identity(system))

    def fit(self, terms: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The terms' sum with weights of zero or more, and (n, A, D) sums of features times residuals."""
        joint, rewards = self._sums.joint, self._counts * self._sums.outcomes[..., 0]
        rewards = rewards - self._moments(self._explained(rewards))
        if not terms:
            return joint.new_zeros(joint[0].numel(), joint[0].numel()), rewards
        changes = (joint - joint.mean(0)).flatten(1)
        felt = [(changes @ term.T).view_as(joint) for term in terms]
        design = torch.stack([each - self._explained(self._moments(each)) for each in felt])
        fitted = torch.stack([self._moments(each) for each in design])
        gram = design.flatten(1) @ fitted.flatten(1).T
        lower = torch.linalg.cholesky(gram + (_RIDGE * gram.diag() + 1e-9).diag())
        sides = torch.linalg.solve(lower, design.flatten(1) @ rewards.flatten())
        sizes = torch.from_numpy(nnls(lower.T.numpy(), sides.numpy())[0])
        left = rewards - torch.tensordot(sizes, fitted, 1)
        return torch.tensordot(sizes, torch.stack(terms), 1), left

    def _moments(self, weights: Tensor) -> Tensor:
        return self._counts * (self._sums.grams @ weights[..., None])[..., 0]

    def _explained(self, moments: Tensor) -> Tensor:
        """Each step's weights on the features, as the factors predict them."""
        sides = torch.einsum("nk,nad->akd", self._factors, moments)
        weights = (self._inverse @ sides.flatten(1)[..., None]).view_as(sides)
        return torch.einsum("nk,akd->nad", self._factors, weights)


def _best_term(
    changes: Tensor, gram: Tensor, left: Tensor, kernels: Tensor, signs: list[int]
) -> tuple[int, Tensor] | None:
    """Agents feel everyone, or only those who take their own action. That may hold for one action alone."""
    same, best, most = identity(changes.mT), None, 0.0
    for kernel, whom in product(kernels, (torch.ones_like(same), same)):
        tried = whom @ changes @ kernel.T
        scores, sizes = (tried * left).sum(2), torch.einsum("nad,ade,nae->a", tried, gram, tried)
        for who in (same.sum(0), *same):
            total, error = (scores @ who).sum(), (scores @ who).std() * len(scores) ** 0.5
            # Actions hint at the density, and could get its credit.
            gain = float(total**2 / (sizes @ who + 1e-6)) * (_BY_ACTION if whom is same else 1)
            if total.abs() > _LEAST_SCORE * error and gain > most and int(total.sign()) in signs:
                best, most = (int(total.sign()), who[:, None] * whom, kernel), gain
    return None if best is None else (best[0], torch.kron(*best[1:]))
