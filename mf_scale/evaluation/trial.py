"""A policy's gain in a trial of its own. That rests on no model, so it shares no model's mistakes."""

import math
from dataclasses import replace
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

_FEWEST_EPISODES, _ENDLESS = 10, 2**31
_LEAST_FOLLOWED, _UNAIDED = 0.5, 0.98  # Shares of the steps.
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
            _Arm.of(*each, policy, like) for each in zip(("first", "second"), logs, strict=True)
        ]
        tried, usual = (arm.followed(policy) for arm in arms)
        if tried <= max(usual, _LEAST_FOLLOWED):
            raise InputError(
                f"the model's actions were taken in {tried:.0%} of the steps of the trial's first log, "
                f"and {usual:.0%} of the second's; give first the episodes that this very model's "
                "controller ran."
            )
        steps = int(min(*(np.median(arm.reaches) for arm in arms), like.horizon or _ENDLESS))
        doubts = [doubt for arm in arms for doubt in arm.doubts(steps)]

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
        gain = own.against(other, like.seed)
        if tried < _UNAIDED and gain.high >= 0:
            overruled = (
                f"The model was overruled in {1 - tried:.0%} of its steps, so the trial does not show "
                "how it does alone. Let its controller take every step."
            )
            gain = replace(gain, doubts=[*gain.doubts, overruled])
        return cls(gain, len(returns), float(errors.std()))

    def doubts_about(self, estimate: Evaluation) -> list[str]:
        """If the trial refutes this `estimate` of its gain, others from that log are suspect too."""
        reach = math.hypot(*(each.high - each.low for each in (self.gain, estimate))) / 2
        is_refuted = self.gain.trusted and abs(self.gain.value - estimate.value) > reach
        return ["The trial contradicts what the earlier log suggests."] * is_refuted


class _Arm(NamedTuple):
    """The `steps` are in time order. Their `episodes` and their `ages` there are counted from 0."""

    name: str
    data: EvaluationData
    steps: Steps
    episodes: np.ndarray
    ages: np.ndarray

    @classmethod
    def of(cls, place: str, log: object, policy: LearnedPolicy, like: EvaluationData) -> "_Arm":
        name = f"the trial's {place} log"
        try:
            data = EvaluationData.of(log, like.config, policy.encoding, policy.levers)
        except InputError as error:
            raise InputError(f"in {name}, {error} A real loss must stay in a trial.") from None
        labels, (order, follows, _) = data.logged.episode, data.timeline
        if labels is None or len(np.unique(labels)) < _FEWEST_EPISODES:
            raise InputError(
                f"{name} needs {_FEWEST_EPISODES} or more labelled episodes; run more, and give the "
                "episode of each step."
            )
        places = np.argsort(labels[order], kind="stable")
        _, firsts, episodes = np.unique(
            labels[order][places], return_index=True, return_inverse=True
        )
        ages = np.arange(len(places)) - firsts[episodes]
        # A gap cuts an episode off. If few rows match the one before, a mismatch is no sign of one.
        gaps = np.cumsum(~follows[places] & (follows.mean() > 0.25))
        is_kept = gaps == gaps[firsts][episodes]
        return cls(
            name, data, data.logged.take(order[places][is_kept]), episodes[is_kept], ages[is_kept]
        )

    @property
    def reaches(self) -> np.ndarray:
        """For how many steps each episode's rewards are known. After an ending, all are."""
        has_ended = np.bincount(self.episodes, self.steps.terminal) > 0
        return np.where(has_ended, _ENDLESS, np.bincount(self.episodes))

    def returns(self, steps: int) -> np.ndarray:
        """An episode that was cut off sooner is credited with the mean of those that went on."""
        gamma, rewards, counts = self.data.gamma, self.steps.reward, np.bincount(self.ages)[:steps]
        means, ends = (
            np.bincount(self.ages, k)[:steps] / counts for k in (rewards, self.steps.terminal)
        )
        rest = np.zeros(len(counts) + 1)
        for age in reversed(range(len(counts))):
            rest[age] = means[age] + gamma * (1 - ends[age]) * rest[age + 1]
        reaches = self.reaches.clip(max=len(counts))
        known = np.bincount(self.episodes, gamma**self.ages * (self.ages < steps) * rewards)
        return known + gamma**reaches * rest[reaches]

    def doubts(self, steps: int) -> list[str]:
        data, reaches = self.data, self.reaches.clip(max=steps).tolist()
        unseen = np.mean([weight_after(each, data.gamma, data.horizon) for each in reaches])
        doubt = (
            f"The episodes of {self.name} stop, or skip a step, with {unseen:.0%} of a value's weight "
            "still to come. Use episodes that run until they end or little is left."
        )
        return data.doubts_of_order + [doubt] * bool(unseen > _MOST_UNCOUNTED)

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
        if allowed is not None:  # The masks of actions that were never taken are not kept.
            allowed &= data.same_actions(greedy.labels).any(axis=1)
        best = np.where(True if allowed is None else allowed, to_numpy(q), -np.inf).argmax(1)
        return float(np.mean((taken >= 0) & ~greedy.actions.are_rivals[taken, best]))
