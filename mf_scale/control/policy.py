"""A fitted rule, applied to whole populations."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.draws import draws_within, independent_draws
from mf_scale.control.features import AgentFeatures
from mf_scale.control.particles import Particles
from mf_scale.control.planning import Planned, Planner
from mf_scale.control.sums import RewardUnits
from mf_scale.data.agents import read_states
from mf_scale.data.arrays import to_floats
from mf_scale.data.labels import Labels
from mf_scale.data.names import ColumnNames
from mf_scale.data.populations import Populations
from mf_scale.data.schema import Schema
from mf_scale.errors import InputError
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import float32_products_are_safe, moved_to, resolve_device
from mf_scale.runtime.options import checked_seed
from mf_scale.storage.records import stored

_ROWS, _BISECTIONS, _CAUTIOUS_SHARE = {"cpu": 2**12}, 16, 0.1


@stored()
@dataclass(frozen=True, eq=False)
class AgentPolicy:
    """All that a fitted `MeanFieldControl` keeps.

    Attributes:
        dtype: of the features. The whitening magnifies float32's rounding, by up to 0.01 in a chance.
    """

    features: AgentFeatures
    units: RewardUnits
    planned: Planned
    labels: Labels
    schema: Schema | None
    names: ColumnNames
    dtype: torch.dtype = torch.float64

    @property
    def planner(self) -> Planner:
        return self.planned.planner

    @property
    def own_share(self) -> float:
        """The chance that the planned rule decides. Otherwise the logging rule does."""
        return 1.0 if self.planned.variation.has_shares else _CAUTIOUS_SHARE

    @torch.inference_mode()
    @torch.autocast("cpu", enabled=False)
    def chances(self, populations: Populations, wanted: str | torch.device) -> np.ndarray:
        """(agents, A) in float64, from two passes over the agents."""
        planner, whitening, device = self.planner, self.features.whitening, resolve_device(wanted)
        means = self.means(populations, device)
        rules = [self.planned.weights]
        if self.own_share < 1:
            rules.append(planner.logged)
        weights = planner.outline.applied(torch.cat(rules, dim=1), means) @ whitening.T
        weights = weights.to(device, self._dtype_on(device))
        logits = whitening.new_empty(weights.shape[1], len(populations.values))
        for owner, rows, raw, _ in self._parts(populations, device):
            logits[:, rows] = (weights[owner] @ raw.T).cpu()
        if self.own_share < 1:
            own, logged = logits.view(2, len(self.labels), -1).softmax(1)
            logits = (logged.lerp(own, self.own_share) + 1e-300).log()
        if cap := planner.cap:
            shares = torch.from_numpy(_shares(populations))
            for rows in (slice(*ends) for ends in pairwise(populations.offsets)):
                own = logits[None, :, rows]
                prices = cap.prices(own, shares[None, rows], _BISECTIONS)
                logits[:, rows] = cap.charged(own, prices)[0]
        return logits.softmax(0).T.numpy()

    def drawn(
        self, chances: np.ndarray, batches: list[Populations], seed: int | None
    ) -> np.ndarray:
        """A label for each row of the batches' `chances`."""
        rng = np.random.default_rng(None if seed is None else checked_seed(seed))
        if (cap := self.planner.cap) is None:
            return self.labels[independent_draws(chances, rng)]
        sizes = np.concatenate([each.sizes for each in batches])
        shares = np.concatenate(list(map(_shares, batches)))
        return self.labels[draws_within(cap.budget, cap.costs.numpy(), chances, shares, sizes, rng)]

    def means(self, populations: Populations, device: torch.device) -> Tensor:
        """(m, D) the populations' embeddings."""
        width = populations.width + len(populations.context_names)
        if width != self.features.columns:
            raise InputError(
                f"populations has {width} columns with its context, but the model was fitted on "
                f"{self.features.columns}; give the same ones as in training."
            )
        whitening = self.features.whitening
        sums = whitening.new_zeros(len(populations), len(whitening), device=device)
        for owner, _, raw, weights in self._parts(populations, device):
            sums[owner] += weights @ raw
        if not sums.isfinite().all():
            populations.require_finite("populations")
        return (sums / sums[:, :1]).cpu() @ whitening

    def _dtype_on(self, device: torch.device) -> torch.dtype:
        return self.dtype if float32_products_are_safe(device) else torch.float64

    def _parts(
        self, populations: Populations, device: torch.device
    ) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
        """Pieces of single populations: their number, rows, raw features and weights."""
        features, dtype = moved_to(self.features, device), self._dtype_on(device)
        scales = np.ldexp(1.0, np.frexp(populations.mean_weights())[1] - 1)  # These divide exactly.
        for rows in spans(len(populations.values), _ROWS.get(device.type, 2**20)):
            owners, states, given = read_states(populations, rows)
            raw = features.raw(to_floats(states).to(device), dtype)
            weights = torch.from_numpy(given / scales[owners]).to(device, dtype)
            cuts = np.r_[0, np.flatnonzero(np.diff(owners)) + 1, len(owners)].tolist()
            for first, stop in pairwise(cuts):
                own = slice(rows.start + first, rows.start + stop)
                yield owners[first], own, raw[first:stop], weights[first:stop]

    def values(self, starts: Tensor, particles: Particles) -> tuple[np.ndarray, np.ndarray]:
        """The model's returns from some embeddings, under this policy and under the usual logging rule."""
        planner, (origin, scale) = self.planner, self.units
        planned = planner.values(self.planned.weights, starts, particles)
        logged = planner.values(planner.logged, starts, particles)
        own = logged.lerp(planned, self.own_share)
        if planner.cap:
            logged = replace(planner, cap=None).values(planner.logged, starts, particles)
        offset = origin / (1 - planner.gamma)
        return offset + scale * own.numpy(), offset + scale * logged.numpy()

    @property
    def error(self) -> float:
        """How far the models of the log's two halves put the policy's gain from the whole model's."""
        own, *halves = self.planned.gains
        return self.own_share * self.units.scale * max(abs(each - own) for each in halves)


def _shares(populations: Populations) -> np.ndarray:
    """Each agent's share of its population."""
    totals = (populations.mean_weights() * populations.sizes).repeat(populations.sizes)
    return (1 if populations.weights is None else np.asarray(populations.weights)) / totals
