"""From a fitted model and the agents' own effects to a planned rule."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.behaviour import logging_rule
from mf_scale.control.budget import Cap
from mf_scale.control.comparisons import Compared, Comparisons
from mf_scale.control.effects import OwnEffects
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

_PROBES, _CLEARLY = 32, 0.05


@dataclass(frozen=True, eq=False, kw_only=True)
class Improvement:
    """The `limits` are for a population of the usual size."""

    modelled: Modelled
    comparisons: Comparisons
    compared: Compared
    limits: Limits

    def run(self, advance: Advance) -> Planned:
        """A search can exploit the model's errors far from the log, and one step from there cannot.

        So the searched rule must clearly beat that step, also in the model of each half of the log.
        """
        search = Search(
            planner=self._planners[0],
            starts=self._starts,
            particles=self._particles,
            cap=self._cap,
            seed=self.comparisons.seed,
            advance=advance,
        )
        searched = self._planned(search.best())
        if self.compared.effects is None:
            return searched
        step = self._one_step(self.compared.effects, search.sharpnesses)
        margin = min(np.subtract(searched.gains, step.gains))
        # A logging rule that is worse than chance would make any margin look small.
        by_chance = self._value(step.planner, 0 * step.weights) - self._logged_values[0]
        return searched if margin > _CLEARLY * abs(step.gains[0] - max(by_chance, 0)) else step

    def _one_step(self, own: OwnEffects, sharpnesses: list[float]) -> Planned:
        """Tilt the logging rule by each action's effects in the log, as far as that pays."""
        shown = least_squares(self.comparisons.pilot, self._own_effects, 1e-4).T
        planner = self._planners[0]
        tilt = torch.zeros_like(planner.logged)
        tilt[:-1] = self._on_others[:, 0]
        tilt[0] += shown
        tilt[0, :, 0] -= own.doubts
        sharpness = max(sharpnesses, key=lambda k: self._value(planner, planner.logged + k * tilt))
        detail = Detail(sharpness, shown.contiguous())
        return self._planned(planner.logged + sharpness * tilt)._replace(detail=detail)

    def _planned(self, weights: Tensor) -> Planned:
        values = (self._value(each, weights) for each in self._planners)
        return Planned(
            planner=self._planners[0],
            weights=weights,
            budget=self.limits.budget,
            gains=tuple(new - old for new, old in zip(values, self._logged_values, strict=True)),
            on_others=self._on_others,
        )

    def _value(self, planner: Planner, weights: Tensor) -> float:
        return planner.mean_value(weights, self._probes, self._particles, self._cap)

    @cached_property
    def _logged_values(self) -> list[float]:
        return [k.mean_value(k.logged, self._probes, self._particles) for k in self._planners]

    @cached_property
    def _on_others(self) -> Tensor:
        slopes = [each.slopes(self._probes, self._particles)[1].actions for each in self._planners]
        found = least_squares(
            self._planner.outline(self._probes), torch.cat(slopes, 1).flatten(1), 1e-3
        )
        return found.unflatten(1, (len(slopes), *slopes[0].shape[1:])).contiguous()

    @cached_property
    def _planners(self) -> list[Planner]:
        """The log's, then its halves'. Those check the effects on others, if there are any."""
        modelled = self.modelled
        halves = modelled.halves(self.comparisons.features) if modelled.model.is_coupled else []
        return [self._matched(each) for each in (modelled, *halves)]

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
        direct = returns.worth(returns.values()), self._own_effects - own.doubts
        worths, effects = map(torch.stack, zip(direct, *self._indirect, strict=True))
        noise = modelled.sums.without_factors(slice(None))[1]
        if self.compared.leaving is not None:  # The model has no leaving, so its loss is a reward.
            noise.zero_()
        noise[0, 0] += 1e-6
        return replace(planner, model=returns.matched(worths, effects, self._usual_chances, noise))

    @cached_property
    def _own_effects(self) -> Tensor:
        assert self.compared.effects is not None
        return self.compared.effects(self._pilot)

    @cached_property
    def _usual_chances(self) -> Tensor:
        planner = self._planner
        usual = planner.outline.applied(planner.logged, self._starts.mean(0, keepdim=True))[0]
        return (self.comparisons.pilot @ usual.T).softmax(1)

    @cached_property
    def _indirect(self) -> list[tuple[Tensor, Tensor]]:
        """The outcome through which an agent's next state matters to others, and the effects on it."""
        comparisons = self.comparisons
        if not (comparisons.gamma and self.modelled.model.is_coupled):
            return []
        returns = comparisons.returns(self.modelled)
        for_others = self._planner.slopes(self._probes, self._particles)[1].states.mean(0)
        worth = torch.nn.functional.normalize(returns.worth(for_others, 0.0), dim=0)
        return [(worth, comparisons.effects_on(returns.of(comparisons.rows, worth))(self._pilot))]

    @cached_property
    def _particles(self) -> Particles:
        return Particles.of(self.comparisons.sample.agents.states, self.comparisons.features)

    @cached_property
    def _cap(self) -> Cap | None:
        return self.limits.cap(self._particles.states, self._particles.shares.numpy())

    @property
    def _pilot(self) -> Tensor:
        return to_floats(self.comparisons.sample.agents.states)

    @property
    def _starts(self) -> Tensor:
        return self.modelled.sums.joint.sum(1)

    @property
    def _probes(self) -> Tensor:
        return self._starts[pick_rows(len(self._starts), _PROBES, self.comparisons.seed)]
