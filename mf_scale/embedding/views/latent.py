"""The view of the few coordinates that a population's reward and future depend on."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.embedding.maps.moments import means_and_spreads
from mf_scale.embedding.noise import SamplingNoise
from mf_scale.embedding.views.base import View
from mf_scale.embedding.views.bumps import with_bumps
from mf_scale.embedding.views.polynomials import polynomial
from mf_scale.storage.records import stored

MOST_COORDINATES = 8


@stored(view="latent")
@dataclass(frozen=True, eq=False)
class LatentView(View):
    """Projects [means, spreads, embedding, context] on `basis`, and then straightens the result.

    `dynamics.view.search` fits it to the transitions. It leaves the embedding out if it can.

    Attributes:
        columns: of an agent's state.
        curves: the weights that `straightened` takes.
        errors: the coordinates' sampling error has covariance errors.T @ errors.
        local_noise: weights that give that covariance at each point.
        limit: the most coordinates that the user allowed.
        bumps, effects: they give further coordinates, for what a context does at any sharpness.
    """

    name, uses_moments, may_be_pruned = "latent", True, True

    basis: Tensor
    columns: int
    curves: Tensor
    errors: Tensor
    local_noise: Tensor
    limit: int | None = None
    bumps: Tensor | None = None
    effects: Tensor | None = None

    @property
    def uses_embedding(self) -> bool:
        return self.mean.shape[0] > 2 * self.columns

    @property
    def rank(self) -> int | None:
        return self.limit

    @property
    def width(self) -> int:
        return self.curves.shape[1] + (0 if self.effects is None else self.effects.shape[1])

    def __call__(self, averages: Tensor, context: Tensor) -> Tensor:
        table = self.centred(averages, context)
        own = straightened(table @ self.basis, self.curves)
        if self.bumps is None or self.effects is None:
            return own
        effects = with_bumps(table[:, len(self.mean) :], self.bumps) @ self.effects
        return torch.cat([own, effects], dim=1)

    def centred(self, averages: Tensor, context: Tensor) -> Tensor:
        own = 2 * self.columns
        table = means_and_spreads(averages[:, :own])
        if self.uses_embedding:
            table = torch.cat([table, averages[:, own:]], dim=1)
        return self.with_context(table.sub_(self.mean), context)

    def draw_errors(self, noise: SamplingNoise, count: int, seed: int) -> Tensor:
        draws = np.random.default_rng([seed, 5]).standard_normal((count, len(self.errors)))
        return pad(self.errors.new_tensor(draws) @ self.errors, (0, self.width - len(self.errors)))


def curve_terms(points: Tensor) -> Tensor:
    """A polynomial of all columns but the last, and then that column."""
    return polynomial(points[:, :-1], points[:, -1:])


def straightened(points: Tensor, curves: Tensor) -> Tensor:
    """A spread is a mean square less a squared mean, and other coordinates are curved likewise."""
    return curve_terms(points) @ curves


def straightened_error(points: Tensor, error: Tensor, curves: Tensor) -> Tensor:
    """How far an error in the points moves the straightened coordinates."""
    return (straightened(points + error, curves) - straightened(points - error, curves)) / 2
