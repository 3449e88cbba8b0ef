"""Estimates of several policies from one log."""

from collections.abc import Sequence

import numpy as np

from mf_scale.embedding.views.latent import LatentView
from mf_scale.evaluation.balancing import BalancingFeatures
from mf_scale.evaluation.data import EvaluationData, plan_without_rows
from mf_scale.evaluation.finite import FiniteEvaluation
from mf_scale.evaluation.fqe import FittedQEvaluation
from mf_scale.evaluation.model_based import ANCHORS, MOST_GAMMA, ModelEvaluation
from mf_scale.evaluation.policies import Choices, Policy
from mf_scale.evaluation.results import NOISE, Estimate, Terms, exceeds
from mf_scale.evaluation.returns import horizon_on, return_weights
from mf_scale.evaluation.support import Support
from mf_scale.fqi.bellman import natural_bounds
from mf_scale.fqi.latent import choose_model
from mf_scale.fqi.tune import tune_q
from mf_scale.model.spec import Hyperparameters
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.progress import Progress

_POLICIES_AT_ONCE = 5  # Each can take 50 MB.
_ENOUGH_STARTS, _ENOUGH_TRANSITIONS = 5, 20
_CLEARLY = 3.5  # A disagreement, in standard deviations.
_MOST_WIDER = 1.5  # Fitted dynamics that are any less sure do not suit the log.
_NOISY = 0.7  # Sampling noise is then half of an estimate's variance.


def estimate_offline(policies: Sequence[Policy], data: EvaluationData) -> list[Estimate]:
    progress = Progress(data.config.progress)
    with progress.stage("decide"):
        chosen = {policy: policy.choices(data) for policy in dict.fromkeys(policies)}
    with progress.stage("evaluate"):
        # The summaries were made with the first model's maps, so only its tuning can apply.
        tuned, view = _tune(data, next((chosen[k].tuned for k in policies if k.encoding), None))
        terms, support = _q_evaluation(list(chosen.values()), data, tuned)
        model = ModelEvaluation(data, view) if view else None
        found = {
            policy: _judge(policy.name, choices, own, model, support, data)
            for (policy, choices), own in zip(chosen.items(), terms, strict=True)
        }
        return [found[each] for each in policies]


def _tune(
    data: EvaluationData, known: Hyperparameters | None
) -> tuple[Hyperparameters, LatentView | None]:
    """The kernel for fitted Q-evaluation, and a view whose dynamics agree with the log, if any does."""
    plan = plan_without_rows(data.config)
    given = data.problem, data.summaries, data.originals, data.config.model, plan, data.seed
    known = known or choose_model(*given).hyperparameters
    if not isinstance(view := known.spec.view, LatentView):
        return known, None
    return tune_q(*given).hyperparameters, view if data.endless_gamma <= MOST_GAMMA else None


def _q_evaluation(
    policies: list[Choices], data: EvaluationData, tuned: Hyperparameters
) -> tuple[list[Terms], Support]:
    numbers, balancing = (data.steps.state, data.steps.next_state), BalancingFeatures(data)
    before, after = (tuned.spec.read(data.summaries, each, data.budget) for each in numbers)
    terms: dict[Choices, Terms] = {}
    for by_action in (True, False):
        if alike := [each for each in policies if bool(each.tables) == by_action]:
            method = FiniteEvaluation if data.horizon else FittedQEvaluation
            fqe = method(data, tuned, balancing, before, after, by_action)
            for span in spans(len(alike), _POLICIES_AT_ONCE):
                terms.update(zip(alike[span], fqe.solve(alike[span]), strict=True))
    return [terms[each] for each in policies], Support(data, balancing, before, after)


def _judge(
    name: str,
    policy: Choices,
    terms: Terms,
    model: ModelEvaluation | None,
    support: Support,
    data: EvaluationData,
) -> Estimate:
    """The fitted dynamics are usually sharper. Fitted Q-evaluation assumes less, and checks them."""
    estimate = _estimate(name, "fitted Q-evaluation" + policy.note, terms, data)
    doubts = _few_transitions(name, terms)
    if data.horizon and not policy.tables and (counted := return_weights(data)).any():
        terms, doubts = Terms(counted * data.rewards, {}, counted, outside=0.0), []
        estimate = _estimate(name, "the logged returns", terms, data)
    elif model and model.can_follow(policy):
        found = model.solve(policy)
        modelled = _estimate(name, "fitted dynamics" + policy.note, found, data)
        # A policy can have finer detail than the anchors resolve.
        is_resolved = np.linalg.norm(found.allowances[ANCHORS]) <= estimate.deviation
        is_sharp = modelled.deviation <= _MOST_WIDER * estimate.deviation
        # Only the dynamics correct for sampling noise.
        is_noisy = np.linalg.norm(estimate.allowances.get(NOISE, 0.0)) > _NOISY * estimate.deviation
        if model.needs_history(policy):
            terms, estimate, doubts = found, modelled, []
        elif is_resolved and (is_sharp or is_noisy):
            terms, (estimate, doubts) = found, _reconciled(modelled, estimate)
    elif model and model.needs_history(policy):
        doubts.append(
            f"Earlier steps matter in this log, but the estimate for {name} could not allow for them."
        )
    doubts = [*data.doubts, *policy.doubts, *support.doubts(name, policy, terms), *doubts]
    if len(data.starts) < _ENOUGH_STARTS:
        doubts.append(
            f"The value is over the first states of only {len(data.starts)} episodes, and may not "
            "hold for others."
        )
    low, high = estimate.bounds
    value = float(np.clip(estimate.value, low, high))
    if abs(value - estimate.value) > 0.01 * (high - low) + estimate.rounding:
        doubts.append(
            f"The estimate for {name} was beyond what the logged rewards could add up to."
        )
    return estimate._replace(value=value, doubts=doubts)


def _estimate(name: str, method: str, terms: Terms, data: EvaluationData) -> Estimate:
    steps, total = data.steps, float(terms.parts.sum())
    value = total + data.units.origin / (1 - data.endless_gamma)
    shares = np.bincount(data.run, terms.parts - total * data.start_weights)
    bounds = natural_bounds(steps.reward, data.endless_gamma, endless=not steps.terminal.any())
    rounding = 1e-9 * abs(total) + 1e-15 * abs(value)
    return Estimate(
        name, value, shares, terms.allowances, method, [], horizon_on(data), bounds, rounding
    )


def _reconciled(modelled: Estimate, direct: Estimate) -> tuple[Estimate, list[str]]:
    """The first, widened by any disagreement that chance does not explain, and a doubt if it is clear."""
    gap = direct.less(modelled)
    doubt = (
        f"Two methods disagree about {modelled.name}: the fitted dynamics give {modelled.value:.4g}, "
        f"and fitted Q-evaluation gives {direct.value:.4g}."
    )
    is_clear = abs(gap.value) > _CLEARLY * gap.deviation
    return modelled._replace(check=gap), [doubt] * is_clear


def _few_transitions(name: str, terms: Terms) -> list[str]:
    effective = terms.visits.sum() ** 2 / (terms.visits @ terms.visits)
    doubt = (
        f"The log is so short, or so unlike what {name} does, that it counts as about "
        f"{max(effective, 1):.0f} transitions."
    )
    return [doubt] * bool(exceeds(_ENOUGH_TRANSITIONS, effective))
