"""The noises and shocks that best explain smoothed states."""

from dataclasses import replace

import torch
from torch import Tensor

from mf_scale.dynamics.learning.banded import ChainPosterior
from mf_scale.dynamics.learning.updates import DAMPING, Residuals
from mf_scale.dynamics.model.chains import Chains
from mf_scale.dynamics.model.state_space import StateSpace
from mf_scale.ridge.algebra import identity, second_moments
from mf_scale.ridge.evidence import LEAST_VARIANCE

_NOISE_PRIOR_ROWS = 10
_LEAST_ON_SAMPLE = 0.3  # A curved reward gives a lesser share even if there is none.


def with_noise(
    model: StateSpace, chains: Chains, path: ChainPosterior, found: Residuals
) -> StateSpace:
    """Each variance becomes its smoothed errors' squares, over the share that the log resolves.

    That has the fixed point of EM, and reaches it far sooner.
    """
    near, dynamics, layout = found.near, model.dynamics, model.dynamics.layout
    rows, k, d = near.rows, layout.seen, layout.moving
    used = near.errors.new_tensor([each.freedom for each in dynamics.posteriors]) / len(rows)
    errors, counts = near.errors / (1 - used.clamp_max(0.5)).sqrt(), near.weights > 0
    misfits = (errors.square() + LEAST_VARIANCE) * near.weights
    variance = dynamics.variance.updated(near.causes, rows.taken, misfits, found.resolved * counts)
    scales = near.weights.sqrt()[:, :, None] * near.weights.sqrt()[:, None]
    moments = ((errors[:, :, None] * errors[:, None] + found.unresolved) * scales).mean(0)
    moments += 1e-3 * identity(moments)
    scales = (variance.covariance.diagonal() / moments.diagonal()).sqrt()
    variance = replace(variance, covariance=moments * scales.outer(scales))

    # The reward is compared with the states that the other looks give, as it has pulled these to it.
    own = (path.covariances[chains.at] * near.loadings[:, None]).sum(2)
    whole = near.errors[:, d] / found.resolved[:, d].clamp_min(DAMPING)
    pulled = (own[:, :k] * near.slopes[:, :k]).sum(1) * whole * near.weights[:, d]
    surprises = near.surprises + pulled[:, None]
    # The two surprises nearly cancel, so only one of them can be given a share.
    products = (whole + surprises @ model.on_sample) @ surprises
    shares = (products / (surprises.square().sum(0) + 1e-3 * whole @ whole + 1e-12)).clamp(0, 1)
    shares *= (shares * products == (shares * products).max()) & (shares > _LEAST_ON_SAMPLE)
    if not model.on_sample.any():  # Once the reward places the states, it cannot judge them.
        shares = model.on_sample

    # Only the middle of a chain tells sampling noise from the shocks.
    middle, noise = chains.at[~chains.is_first], model.noise
    variances = near.deviations[middle].square() * noise.covariance.diagonal()
    misses = ((chains.seen - path.means[:, :k])[middle].square() / variances).sum(0)
    resolved = (1 - path.covariances[middle].diagonal(dim1=1, dim2=2)[:, :k] / variances).sum(0)
    scales = ((misses + _NOISE_PRIOR_ROWS) / (resolved.relu() + _NOISE_PRIOR_ROWS)).sqrt()
    scales **= len(middle) / len(chains)  # Or a few rows that join by chance would set the noise.
    # A reward that follows the sample would vouch for it, until its shares are known.
    scales **= (1 - (shares - model.on_sample).abs().sum()).relu()
    noise = replace(noise, covariance=noise.covariance * scales * scales[:, None])

    dynamics = replace(dynamics, variance=variance, sample=rows)
    return replace(
        model, dynamics=dynamics, noise=noise, start=start_of(chains, path), on_sample=shares
    )


def start_of(chains: Chains, path: ChainPosterior) -> tuple[Tensor, Tensor]:
    """Half from the chains' first states and half from all, as a policy may be started anywhere."""
    means, covariances = path.means, path.covariances
    groups = chains.at[chains.is_first], slice(None)
    mean = torch.stack([means[each].mean(0) for each in groups]).mean(0)
    moments = [second_moments(means[each] - mean) + covariances[each].mean(0) for each in groups]
    return mean, torch.stack(moments).mean(0) + 1e-6 * identity(means)
