"""From a fitted model and the agents' own effects to a planned rule."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.behaviour import logging_rule
from mf_scale.control.comparisons import Compared, Comparisons
from mf_scale.control.limits import Limits
from mf_scale.control.model import Modelled
from mf_scale.control.particles import Particles
from mf_scale.control.planning import Detail, Planned, Planner
from mf_scale.control.rule import Outline
from mf_scale.control.search import Search
from mf_scale.data.arrays import to_floats
from mf_scale.ridge.algebra import least_squares
from mf_scale.runtime.progress import Advance
from mf_scale.runtime.sampling import pick_rows

_PROBES, _MINOR, _CLEARLY = 64, 0.15, 0.05


@dataclass(frozen=True, eq=False, kw_only=True)
class Improvement:
    """The `limits` are for a population of the usual size."""

    modelled: Modelled
    comparisons: Comparisons
    compared: Compared
    limits: Limits

    def run(self, advance: Advance) -> Planned:
        features, particles, probes = self.comparisons.features, self._particles, self._probes
        # The halves check the effects on others, so a model without any needs none.
        halves = self.modelled.halves(features) if self.modelled.model.is_coupled else []
        planners = [self._matched(each) for each in (self.modelled, *halves)]
        cap = self.limits.cap(particles.states, particles.shares.numpy())
        search = Search(
            planner=planners[0],
            values=self.comparisons.returns(self.modelled).values() + self._for_others,
            starts=self._starts,
            particles=particles,
            cap=cap,
            seed=self.comparisons.seed,
            advance=advance,
        )
        weights, detail = self._best(search)
        gains = tuple(float(each.gain(weights, probes, particles, cap).mean()) for each in planners)
        slopes = torch.stack([each.slopes(probes, particles)[1].actions for each in planners], 1)
        on_others = least_squares(self._planner.outline(probes), slopes.flatten(1), 1e-3)
        return Planned(
            planner=planners[0],
            weights=weights,
            budget=self.limits.budget,
            gains=gains,
            on_others=on_others.unflatten(1, slopes.shape[1:]).contiguous(),
            detail=detail,
        )

    def _best(self, search: Search) -> tuple[Tensor, Detail | None]:
        """Where the others hardly matter, the own effects rank agents more finely than a search can.

        They take the future to go on as logged, so the search still wins if it takes steps to pay off.
        """
        searched, own, (on_self, on_others) = search.best(), self.compared.effects, search.sizes
        if own is None or on_others >= _MINOR * on_self:
            return searched, None
        shown = least_squares(self.comparisons.features(self._pilot), own(self._pilot), 1e-4).T
        weights = search.planner.logged.clone()
        weights[0] += search.sharpness * shown
        weights[0, :, 0] -= search.sharpness * own.doubts
        weights = search.improved(weights)
        far, near = (
            search.planner.gain(each, self._probes, search.particles, search.cap).mean()
            for each in (searched, weights)
        )
        if far - near > _CLEARLY * near.abs():
            return searched, None
        return weights, Detail(search.sharpness, shown.contiguous())

    @cached_property
    def _planner(self) -> Planner:
        sample, features, data = (
            self.comparisons.sample,
            self.comparisons.features,
            self.comparisons.data,
        )
        outline = Outline.fit(self._starts, features.broad)
        outlines = outline(self._starts)[np.searchsorted(sample.steps, sample.agents.steps)]
        return Planner(
            model=self.modelled.model,
            outline=outline,
            logged=logging_rule(sample.agents, features, outlines, len(data.labels)),
            gamma=self.comparisons.gamma,
            noise=float(np.median(data.states.sizes)) ** -0.5,
        )

    def _matched(self, modelled: Modelled) -> Planner:
        """A planner in that model, once its actions have the effects that comparisons of agents show."""
        planner, own = self._planner, self.compared.effects
        if own is None:
            return replace(planner, model=modelled.model)
        returns = self.comparisons.returns(modelled)
        known = [(returns.worth(returns.values()), own(self._pilot) - own.doubts), *self._indirect]
        worths, effects = map(torch.stack, zip(*known, strict=True))
        usual = planner.outline.applied(planner.logged, self._starts.mean(0, keepdim=True))[0]
        chances = (self.comparisons.features(self._pilot) @ usual.T).softmax(1)
        noise = modelled.sums.without_factors(slice(None))[1]
        if self.compared.leaving is not None:  # The model has no leaving, so its loss is a reward.
            noise.zero_()
        noise[0, 0] += 1e-6
        return replace(planner, model=returns.matched(worths, effects, chances, noise))

    @cached_property
    def _indirect(self) -> list[tuple[Tensor, Tensor]]:
        """The outcome through which an agent's next state matters to others, and the effects on it."""
        comparisons = self.comparisons
        if not (comparisons.gamma and self.modelled.model.is_coupled):
            return []
        returns = comparisons.returns(self.modelled)
        worth = torch.nn.functional.normalize(returns.worth(self._for_others, 0.0), dim=0)
        return [(worth, comparisons.effects_on(returns.of(comparisons.rows, worth))(self._pilot))]

    @cached_property
    def _for_others(self) -> Tensor:
        """What an agent's state is usually worth to the others."""
        return self._planner.slopes(self._probes, self._particles)[1].states.mean(0)

    @cached_property
    def _particles(self) -> Particles:
        return Particles.of(self.comparisons.sample.agents.states, self.comparisons.features)

    @property
    def _pilot(self) -> Tensor:
        return to_floats(self.comparisons.sample.agents.states)

    @property
    def _starts(self) -> Tensor:
        return self.modelled.sums.joint.sum(1)

    @property
    def _probes(self) -> Tensor:
        return self._starts[pick_rows(len(self._starts), _PROBES, self.comparisons.seed)]
