"""Improves a rule by following whole populations through the fitted model, and differentiating.

The derivative of the return by one agent's action is its own gain plus its effect on everyone else.
A population is its embedding. To apply a rule to it, logged agents are weighted so that they have that
embedding.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.control.budget import Cap
from mf_scale.control.model import FlowModel, horizon
from mf_scale.control.particles import Particles
from mf_scale.control.rule import Outline
from mf_scale.storage.records import stored

_SWEEPS, _BISECTIONS = 3, 11


class Step(NamedTuple):
    """One step of m runs, with M particles.

    Attributes:
        seen: (m, D) the embeddings, as the rule saw them.
        logs: (m, A, M) the logarithms of the particles' chances.
        shares: (m, A, M) the share of the population that each is, with each action.
    """

    seen: Tensor
    logs: Tensor
    shares: Tensor
    joint: Tensor
    rewards: Tensor


class Slopes(NamedTuple):
    """Weights on an agent's features: (m, D) for its state's worth, and (m, A, D) with each action."""

    states: Tensor
    actions: Tensor


@stored()
@dataclass(frozen=True, eq=False)
class Planner:
    """A rule is given by its weights. `Outline.applied` says what they mean.

    Attributes:
        logged: the weights of the usual logging rule.
        noise: the deviation of a feature's mean, as the rule will see it.
    """

    model: FlowModel
    outline: Outline
    logged: Tensor
    gamma: float
    noise: float

    def run(
        self,
        weights: Tensor,
        means: Tensor,
        particles: Particles,
        cap: Cap | None = None,
        rng: np.random.Generator | None = None,
        felt: Callable[[int, Tensor], Tensor] = lambda _, joint: joint,
    ) -> Iterator[Step]:
        """With `rng`, the rule sees noise. `felt` is the joint embedding that acts on agents at a step."""
        masses, agents = particles.shares.expand(len(means), -1), particles.agents
        for step in range(horizon(self.gamma)):
            masses = particles.masses(means, masses, _SWEEPS if step else 4 * _SWEEPS)
            seen = masses @ agents
            if rng is not None:
                seen = seen + self.noise * means.new_tensor(rng.normal(size=means.shape))
            logits = self.outline.applied(weights, seen) @ agents.T
            logs = (cap.differentiably(logits, masses, _BISECTIONS) if cap else logits).log_softmax(
                1
            )
            shares = logs.clamp_min(-40).exp() * masses[:, None]  # Subnormal numbers would be slow.
            joint = shares @ agents
            rewards, means = self.model(joint, felt(step, joint))
            yield Step(seen, logs, shares, joint, rewards)

    def value(self, run: Iterable[Step]) -> Tensor:
        """The return from each start."""
        return self.discounted([step.rewards for step in run])

    def mean_value(
        self, weights: Tensor, starts: Tensor, particles: Particles, cap: Cap | None = None
    ) -> float:
        return float(self.value(self.run(weights, starts, particles, cap)).mean())

    def discounted(self, by_step: list[Tensor]) -> Tensor:
        """Their sum, in which the last step stands for all that follow it."""
        discounts = by_step[0].new_tensor(self.gamma ** np.arange(len(by_step)))
        discounts[-1] /= 1 - self.gamma
        return discounts @ torch.stack(by_step)

    def gain(
        self, weights: Tensor, starts: Tensor, particles: Particles, cap: Cap | None
    ) -> Tensor:
        """Over the logging rule."""
        logged = self.value(self.run(self.logged, starts, particles))
        return self.value(self.run(weights, starts, particles, cap)) - logged

    def gain_through_others(
        self, weights: Tensor, starts: Tensor, particles: Particles, cap: Cap | None
    ) -> Tensor:
        """The part of that gain which is lost if agents feel the others as under the logging rule."""
        logged = [step.joint for step in self.run(self.logged, starts, particles)]
        alone = self.run(weights, starts, particles, cap, felt=lambda step, _: logged[step])
        return self.value(self.run(weights, starts, particles, cap)) - self.value(alone)

    def slopes(self, starts: Tensor, particles: Particles) -> tuple[Slopes, Slopes]:
        """For the agent itself and for the others, if all goes on by the logging rule."""

        def slopes_if(felt: Callable[[int, Tensor], Tensor]) -> Slopes:
            means = starts.clone().requires_grad_()
            steps = list(self.run(self.logged, means, particles, felt=felt))
            return Slopes(*torch.autograd.grad(self.value(steps).sum(), [means, steps[0].joint]))

        own, total = slopes_if(lambda _, joint: joint.detach()), slopes_if(lambda _, joint: joint)
        return own, Slopes(total.states - own.states, total.actions - own.actions)


@stored()
class Detail(NamedTuple):
    """A rule also follows the own effects, less the (A, D) part that its features have `shown`."""

    sharpness: float
    shown: Tensor


@stored()
class Planned(NamedTuple):
    """`gains` and `on_others` hold what the fitted model says, and then the models of the log's halves.

    Attributes:
        budget: the mean cost that it was planned for.
        gains: over the logging rule.
        on_others: weights on the `outline`, then on an agent's features, for its effect on the others.
    """

    planner: Planner
    weights: Tensor
    budget: float | None
    gains: tuple[float, ...]
    on_others: Tensor | None = None
    detail: Detail | None = None
