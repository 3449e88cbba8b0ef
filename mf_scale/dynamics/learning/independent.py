"""Independent transitions, in which the agents are the only look at the state."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.model.chains import Chains
from mf_scale.dynamics.model.observed import SHIFT, Observed
from mf_scale.dynamics.model.state_space import Linearised, StateSpace
from mf_scale.ridge.algebra import identity

# Luck in the bends would pass for shocks. Only an operator or much noise calls for sharp ones.
_RIDGE, _MUCH_NOISE = 3.0, 0.1


class SamplingErrors(NamedTuple):
    """The mean error in what some rows' agents show, given that and the action.

    Attributes:
        gaussian, gains: the mean if the states were normal, and how it changes with what is shown.
        bends: the rest. Score matching finds it: the mean of f(x) times the error is that of its
            covariance times f's gradient.
    """

    gaussian: Tensor
    gains: Tensor
    bends: Tensor

    @classmethod
    def of(
        cls, model: StateSpace, chains: Chains, near: Linearised, rows: Tensor | slice
    ) -> "SamplingErrors":
        (mean, spread), features, k = model.start, model.dynamics.features, chains.seen.shape[1]
        points, taken = near.causes[rows], near.rows.taken[rows]
        if chains.log.is_weighted:  # Weights have already removed what the action reveals.
            taken = torch.zeros_like(taken)
        shifts = SHIFT * identity(points)[:k]
        design, *moved = (features(points + each, taken) for each in (0.0, *shifts))
        scales = near.deviations[chains.at[rows]]
        noise = model.noise.covariance * scales[:, :, None] * scales[:, None]
        gains = noise @ torch.linalg.inv(spread[:k, :k] + model.noise.covariance)
        gaussian = (gains * (points[:, None, :k] - mean[:k])).sum(2)
        slopes = zip(moved, noise.unbind(1), strict=True)
        moments = sum((each - design).T @ own for each, own in slopes)
        is_random = model.operator is not None and not model.has_narrow_log
        smooth_ridge = _RIDGE * max(_MUCH_NOISE / float(model.noise.covariance.trace()), 1) ** 3
        is_smoothed = (features.places > model.dynamics.layout.present) & is_random
        gram = design.T @ design + torch.where(is_smoothed, smooth_ridge, _RIDGE).diag()
        bends = design @ torch.linalg.solve(gram, moments / SHIFT - design.T @ gaussian)
        return cls(gaussian, gains, bends)


def corrected(model: StateSpace, chains: Chains) -> tuple[Linearised, Tensor]:
    """The rows as their agents show them, and each target's mean bias from the sampling error.

    A regression on these describes a population as it is seen, which is all that its policy will know.
    """
    near = Linearised.of(replace(model, on_sample=0 * model.on_sample), chains, chains.seen)
    gaussian, _, bends = SamplingErrors.of(model, chains, near, slice(None))
    errors, biases, k = gaussian + bends, torch.zeros_like(near.errors), chains.seen.shape[1]
    biases[:, :k] = -errors
    biases[:, k] = (model.on_sample.sum() - 1) * (near.slopes * errors).sum(1)
    return near, biases


def shrunk(model: StateSpace, rows: Observed) -> Observed:
    """The rows' likeliest states. Noise spreads the logged ones beyond where any population was."""
    (mean, spread), noise = model.start, model.noise.covariance
    gains = pad(torch.linalg.solve(spread + noise, noise), (0, rows.width - len(mean)))
    before, after = (x - (x[:, : len(mean)] - mean) @ gains for x in (rows.before, rows.after))
    return replace(rows, before=before, after=after, noise=noise)
