"""Tries to refute fitted dynamics, by what the order of the logged steps shows."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mf_scale.coverage.softmax import is_uneven
from mf_scale.dynamics.learning.learn import Learned
from mf_scale.dynamics.model.observed import SAMPLE
from mf_scale.dynamics.planning.anchors import AnchorProblem
from mf_scale.dynamics.planning.caution import Habits
from mf_scale.dynamics.planning.quota import NEGLIGIBLE
from mf_scale.embedding.views.polynomials import squashed_polynomial
from mf_scale.evaluation.runs import Run
from mf_scale.evaluation.saving import (
    MOST_BLIND,
    SEES_MORE,
    at_most,
    has_rhythm,
    onward,
    slow_harms,
)
from mf_scale.ridge.algebra import residuals

_FADING = 0.9  # Late errors are mostly noise, so they count for less.
_STEEPENING = 3  # How much faster a slow harm may grow outside the log than within it.
_LEAST_EXPLAINED = 0.1
_UNSEEN, _LEAST_KEPT = 0.5, 1 / 3


class Refutation:
    """In a right model, no action predicts the errors that follow it, or the operator's next choice.

    Args:
        learned: with its rows in time order.
        follows: flags for the rows that follow the one before them.
    """

    def __init__(
        self, learned: Learned, problem: AnchorProblem, follows: Tensor, endless_gamma: float
    ) -> None:
        self._log, self._problem, self._follows = learned.log, problem, follows
        log, operator = learned.log, learned.model.operator
        assert operator is not None
        self._clues, self._operator, self._endless_gamma = learned.clues, operator, endless_gamma
        self._expected = learned.model.dynamics(log.before, log.taken)
        known = squashed_polynomial(log.layout.visible(log.before), 2), operator.chances(log.before)
        roots = 1.0 if log.weights is None else log.weights.sqrt()[:, None]
        surprises = residuals(roots * torch.cat(known, dim=1), roots * log.region)
        self._contrasts = roots * surprises @ torch.linalg.pinv(surprises.T @ surprises, rtol=1e-4)

    def missed(self, values: Tensor, counts: Tensor) -> np.ndarray:
        """Each row's part of what actions go on to add to a policy's value, beyond the dynamics.

        Args:
            values: (M, 1) the policy's, at the anchors.
            counts: (R,) its discounted steps in each region of actions.
        """
        errors = self._errors(values)
        later = onward(errors, self._follows, _FADING * self._problem.gamma) - errors
        return (self._contrasts @ self._changes(counts) * later).numpy()

    @cached_property
    def may_be_confounded(self) -> bool:
        """Without logged chances, even a favourite action may follow a need that no column shows."""
        has_favourite = is_uneven(self._log.region.mean(0, keepdim=True))
        return self._clues.is_deliberate or (has_favourite and self._log.weights is None)

    def harms(self, q: Tensor, values: Tensor, counts: Tensor) -> np.ndarray:
        """The `slow_harms` of a policy with this Q. The other arguments are those of `missed`."""
        now, in_all = map(self._habits.by_region, (self._problem.rewards, q))
        gain = float(self._changes(counts) @ in_all)
        harms = slow_harms(self._log.region, self._follows, now, counts, self._endless_gamma, gain)
        if self.may_be_confounded:
            return harms
        # Random actions measure the start of such a harm, so more of them rule out more of it.
        missed = self.missed(values, counts)
        return at_most(harms, _STEEPENING * max(2 * np.linalg.norm(missed) - missed.sum(), 0))

    def departures(self, run: Run) -> float:
        """The sum of all that a policy seems to win or lose, by choosing otherwise than the operator."""
        changes = run.chances - self._habits.policy[:, :, None]
        return float((run.visits.relu() * (changes * run.q).sum(1).abs()).sum())

    def doubts(self, name: str, counts: Tensor, labels: np.ndarray) -> list[str]:
        """About a policy with these discounted steps in each region of actions."""
        clues, doubts = self._clues, []
        # A favourite action that comes in streaks can hide an operator from the clues.
        is_steered = self.may_be_confounded and has_rhythm(self._log.region, self._follows)
        if clues.knows_more or (
            (clues.is_deliberate or is_steered) and clues.blindness > MOST_BLIND
        ):
            doubts.append(SEES_MORE)
        if (is_dropped := counts / counts.sum() < _LEAST_KEPT * self._owed - NEGLIGIBLE / 2).any():
            label = labels[is_dropped.numpy()].tolist()[0]
            doubts.append(
                f"The log shows the cost of action {label!r} but not its use, and {name} nearly stops "
                "it. It may be useless, or head off a harm, so try some episodes without it."
            )
        return doubts

    def _changes(self, counts: Tensor) -> Tensor:
        return counts - counts.sum() * self._log.region.mean(0)

    @cached_property
    def _habits(self) -> Habits:
        # With a deadline, the problem may have no discount.
        problem = replace(self._problem, gamma=self._endless_gamma)
        return Habits(problem, self._operator, self._log.take(SAMPLE))

    @cached_property
    def _owed(self) -> Tensor:
        """(R,) the shares of the actions whose use the model may have missed."""
        log, clues, habits = self._log, self._clues, self._habits
        unseen = habits.unseen(q := habits.problem.optimal_q(habits.problem.rewards))
        rewards = torch.stack([self._expected.rewards, log.rewards], 1)
        modelled, logged = residuals(log.taken, rewards).var(0)
        if modelled < _LEAST_EXPLAINED * logged:  # Then the whole state may be unseen.
            clues = clues._replace(blindness=1.0)
        return habits.quota(q, clues, 0, 0).owed(habits.sample.before).mean(0) * (unseen > _UNSEEN)

    def _errors(self, values: Tensor) -> Tensor:
        """Those of the Bellman targets."""
        log, (draws, rewards, continues) = self._log, self._expected
        found, expected = (
            self._problem.interpolation(values, each)[:, 0] for each in (log.after, draws.mean(0))
        )
        later = log.continues * found - continues * expected
        errors = log.rewards - rewards + self._problem.gamma * later
        return errors - errors.mean()
