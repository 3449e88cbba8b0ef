"""A random problem: its operator, its logs, and what any policy is truly worth."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import mf_scale as mf
from bench.cache import cached
from bench.random_agents.traits import Traits
from bench.random_agents.world import STARTS, World
from mf_scale.envs.flow import Rule

SOURCES = [Path(__file__).with_name(f"{name}.py") for name in ("traits", "world", "problem")]
_UPDATES, _RATE, _LARGEST_LOGIT = 80, 0.8, 12
_OPERATOR_RUNS = 200  # From each start, if gamma is 0. Longer runs average themselves.


class Truth(NamedTuple):
    """Mean discounted returns per agent, and the optimum's (S, A) mean chances."""

    best: float
    selfish: float
    at_random: float
    operator: float
    chances: np.ndarray


class Problem:
    """Traits that are given replace the seed's own, as in `Problem(3, noise=0.1, steps=40)`."""

    def __init__(self, seed: int, **traits: Any) -> None:
        self.seed, self.traits = seed, Traits.draw(seed)._replace(**traits)
        self.world = World(self.traits, np.random.default_rng([seed, 1]))

    def __str__(self) -> str:
        return str(self.traits)

    @property
    def options(self) -> dict[str, Any]:
        """For `mf.MeanFieldControl`."""
        traits = self.traits
        limit = {"costs": dict(enumerate(traits.costs)), "budget": traits.budget}
        return {"gamma": traits.gamma} | (limit if traits.budget else {})

    def log(self, number: int = 0, *, propensities: bool = False) -> mf.AgentTransitions:
        """Each `number` gives a fresh log of the same operator. Each step has a fresh sample of agents."""
        rng = np.random.default_rng([self.seed, 3, number])
        *columns, chances = self.world.record(self._operator(rng), rng)
        episodes = np.arange(len(chances)) // self.traits.length
        extras = {"propensities": chances} if propensities else {}
        return mf.AgentTransitions(*columns, episodes=episodes, **extras)

    def value(self, model: Any) -> float:
        """That of anything with `actions_` and a `predict_proba` for weighted `Populations`."""
        return self.world.value(model)

    def loss(self, model: Any) -> float:
        return self.loss_of(self.value(model))

    def loss_of(self, value: float) -> float:
        """0 for the optimum and 1 for random actions, both within the budget."""
        return (self.truth.best - value) / (self.truth.best - self.truth.at_random)

    def policy(self, chances: np.ndarray | None = None) -> tuple[Callable, float]:
        """A function from (..., d) agents to (..., A) chances, and its true value.

        `chances` are (S, A), or (A,) for all alike. By default they are the optimum's on average, which
        is a good policy that keeps the budget only on average.
        """
        chances = self.truth.chances if chances is None else chances
        table = torch.tensor(chances).double().expand(self.world.effects.shape)
        value = float(self.world.returns(lambda *_: table).mean())
        return lambda agents: table.numpy()[self.world.cells_of(agents)], value

    @cached_property
    def truth(self) -> Truth:
        return Truth(*cached((self.seed, self.traits), SOURCES, self._find_truth))

    def _find_truth(self) -> tuple:
        world, traits = self.world, self.traits
        # Sharing a budget between a crowded action and others takes longer to settle.
        is_crowded = (traits.coupling, traits.crowd) == ("crowding", "takers")
        is_slow = is_crowded and traits.budget and len(traits.costs) > 2
        best, chances = self.plan(updates=3 * _UPDATES if is_slow else _UPDATES)
        selfish = best if traits.coupling == "none" else self.plan(is_selfish=True)[0]
        repeats = 2 * math.ceil(_OPERATOR_RUNS * (1 - world.gamma) / 2)
        rule = self._operator(np.random.default_rng(0), is_mirrored=True)
        operator = float(world.returns(rule, repeats=repeats).mean())
        return best, selfish, self.policy(world.even.numpy())[1], operator, chances

    def plan(
        self, *, is_selfish: bool = False, updates: int = _UPDATES
    ) -> tuple[float, np.ndarray]:
        """The value of the best chances for each step and start, by Adam, and their mean by state."""
        world, budget = self.world, self.traits.budget
        logits = world.usual.new_zeros(
            world.steps, STARTS, *world.effects.shape, requires_grad=True
        )
        # The share of the budget that is spent has its own logit. A price alone could not lower it.
        spending = world.usual.new_full((world.steps, STARTS), 2, requires_grad=True)
        adam = torch.optim.Adam([logits, spending], _RATE, (0.7, 0.9), 1e-30, maximize=True)
        visits = torch.zeros_like(world.effects)

        def rule(plans: tuple, limits: tuple, step: int, shares: Tensor) -> Tensor:
            chances = world.capped(plans[step], shares, limits[step] if budget else None)
            if not torch.is_grad_enabled():
                visits.add_(world.gamma**step * (shares[:, :, None] * chances).sum(0))
            return chances

        def value() -> Tensor:
            limits = ((budget or 0) * spending.sigmoid()).unbind()
            return world.returns(partial(rule, logits.unbind(), limits), is_selfish).mean()

        for update in range(updates):
            adam.zero_grad()
            adam.param_groups[0]["lr"] = _RATE * min(1, 2 - 2 * update / updates)
            value().backward()
            adam.step()
            for each in logits, spending:
                each.data.clamp_(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        with torch.no_grad():
            return float(value()), (visits / visits.sum(1, keepdim=True)).numpy()

    @cached_property
    def _habits(self) -> Tensor:
        """The operator's usual (S, A) logits."""
        world, rng = self.world, np.random.default_rng([self.seed, 2])
        columns, count = world.columns, len(world.costs)
        effects = world.standardised(world.effects)
        if self.traits.operator == "sensible":
            skill = rng.uniform(0.3, 0.8)
            errors = columns @ torch.from_numpy(rng.normal(size=(columns.shape[1], count)))
            scores = skill * effects + math.sqrt(1 - skill**2) * world.standardised(errors)
        else:
            wrong = ((world.usual * effects[:, 1]) @ columns).abs().argmin()
            scores = columns[:, wrong, None] * torch.from_numpy(rng.choice([-1, 1], count))
        levels = torch.from_numpy(rng.uniform(-1.5, 0.3, count))
        # Or else the price that keeps a small budget would leave a dear action out of the log.
        levels -= math.log(self.traits.budget or 1) * (levels.new_tensor(world.costs) - 1).relu()
        return (levels + rng.uniform(0.5, 1.5) * scores.clamp(-2.5, 2.5)) * (
            torch.arange(count) > 0
        )

    def _operator(self, rng: np.random.Generator, is_mirrored: bool = False) -> Rule:
        """Its habits, with whims that last a few steps. Mirrored ones cancel most of a mean's error."""
        world, traits, whims = self.world, self.traits, torch.zeros(())
        columns = torch.nn.functional.pad(world.columns, (1, 0), value=1.0)
        sizes = [traits.varies != "nothing"] + [0.6 * (traits.varies == "both")] * len(traits.roles)
        columns, count = traits.drift * columns * columns.new_tensor(sizes), len(world.costs)

        def rule(step: int, shares: Tensor) -> Tensor:
            nonlocal whims
            new = torch.from_numpy(rng.normal(size=(len(shares), columns.shape[1], count)))
            if is_mirrored:
                new[len(new) // 2 :] = -new[: len(new) // 2]
            whims = 0.6 * whims + 0.8 * new if step else new
            supply = traits.budget
            if supply and traits.varies != "nothing":
                supply = supply * (1 + 2 * traits.drift * whims[:, 0, 0]).sigmoid()
            logits = self._habits + columns @ whims * (torch.arange(count) > 0)
            return world.capped(logits, shares, supply)

        return rule
