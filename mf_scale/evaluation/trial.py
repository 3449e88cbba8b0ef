"""A policy's gain in a trial of its own. That rests on no model, so it shares no model's mistakes."""

from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.arrays import to_numpy
from mf_scale.data.steps import Steps
from mf_scale.envs.collecting import weight_after
from mf_scale.errors import InputError
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.learned import LearnedPolicy
from mf_scale.evaluation.policies import Logged
from mf_scale.evaluation.results import Estimate, Evaluation
from mf_scale.evaluation.returns import horizon_of

_FEWEST_EPISODES = 10
_LEAST_FOLLOWED = 0.5
_MOST_UNCOUNTED = 0.1  # Of a value's weight. A saving now may be paid for in that part.


class Trial(NamedTuple):
    """The `gain` over the logging policy, from so many `episodes` in all.

    `scatter` is the standard deviation of a return, given its episode's first population.
    """

    gain: Evaluation
    episodes: int
    scatter: float

    @classmethod
    def of(cls, policy: LearnedPolicy, logs: Any, like: EvaluationData) -> "Trial":
        """`logs` are the policy's episodes and the logging policy's, to be read `like` that log."""
        if not isinstance(logs, tuple | list) or len(logs) != 2:
            raise InputError(
                "trial needs two logs; give the episodes that the model ran, and then those that "
                "the present policy ran."
            )
        arms = [
            _Arm.of(EvaluationData.of(each, like.config, policy.encoding, policy.levers))
            for each in logs
        ]
        tried, usual = (arm.followed(policy) for arm in arms)
        if tried < max(usual, _LEAST_FOLLOWED):
            raise InputError(
                f"the model's actions were taken in {tried:.0%} of the steps of the trial's first log, "
                f"and {usual:.0%} of the second's; give first the episodes that this very model's "
                "controller ran."
            )
        steps = int(min(*(arm.shortest for arm in arms), like.horizon or np.inf, 2**31))
        doubts = [doubt for arm in arms for doubt in arm.data.doubts]
        if (uncounted := weight_after(steps, like.gamma, like.horizon)) > _MOST_UNCOUNTED:
            doubts.append(
                f"An episode of the trial stops after {steps:,} steps, with {uncounted:.0%} of a "
                "value's weight still to come. Let each run until it ends or little is left."
            )

        # What the model expects of each start was settled before the trial, so it takes out only luck.
        returns = np.concatenate([arm.returns(steps) for arm in arms])
        expected = np.concatenate(
            [policy.q_values(a.data, a.steps.state[a.ages == 0]).max(1) for a in arms]
        )
        in_arm = np.eye(2).repeat([np.sum(arm.ages == 0) for arm in arms], axis=0)
        causes = np.c_[in_arm, (expected - expected.mean()) / (np.abs(expected).max() or 1)]
        weights = np.linalg.pinv(causes, rtol=1e-9)
        errors = returns - causes @ (values := weights @ returns)
        counted, rounding = horizon_of(like.gamma, like.horizon), 1e-9 * np.abs(returns).max()
        own, other = (
            Estimate(
                name,
                float(value),
                shares * errors,
                {},
                "a trial",
                doubts,
                counted,
                rounding=rounding,
            )
            for name, value, shares in zip(
                (policy.name, Logged.name), values, weights, strict=False
            )
        )
        return cls(own.against(other, like.seed), len(returns), float(errors.std()))


class _Arm(NamedTuple):
    """The `steps` are in time order. Their `episodes` and their `ages` there are counted from 0."""

    data: EvaluationData
    steps: Steps
    episodes: np.ndarray
    ages: np.ndarray

    @classmethod
    def of(cls, data: EvaluationData) -> "_Arm":
        labels, order = data.logged.episode, data.timeline.order
        if labels is None or len(np.unique(labels)) < _FEWEST_EPISODES:
            raise InputError(
                f"each log of a trial needs {_FEWEST_EPISODES} or more labelled episodes; run more, "
                "and give the episode of each step."
            )
        order = order[np.argsort(labels[order], kind="stable")]
        _, firsts, episodes = np.unique(labels[order], return_index=True, return_inverse=True)
        return cls(
            data, data.logged.take(order), episodes, np.arange(len(order)) - firsts[episodes]
        )

    @property
    def shortest(self) -> float:
        """The fewest steps of an episode that was cut off."""
        has_ended = np.bincount(self.episodes, self.steps.terminal) > 0
        return float(np.where(has_ended, np.inf, np.bincount(self.episodes)).min())

    def returns(self, steps: int) -> np.ndarray:
        weights = self.data.gamma**self.ages * (self.ages < steps)
        return np.bincount(self.episodes, weights * self.steps.reward)

    def followed(self, policy: LearnedPolicy) -> float:
        """The share of the steps that took the action of the policy's controller, or one much like it."""
        data, numbers, greedy = (
            self.data,
            self.steps.state,
            policy.greedy.to(self.data.budget.device),
        )
        taken = greedy.actions.places(self.steps.labels)[self.steps.action]
        stage = (greedy.horizon - 1 - self.ages).clip(0) if greedy.horizon else None
        seen = greedy.function.spec.view.read(data.summaries, numbers, data.budget)
        if memory := greedy.memory:
            previous = np.where(self.ages > 0, np.arange(len(numbers)) - 1, -1)
            sizes = seen.new_tensor(data.summaries.sizes[numbers])
            q = memory.values(memory.beliefs(seen, sizes, previous, taken), stage)
        else:
            q = greedy.function.at(greedy.function.spec.points(seen), stage)
        allowed = data.allowed_of(greedy.labels, numbers)
        best = np.where(True if allowed is None else allowed, to_numpy(q), -np.inf).argmax(1)
        return float(np.mean((taken >= 0) & ~greedy.actions.are_rivals[taken, best]))
