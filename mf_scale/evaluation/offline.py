"""Estimates of several policies from one log."""

from collections.abc import Sequence

import numpy as np

from mf_scale.evaluation.balancing import BalancingFeatures
from mf_scale.evaluation.data import EvaluationData, plan_without_rows
from mf_scale.evaluation.fqe import FittedQEvaluation, Terms
from mf_scale.evaluation.policies import Choices, Policy
from mf_scale.evaluation.results import ROUNDING, Estimate, exceeds
from mf_scale.evaluation.support import Support
from mf_scale.fqi.bellman import natural_bounds
from mf_scale.fqi.problem import Problem
from mf_scale.fqi.tune import tune_q
from mf_scale.model.spec import Hyperparameters
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.progress import Progress

_POLICIES_AT_ONCE = 5  # Each can take 50 MB.
_ENOUGH_STARTS, _ENOUGH_TRANSITIONS = 5, 20


def estimate_offline(policies: Sequence[Policy], data: EvaluationData) -> list[Estimate]:
    progress, steps = Progress(data.config.progress), data.steps
    with progress.stage("decide"):
        chosen = {policy: policy.choices(data) for policy in dict.fromkeys(policies)}
    with progress.stage("evaluate"):
        # The summaries were made with the first model's maps, so only its tuning can apply.
        tuned = next((chosen[each].tuned for each in policies if each.encoding), None)
        tuned = tuned or _tune(data)
        before, after = (
            tuned.spec.read(data.summaries, each, data.budget)
            for each in (steps.state, steps.next_state)
        )
        balancing = BalancingFeatures(data)
        terms: dict[Policy, Terms] = {}
        for by_action in (True, False):
            if alike := [each for each in chosen if bool(chosen[each].tables) == by_action]:
                fqe = FittedQEvaluation(data, tuned, balancing, before, after, by_action)
                for span in spans(len(alike), _POLICIES_AT_ONCE):
                    solved = fqe.solve([chosen[each] for each in alike[span]])
                    terms.update(zip(alike[span], solved, strict=True))
        support = Support(data, balancing, before, after)
        return [_estimate(each.name, chosen[each], terms[each], data, support) for each in policies]


def _tune(data: EvaluationData) -> Hyperparameters:
    config = data.config
    problem = Problem.of(data.steps, data.summaries.allowed, config.iteration, data.budget.device)
    return tune_q(
        problem, data.summaries, data.originals, config.model, plan_without_rows(config), data.seed
    ).hyperparameters


def _estimate(
    name: str, policy: Choices, terms: Terms, data: EvaluationData, support: Support
) -> Estimate:
    values, weights, errors, unexplored, sampling_error = terms
    value = float(values.mean() + (weights * errors).mean())
    shares = np.bincount(data.run, weights * errors / len(errors)).astype(np.float64)
    shares += np.bincount(data.run[data.starts], values - values.mean(), len(shares)) / len(values)
    doubts = [*data.doubts, *policy.doubts, *support.doubts(name, policy, weights)]
    effective = weights.sum() ** 2 / (weights @ weights)
    if exceeds(_ENOUGH_TRANSITIONS, effective):
        doubts.append(
            f"The log is so short, or so unlike what {name} does, that it counts as about "
            f"{max(effective, 1):.0f} transitions."
        )
    if len(values) < _ENOUGH_STARTS:
        doubts.append(
            f"The value is over the first states of only {len(values)} episodes, and may not "
            "hold for others."
        )
    low, high = natural_bounds(data.steps.reward, data.gamma, endless=not data.steps.terminal.any())
    slack = 0.01 * (high - low) + 1e-6 * max(abs(low), abs(high))
    if not low - slack <= value <= high + slack:
        doubts.append(f"The estimate for {name} is beyond what the logged rewards could add up to.")
    rounding = ROUNDING * value  # So that exact ties are not called one way or the other.
    basis = "pairs" if policy.tables else "states"
    allowances = {basis: np.append(unexplored, rounding), "sampling noise": sampling_error}
    return Estimate(name, value, shares, allowances, policy.method, doubts)
