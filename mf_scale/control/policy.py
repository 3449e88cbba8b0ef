"""A fitted rule, applied to whole populations."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.budget import Cap
from mf_scale.control.draws import draws_within, independent_draws
from mf_scale.control.effects import OwnEffects
from mf_scale.control.features import AgentFeatures
from mf_scale.control.limits import Limits
from mf_scale.control.particles import Particles
from mf_scale.control.planning import Planned
from mf_scale.control.sums import RewardUnits
from mf_scale.coverage.tally import Tally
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

_ROWS = {"cpu": 2**12}
_SHARPNESS = 1000  # Logits for each deviation of the effects, where those alone decide.


@stored()
@dataclass(frozen=True, eq=False)
class AgentPolicy:
    """All that a fitted `MeanFieldControl` keeps.

    Attributes:
        leaving: the reward per step of an agent who has left, or None if leaving does not count.
        effects: None if only steps had rewards.
        planned: None if there is nothing to plan, as each agent's own effects decide.
        tally: by which it recognises its log. A file of format 1 has none.
        dtype: of the features. The whitening magnifies float32's rounding, by up to 0.01 in a chance.
        own_share: the chance that the planned rule decides. Otherwise the logging rule does.
        bisections: for the price.
    """

    features: AgentFeatures
    units: RewardUnits
    gamma: float
    limits: Limits
    leaving: float | None
    effects: OwnEffects | None
    planned: Planned | None
    labels: Labels
    schema: Schema | None
    names: ColumnNames
    tally: Tally | None = None
    # Only a file of format 1 has other values, which keep its answers.
    dtype: torch.dtype = torch.float64
    own_share: float = 1.0
    bisections: int = 32

    def caps(self, populations: Populations) -> Iterator[tuple[slice, Cap, Tensor]]:
        """Each population's rows, its limit, and its agents' shares of it."""
        totals = populations.mean_weights() * populations.sizes
        for total, ends in zip(totals, pairwise(populations.offsets), strict=True):
            _, states, weights = read_states(populations, rows := slice(*ends))
            shares = weights / total
            yield rows, self.limits.for_size(total).cap(states, shares), torch.from_numpy(shares)

    def chances(self, populations: Populations, device: str | torch.device) -> np.ndarray:
        """(agents, A) in float64."""
        return self.capped(self.logits(populations, device), populations)

    def capped(self, logits: Tensor, populations: Populations) -> np.ndarray:
        parts = [
            cap.exactly(logits[None, :, rows], shares[None], self.bisections)[0]
            for rows, cap, shares in self.caps(populations)
        ]
        return torch.cat(parts, dim=1).softmax(0).T.numpy()

    @torch.inference_mode()
    @torch.autocast("cpu", enabled=False)
    def logits(self, populations: Populations, wanted: str | torch.device) -> Tensor:
        """(A, agents) before any limit, from two passes over the agents."""
        device = resolve_device(wanted)
        means = self.means(populations, device)
        own, planned = self.effects, self.planned
        applied = partial(self.applied, populations=populations, device=device)
        if planned is None:
            assert own is not None
            weights = own.weights.clone()
            weights[:, 0] -= own.doubts
            return applied(own.features, weights * _SHARPNESS / (weights[:, 1:].norm() + 1e-4))
        weights = planned.planner.outline.applied(planned.weights, means)
        if own and planned.detail:
            sharpness, shown = planned.detail
            rough = applied(self.features, weights - sharpness * shown)
            return rough + sharpness * applied(own.features, own.weights)
        if self.own_share == 1:
            return applied(self.features, weights)
        usual = planned.planner.outline.applied(planned.planner.logged, means)
        new, logged = applied(self.features, torch.cat([weights, usual], dim=1)).chunk(2)
        return (logged.softmax(0).lerp(new.softmax(0), self.own_share) + 1e-300).log()

    def applied(
        self,
        features: AgentFeatures,
        weights: Tensor,
        populations: Populations,
        device: torch.device,
    ) -> Tensor:
        """(k, agents) from (k, D) weights on their features, or such weights for each population."""
        weights = weights.expand(len(populations), -1, -1)
        found = weights.new_empty(weights.shape[1], len(populations.values))
        weights = (weights @ features.whitening.T).to(device, self._dtype_on(device))
        for owner, rows, raw, _ in self._parts(features, populations, device):
            found[:, rows] = (weights[owner] @ raw.T).cpu()
        return found

    def drawn(
        self, chances: np.ndarray, batches: list[Populations], seed: int | None
    ) -> np.ndarray:
        """A label for each row of the batches' `chances`."""
        rng = np.random.default_rng(None if seed is None else checked_seed(seed))
        if self.limits.budget is None and self.limits.total is None:
            return self.labels[independent_draws(chances, rng)]
        found = [each for batch in batches for each in self.caps(batch)]
        budgets = np.array([cap.budget for _, cap, _ in found])
        sizes = np.array([len(shares) for *_, shares in found])
        costs = np.concatenate([cap.costs.T.expand(len(shares), -1) for _, cap, shares in found])
        weights = np.concatenate([shares for *_, shares in found])
        return self.labels[draws_within(budgets, costs, chances, weights, sizes, rng)]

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
        for owner, _, raw, weights in self._parts(self.features, populations, device):
            sums[owner] += weights @ raw
        if not sums.isfinite().all():
            populations.require_finite("populations")
        return (sums / sums[:, :1]).cpu() @ whitening

    def _dtype_on(self, device: torch.device) -> torch.dtype:
        return self.dtype if float32_products_are_safe(device) else torch.float64

    def _parts(
        self, features: AgentFeatures, populations: Populations, device: torch.device
    ) -> Iterator[tuple[int, slice, Tensor, Tensor]]:
        """Pieces of single populations: their number, rows, raw features and weights."""
        features, dtype = moved_to(features, device), self._dtype_on(device)
        scales = np.ldexp(1.0, np.frexp(populations.mean_weights())[1] - 1)  # These divide exactly.
        for rows in spans(len(populations.values), _ROWS.get(device.type, 2**20)):
            owners, states, given = read_states(populations, rows)
            raw = features.raw(to_floats(states).to(device), dtype)
            weights = torch.from_numpy(given / scales[owners]).to(device, dtype)
            cuts = np.r_[0, np.flatnonzero(np.diff(owners)) + 1, len(owners)].tolist()
            for first, stop in pairwise(cuts):
                own = slice(rows.start + first, rows.start + stop)
                yield owners[first], own, raw[first:stop], weights[first:stop]

    def effect_on_others(self, starts: Tensor, particles: Particles) -> np.ndarray:
        """The part of the gain over the logging rule that the model puts down to effects on others.

        If only steps had rewards, the parts cannot be told apart, and this is the whole gain.
        """
        if self.planned is None or (self.effects and not self.planned.planner.model.is_coupled):
            return np.zeros(len(starts))
        planner, weights = self.planned.planner, self.planned.weights
        limits = self.limits.within(self.planned.budget, None)
        cap = limits.cap(particles.states, particles.shares.numpy())
        gain = planner.gain_through_others if self.effects else planner.gain
        return self.own_share * self.units.scale * gain(weights, starts, particles, cap).numpy()

    @property
    def error(self) -> float:
        """How far the models of the log's two halves put the policy's gain from the whole model's."""
        own, *halves = self.planned.gains if self.planned else [0.0]
        widest = max((abs(each - own) for each in halves), default=0.0)
        return self.own_share * self.units.scale * widest
