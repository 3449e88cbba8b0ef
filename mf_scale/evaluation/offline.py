"""Estimates of several policies from one log."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mf_scale.estimators.mffqi import MFFQI
from mf_scale.evaluation.balancing import BalancingFeatures
from mf_scale.evaluation.choices import Choices, choices_of
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.fqe import FittedQEvaluation, Terms
from mf_scale.evaluation.policies import name_of
from mf_scale.evaluation.results import Estimate
from mf_scale.evaluation.support import Support
from mf_scale.fqi.bellman import natural_bounds
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.progress import Progress

_POLICIES_AT_ONCE = 5  # Each takes 50 MB at the most centres.
_ROUNDING = 1e-9
_ENOUGH_STARTS, _ENOUGH_TRANSITIONS = 5, 20


def judge(policies: Sequence[Any], book: EvaluationData, progress: Progress) -> list[Estimate]:
    model = next((policy for policy in policies if isinstance(policy, MFFQI)), None)
    with progress.stage("decide"):
        distinct = {id(policy): policy for policy in policies}
        chosen = {key: choices_of(policy, book) for key, policy in distinct.items()}
    with progress.stage("evaluate"):
        setting, steps = book.setting(model), book.steps
        before, after = (
            setting.space.read(book.vectors, each, book.budget)
            for each in (steps.state, steps.next_state)
        )
        controls = BalancingFeatures(book)
        terms: dict[int, Terms] = {}
        for by_action in (True, False):
            if keys := [key for key in chosen if bool(chosen[key].tables) == by_action]:
                equations = FittedQEvaluation(book, setting, controls, before, after, by_action)
                for span in spans(len(keys), _POLICIES_AT_ONCE):
                    solved = equations.solve([chosen[key] for key in keys[span]])
                    terms.update(zip(keys[span], solved, strict=True))
        support = Support(book, controls, before, after)
        return [
            _estimate(name_of(each), chosen[id(each)], terms[id(each)], book, support)
            for each in policies
        ]


def _estimate(
    name: str, policy: Choices, terms: Terms, book: EvaluationData, support: Support
) -> Estimate:
    values, weights, errors, unexplored, blur = terms
    value = float(values.mean() + (weights * errors).mean())
    shares = np.bincount(book.run, weights * errors / len(errors)).astype(np.float64)
    shares += np.bincount(book.run[book.starts], values - values.mean(), len(shares)) / len(values)
    doubts = [*book.doubts, *policy.doubts, *support.doubts(name, policy, weights)]
    effective = weights.sum() ** 2 / (weights @ weights)
    if effective < _ENOUGH_TRANSITIONS:
        doubts.append(
            f"The log is so short, or so unlike what {name} does, that it counts as about "
            f"{max(effective, 1):.0f} transitions."
        )
    if len(values) < _ENOUGH_STARTS:
        doubts.append(
            f"The value is over the first states of only {len(values)} episodes, and may not "
            "hold for others."
        )
    rewards = torch.tensor(book.steps.reward, device=CPU)
    low, high = natural_bounds(rewards, book.gamma, endless=not book.steps.terminal.any())
    slack = 0.01 * (high - low) + 1e-6 * max(abs(low), abs(high))
    if not low - slack <= value <= high + slack:
        doubts.append(f"The estimate for {name} is beyond what the logged rewards could add up to.")
    rounding = _ROUNDING * value  # So that exact ties are not called one way or the other.
    basis = "pairs" if policy.tables else "states"
    allowances = {basis: np.append(unexplored, rounding), "blur": blur}
    return Estimate(name, value, shares, allowances, policy.method, doubts)
