"""Looks for a latent view whose fitted dynamics agree with the log."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.dynamics.model.behaviour import LoggingPolicy
from mf_scale.dynamics.model.features import Features
from mf_scale.dynamics.model.local_noise import fit_local_noise
from mf_scale.dynamics.model.observed import Layout, Observed
from mf_scale.dynamics.model.regressions import Dynamics
from mf_scale.dynamics.view.check import Verdict, check
from mf_scale.dynamics.view.context import are_steered, fit_effects
from mf_scale.dynamics.view.coordinates import Coordinates, find_coordinates
from mf_scale.dynamics.view.screening import Surroundings, relevant_columns
from mf_scale.embedding.maps.fourier import FourierEmbedder
from mf_scale.embedding.maps.moments import means_and_spreads
from mf_scale.embedding.noise import square_root
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.base import RESOLUTION, context_scaling
from mf_scale.embedding.views.directions import clearest_of
from mf_scale.embedding.views.latent import LatentView
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU

_FEWEST_CLEAR, _MOST_CLEAR, _ROWS_PER_CLEAR = 16, 160, 24
_DRIFTING = 2  # A variance, over that of sampling noise.
_LEAST_FOLLOWED = 0.03
_ROUGHNESS = 0.1  # The cost of the embedding's squared weights, over its total noise.


class Found(NamedTuple):
    view: LatentView
    verdict: Verdict
    sample: Observed
    has_runs: bool

    @property
    def is_tolerable(self) -> bool:
        """The logged transitions mislead too after an operator, and have no memory to use runs."""
        lenient = self.verdict._replace(missed=self.verdict.missed / 2)
        if self.has_runs:
            return lenient._replace(followed=0, bias=0).is_tolerable
        return self.verdict.is_tolerable or (lenient.is_tolerable and self.has_operator())

    def has_operator(self) -> bool:
        """Whether the logged actions depend on the coordinates."""
        region = self.sample.region
        chances = LoggingPolicy.fit(self.sample).chances(self.sample.before)
        return bool((region - chances).var(0).sum() < (1 - _LEAST_FOLLOWED) * region.var(0).sum())


def search(
    summaries: Summaries,
    states: np.ndarray,
    reached: np.ndarray,
    log: Observed,
    around: Surroundings,
    gamma: float,
    rank: int | None,
) -> Found | None:
    """The first view that passes the check, or else the one that fails it least.

    The relevant columns' moments are tried alone first, as they extrapolate best. `log` has the rows'
    actions and rewards, and `states` and `reached` the numbers of their populations.
    """
    (before, context), (after, following) = (
        summaries.read(each, CPU, moments=True) for each in (states, reached)
    )
    none, scaling = before[:0], context_scaling(context)
    blank = LatentView(none[:, 0], none, *scaling, summaries.width, none, none, none)
    contexts = [blank.with_context(each[:, :0], each) for each in (context, following)]
    moments = replace(log, before=means_and_spreads(before), after=means_and_spreads(after))
    relevant = relevant_columns(moments, contexts[0], around)
    drifts = moments.before.var(0) > _DRIFTING * summaries.noise.moments.cpu() + RESOLUTION
    drifts = drifts.view(2, -1).any(0) & ~relevant

    source = _Source(summaries, states, reached, log, blank)
    steered = context.new_zeros(context.shape[1])
    plain = source.space(relevant, steered, uses_embedding=False)
    if len(steered):
        earlier = torch.from_numpy(summaries.context[around.populations.ravel()])
        earlier = blank.with_context(earlier[:, :0], earlier).unflatten(0, (len(log), -1))
        actions = around.actions[:, 1:].where(torch.from_numpy(around.populations >= 0), -1)
        steered = are_steered(plain.log, contexts[0], contexts[1], earlier, actions).to(steered)
    if steered.any():
        plain = source.space(relevant, steered, uses_embedding=False)
    embedded = source.space(~drifts, steered, uses_embedding=True)
    has_runs, tried = bool((around.populations[:, 0] >= 0).mean() > 0.5), list[Found]()

    def candidates() -> Iterator[tuple[_Space, Coordinates]]:
        for each in (plain, embedded):
            if each.log.width and (found := find_coordinates(each.log, each.roughness, gamma)):
                yield each, found
        if has_runs and not tried and plain.log.width:
            # The state is then a hidden cause, and the clearest direction is the best look at it.
            yield plain, Coordinates.first_of(plain.log)

    for (view, clear, _), coordinates in candidates():
        coordinates = coordinates._replace(curves=coordinates.curves[:, :rank].contiguous())
        sample = coordinates.apply(clear)
        basis, errors = view.basis @ coordinates.basis, square_root(sample.noise).contiguous()
        view = replace(view, basis=basis, curves=coordinates.curves, errors=errors, limit=rank)
        weights = fit_local_noise(view, summaries, states, clear.before @ coordinates.basis)
        view, seen = replace(view, local_noise=weights), sample.width
        sample = replace(sample, layout=Layout(seen))
        if not steered.all() and (effects := fit_effects(sample, *contexts)):
            view = replace(view, bumps=effects.quadratics, effects=effects.weights)
            before, after = (
                torch.cat([own, effects(context)], dim=1)
                for own, context in zip((sample.before, sample.after), contexts, strict=True)
            )
            sample = replace(
                sample, before=before, after=after, layout=Layout(seen, context=view.width - seen)
            )
        dynamics = Dynamics.rough(sample, Features.fit(sample, len(sample)))
        verdict = check(sample, dynamics, embedded.log.before, gamma)
        tried.append(Found(view, verdict, sample, has_runs))
        if tried[-1].verdict.fault is None:
            break
    return min(tried, key=lambda each: each.verdict.excess, default=None)


def _are_flags(moments: Tensor) -> Tensor:
    """Columns with two values. Their mean square is linear in their mean, so the spread adds nothing."""
    means, squares = (moments - moments.mean(0)).chunk(2, dim=1)
    slopes = (means * squares).sum(0) / means.square().sum(0).clamp_min(1e-300)
    return (squares - slopes * means).std(0) < RESOLUTION


class _Space(NamedTuple):
    """The directions whose variance sampling noise cannot explain, or else the clearest one."""

    view: LatentView
    log: Observed
    roughness: Tensor


class _Source(NamedTuple):
    """The arguments of `search`, and a view that so far only scales the context."""

    summaries: Summaries
    states: np.ndarray
    reached: np.ndarray
    log: Observed
    blank: LatentView

    def space(self, columns: Tensor, steered: Tensor, uses_embedding: bool) -> _Space:
        """Flags choose the agents' `columns`, and the context's that count as part of the population."""
        summaries, states, reached, log, blank = self
        moments = summaries.read(states, CPU, moments=True)[0]
        own = moments.shape[1]
        width = own + summaries.embedder.features if uses_embedding else own
        view = replace(blank, mean=(mean := moments.new_zeros(width)))

        def read(numbers: np.ndarray) -> Tensor:
            return view.centred(*view.averages(summaries, numbers, CPU))

        table = torch.cat([read(states[rows]) for rows in spans(len(states), 512)])
        mean += table[:, :width].mean(0)
        # All the moments together count as much as the embedding, whose length is one.
        scales = table.new_full(table.shape[1:], max(2 * int(columns.sum()), 1) ** -0.5)
        scales[:own] *= columns.repeat(2)
        if uses_embedding:
            assert isinstance(summaries.embedder, FourierEmbedder)
            is_clean = (summaries.embedder.frequencies[~columns] == 0).all(0)
            scales[own:width] = (is_clean | ~is_clean.any()).repeat(2)
        scales[width:] *= steered
        scales[own // 2 : own] *= ~_are_flags(moments)
        noise = table.new_zeros(len(scales), len(scales))
        noise[:width, :width] = summaries.noise.joint_covariance()[:width, :width]
        shift = table.mean(0)
        used = scales > 0
        used[0] = True
        table = table.sub_(shift).mul_(scales)
        variances, found, signal = clearest_of(
            table[:, used], (noise * scales * scales[:, None])[used][:, used], summaries.noise.draws
        )
        directions = found.new_zeros(len(scales), len(found)).index_put_((used,), found)
        most = min(max(len(states) // _ROWS_PER_CLEAR, _FEWEST_CLEAR), _MOST_CLEAR)
        fewest = 1 if variances[0] > 0.5 else 0
        clear = slice(max(int((signal[:most] > 0.01).cumprod(0).sum()), fewest))
        directions = directions[:, clear] * variances[clear].rsqrt()
        basis = scales[:, None] * directions
        before = table @ directions + shift[width:] @ basis[width:]
        del table

        after = torch.cat([read(reached[rows]) @ basis for rows in spans(len(reached), 512)])
        log = replace(log, before=before, after=after, noise=basis.T @ noise @ basis)
        weights, total_noise = basis[own:width], noise.diagonal()[own:].sum()
        roughness = _ROUGHNESS * total_noise * weights.T @ weights
        return _Space(replace(view, basis=basis), log, roughness)
