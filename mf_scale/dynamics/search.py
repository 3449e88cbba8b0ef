"""Looks for a latent view whose fitted dynamics agree with the log."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.behaviour import Operator
from mf_scale.dynamics.check import Verdict, check
from mf_scale.dynamics.coordinates import find_coordinates
from mf_scale.dynamics.local_noise import fit_local_noise
from mf_scale.dynamics.model import Dynamics
from mf_scale.dynamics.observed import Observed
from mf_scale.embedding.noise import square_root
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.base import RESOLUTION, context_scaling
from mf_scale.embedding.views.directions import clearest_of
from mf_scale.embedding.views.latent import LatentView
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU

_FEWEST_CLEAR, _MOST_CLEAR, _ROWS_PER_CLEAR = 16, 160, 24
_ROUGHNESS = 0.1  # The cost of the embedding's squared weights, over its total noise.


class Found(NamedTuple):
    view: LatentView
    verdict: Verdict
    sample: Observed
    dynamics: Dynamics

    def has_operator(self) -> bool:
        """Whether the logged actions depend on the coordinates."""
        return Operator.fit(self.sample, self.dynamics.features) is not None


def search(
    summaries: Summaries,
    states: np.ndarray,
    reached: np.ndarray,
    log: Observed,
    gamma: float,
    rank: int | None,
) -> Found | None:
    """The first view that passes the check, or else the last one that failed it.

    The moments are tried alone first, as they extrapolate best. `log` has the rows' actions and
    rewards, and `states` and `reached` the numbers of their populations.
    """
    spaces = [_Space.of(summaries, states, reached, log, each) for each in (False, True)]
    found = None
    for view, clear, roughness in spaces:
        coordinates = find_coordinates(clear, roughness, gamma) if clear.width else None
        if coordinates is None:
            continue
        coordinates = coordinates._replace(curves=coordinates.curves[:, :rank].contiguous())
        sample = coordinates.apply(clear)
        basis, errors = view.basis @ coordinates.basis, square_root(sample.noise).contiguous()
        view = replace(view, basis=basis, curves=coordinates.curves, errors=errors, limit=rank)
        dynamics = Dynamics.rough(sample, len(sample))
        verdict = check(sample, dynamics, spaces[-1].log.before, gamma)
        found = Found(view, verdict, sample, dynamics)
        if verdict.fault is None:
            weights = fit_local_noise(view, summaries, states, clear.before @ coordinates.basis)
            return found._replace(view=replace(view, local_noise=weights))
    return found


def _are_flags(moments: Tensor) -> Tensor:
    """Columns with two values. Their mean square is linear in their mean, so the spread adds nothing."""
    means, squares = (moments - moments.mean(0)).chunk(2, dim=1)
    slopes = (means * squares).sum(0) / means.square().sum(0).clamp_min(1e-300)
    return (squares - slopes * means).std(0) < RESOLUTION


class _Space(NamedTuple):
    """The directions whose variance sampling noise cannot explain, and the log in them."""

    view: LatentView
    log: Observed
    roughness: Tensor

    @classmethod
    def of(
        cls,
        summaries: Summaries,
        states: np.ndarray,
        reached: np.ndarray,
        log: Observed,
        uses_embedding: bool,
    ) -> "_Space":
        moments, context = summaries.read(states, CPU, moments=True)
        own, empty = moments.shape[1], moments[:0]
        width = own + uses_embedding * summaries.embedder.features
        mean, scaling = moments.new_zeros(width), context_scaling(context)
        view = LatentView(mean, empty, *scaling, summaries.width, empty, empty, empty)

        def read(numbers: np.ndarray) -> Tensor:
            return view.centred(*view.averages(summaries, numbers, CPU))

        table = torch.cat([read(states[rows]) for rows in spans(len(states), 512)])
        mean += table[:, :width].mean(0)
        # All the moments together count as much as the embedding, whose length is one.
        scales = table.new_full(table.shape[1:], own**-0.5)
        scales[own:width] = 1
        scales[own // 2 : own] *= ~_are_flags(moments)
        noise = table.new_zeros(len(scales), len(scales))
        noise[:width, :width] = summaries.noise.joint_covariance()[:width, :width]
        shift = table.mean(0)
        variances, directions, signal = clearest_of(
            table.sub_(shift).mul_(scales),
            noise * scales * scales[:, None],
            summaries.noise.draws,
        )
        most = min(max(len(states) // _ROWS_PER_CLEAR, _FEWEST_CLEAR), _MOST_CLEAR)
        clear = slice(int((signal[:most] > 0.01).cumprod(0).sum()))
        directions = directions[:, clear] * variances[clear].rsqrt()
        basis = scales[:, None] * directions
        before = table @ directions + shift[width:] @ basis[width:]
        del table

        after = torch.cat([read(reached[rows]) @ basis for rows in spans(len(reached), 512)])
        log = replace(log, before=before, after=after, noise=basis.T @ noise @ basis)
        weights, total_noise = basis[own:width], noise.diagonal()[own:].sum()
        return cls(replace(view, basis=basis), log, _ROUGHNESS * total_noise * weights.T @ weights)
