"""What a policy is expected to lose, from running it in posterior draws of the dynamics."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.coverage.softmax import is_uneven
from mf_scale.dynamics.planning.anchors import AnchorProblem
from mf_scale.ridge.algebra import cubature
from mf_scale.storage.records import stored

AGENTS, EXPLORATION, TRANSITIONS = (
    "more agents per population",
    "more exploration",
    "more transitions",
)


@stored()
class Forecast(NamedTuple):
    """The loss is 0 for the best policy, and 1 for random actions."""

    expected_loss: float
    would_help_most: str
    trust_in_operator: float


@dataclass(frozen=True, eq=False)
class PosteriorDraws:
    """The problems that the log leaves plausible.

    Attributes:
        q: (M, A) the best guess of Q*.
        errors: (M, A, draws) what it may be off by.
        leaves: (M, A) how far each action leads out of the log, from 0 to 1.
        starts: (M,) where runs begin.
    """

    problem: AnchorProblem
    q: Tensor
    errors: Tensor
    leaves: Tensor
    starts: Tensor

    def forecast(self, learned: Tensor, noise: Tensor, logged: Tensor, trust: float) -> Forecast:
        """For the greedy policy of `learned`, which knows the moving columns up to this `noise`.

        `logged` is the logging policy. The loss is the discounted sum of V* - Q* along the runs.
        """
        problem, interpolation = self.problem, self.problem.interpolation
        shifts = pad(cubature(noise), (0, problem.anchors.shape[1] - len(noise)))
        seen = (interpolation(learned, problem.anchors + each) for each in shifts)
        policy = torch.stack(list(map(problem.greedy, seen))).mean(0)
        allowed = problem.allowed.to(learned)
        at_random = (allowed / allowed.sum(2, keepdim=True)).mean(1)

        draws = torch.cat([self.errors, -self.errors], dim=2).unbind(2)
        gaps = (
            torch.stack([problem.best(self.q + each) for each in draws]).mean(0)[:, None] - self.q
        )
        worst = max(float(problem.totals(at_random, gaps[:, :, None], self.starts)), 1e-12)
        costs = torch.stack([gaps / worst, self.leaves, torch.ones_like(gaps)], dim=2)
        in_log, steps_outside, steps = problem.totals(policy, costs, self.starts).tolist()
        # Nothing is known outside the log, so a step there counts as a random one.
        outside = steps_outside / steps
        loss = max(in_log + outside, 0.0)

        from_noise = in_log - float(
            problem.totals(problem.greedy(learned), costs[:, :, :1], self.starts)
        )
        remedy = EXPLORATION if is_uneven(logged) or outside > loss / 2 else TRANSITIONS
        return Forecast(loss, AGENTS if from_noise > loss / 3 else remedy, trust)
