"""Estimates of several policies from one log."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from mf_scale.config import Config
from mf_scale.embedding.views.latent import LatentView
from mf_scale.evaluation.balancing import Balancing
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.fqe import FittedQEvaluation
from mf_scale.evaluation.model_based import MOST_GAMMA, ModelEvaluation
from mf_scale.evaluation.policies import Choices, Policy, Remembering
from mf_scale.evaluation.results import Estimate, Terms, exceeds
from mf_scale.evaluation.returns import horizon_on, return_weights
from mf_scale.evaluation.saving import SEES_MORE, Operator
from mf_scale.evaluation.support import Support
from mf_scale.fqi.bellman import natural_bounds
from mf_scale.fqi.tune import tune_q
from mf_scale.model.spec import Hyperparameters
from mf_scale.parallel.job import Job
from mf_scale.ridge.footprint import Size
from mf_scale.route import choose_model, choose_route
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.progress import Progress
from mf_scale.runtime.sampling import pick_rows

_POLICIES_AT_ONCE = 3  # Each can take 100 MB.
_ENOUGH_TRANSITIONS = 20
_PROBES, _LEAST_AGREEMENT = 1024, 0.6
_CLEARLY = 3.5  # A disagreement, in standard deviations.
_MOST_WIDER = 1.5  # Fitted dynamics that are any less sure do not suit the log.


def prepared(
    policies: Sequence[Policy], log: object, outliers: str | None, **options: Any
) -> EvaluationData:
    """The log, as the first model among the policies sees it."""
    if outliers is None:
        outliers = "keep" if any(each.outliers == "keep" for each in policies) else "refuse"
    encoding = next((each.encoding for each in policies if each.encoding), None)
    levers = next((each.levers for each in policies if each.levers), None)
    return EvaluationData.of(log, Config.parse(options | {"outliers": outliers}), encoding, levers)


def estimate_offline(policies: Sequence[Policy], data: EvaluationData) -> list[Estimate]:
    progress = Progress(data.config.progress)
    with progress.stage("decide"):
        chosen = {policy: policy.choices(data) for policy in dict.fromkeys(policies)}
    with progress.stage("evaluate"):
        # The summaries were made with the first model's maps, so only its tuning can apply.
        methods = Methods(data, next((chosen[k].tuned for k in policies if k.encoding), None))
        found = methods.estimates([(policy.name, own) for policy, own in chosen.items()])
        by_policy = dict(zip(chosen, found, strict=True))
        return [by_policy[each] for each in policies]


class Methods:
    """Fitted dynamics and fitted Q-evaluation for one log. `known` spares a new tuning.

    Attributes:
        model: None unless some dynamics agree with the log.
    """

    def __init__(self, data: EvaluationData, known: Hyperparameters | None) -> None:
        given = data.problem, data.summaries, data.originals
        # An evaluation never solves on the whole log at once, so no log is refused for its size.
        route = choose_route(data.config, data.summaries, Size(rows=1), Job(), data.problem)
        self._given = *given, route.model, route.solver, data.seed
        self._data = data
        self._chosen = known or choose_model(data.config, route, *given).hyperparameters
        self.balancing, self.model, view = Balancing(data), None, self._chosen.spec.view
        if isinstance(view, LatentView) and data.endless_gamma <= MOST_GAMMA:
            self.model = ModelEvaluation.of(data, view)

    def estimates(self, policies: Sequence[tuple[str, Choices]]) -> list[Estimate]:
        """Of policies with these names."""
        direct = self._q_evaluation([each for _, each in policies if not self._is_tested(each)])
        return [self._judge(name, each, direct.get(each)) for name, each in policies]

    def _is_tested(self, policy: Choices) -> bool:
        """Successive steps can refute the dynamics. Fitted Q-evaluation would ignore their order."""
        return bool(self.model and self.model.has_runs and self.model.can_follow(policy))

    @cached_property
    def _operator(self) -> Operator | None:
        return Operator.of(self._data, self.balancing)

    @cached_property
    def _tuned(self) -> Hyperparameters:
        """The kernel for fitted Q-evaluation."""
        is_latent = isinstance(self._chosen.spec.view, LatentView)
        return tune_q(*self._given).hyperparameters if is_latent else self._chosen

    @cached_property
    def _points(self) -> list[Tensor]:
        """That kernel's input, before and after each step."""
        return self._read(self._tuned)

    @cached_property
    def _support(self) -> Support:
        if self.model and self.model.has_runs:  # Its interval allows for small gaps.
            return Support(self._data, self.balancing, self._read(self._chosen), tries=3)
        return Support(self._data, self.balancing, self._points, tries=1)

    def _read(self, tuned: Hyperparameters) -> list[Tensor]:
        data = self._data
        return [tuned.spec.read(data.summaries, each, data.budget) for each in data.ends]

    def _q_evaluation(self, policies: list[Choices]) -> dict[Choices, Terms]:
        data, terms = self._data, dict[Choices, Terms]()
        for by_action in (True, False):
            if alike := [each for each in policies if bool(each.tables) == by_action]:
                fqe = FittedQEvaluation(data, self._tuned, self.balancing, self._points, by_action)
                for span in spans(len(alike), _POLICIES_AT_ONCE):
                    terms.update(zip(alike[span], fqe.solve(alike[span]), strict=True))
        return terms

    def _judge(self, name: str, policy: Choices, direct: Terms | None) -> Estimate:
        data = self._data
        terms, estimate = self._best(name, policy, direct)
        doubts = [*data.doubts, *policy.doubts, *self._support.doubts(name, policy, terms)]
        doubts += estimate.doubts + (self.model.doubts(name, policy) if self.model else [])
        if policy.controller and policy.controller.memory.filter.quota:
            doubts += _quota_doubts(name, policy.controller, is_run=direct is None)
        low, high = estimate.bounds
        value = float(np.clip(estimate.value, low, high))
        if abs(value - estimate.value) > 0.01 * (high - low) + estimate.rounding:
            doubts.append(
                f"The estimate for {name} was beyond what the logged rewards could add up to."
            )
        return estimate._replace(value=value, doubts=doubts)

    def _best(self, name: str, policy: Choices, terms: Terms | None) -> tuple[Terms, Estimate]:
        """The fitted dynamics are usually sharper. Fitted Q-evaluation gave any `terms`."""
        data, model, method = self._data, self.model, "fitted dynamics" + policy.note
        if data.horizon and not policy.tables and (counted := return_weights(data)).any():
            terms = Terms(counted * data.rewards, {}, counted, outside=0.0)
            return terms, _estimate(name, "the logged returns", terms, data)
        if terms is None:
            assert model
            found = model.solve(policy)
            modelled, missed = _estimate(name, method, found, data), model.missed(policy)
            check = Estimate(name, missed.sum(), np.bincount(data.run, missed), {}, "", [], "")
            return found, _checked(modelled, check, "their errors after each action suggest")
        doubts = _unsteady(name, policy, data) + _few_transitions(name, terms)
        if policy.tables and (operator := self._operator):
            terms = terms._replace(harms=operator.harms(terms.visits))
            doubts += [SEES_MORE] * (operator.sees_more and not model)
        direct = _estimate(name, "fitted Q-evaluation" + policy.note, terms, data)
        direct = direct._replace(doubts=doubts)
        if model and model.can_follow(policy):
            modelled = _estimate(name, method, found := model.solve(policy), data)
            if modelled.deviation <= _MOST_WIDER * direct.deviation:
                return found, _checked(modelled, direct.less(modelled), "fitted Q-evaluation gives")
        return terms, direct


def _estimate(name: str, method: str, terms: Terms, data: EvaluationData) -> Estimate:
    steps, total = data.steps, float(terms.parts.sum())
    value = total + data.units.origin / (1 - data.endless_gamma)
    shares = np.bincount(data.run, terms.parts - total * data.start_weights)
    bounds = natural_bounds(steps.reward, data.endless_gamma, endless=not steps.terminal.any())
    rounding = 1e-9 * abs(total) + 1e-15 * abs(value)
    found = Estimate(
        name, value, shares, terms.allowances, method, [], horizon_on(data), bounds, rounding
    )
    return found._replace(harms=terms.harms, widening=terms.widening)


def _checked(modelled: Estimate, gap: Estimate, source: str) -> Estimate:
    """Widened by a second estimate's `gap` beyond chance, and doubted if that is clear and large."""
    doubt = (
        f"Two methods disagree about {modelled.name}: the fitted dynamics give {modelled.value:.4g}, "
        f"and {source} {modelled.value + gap.value:.4g}."
    )
    is_clear = abs(gap.value) > max(_CLEARLY * gap.deviation, modelled.deviation)
    return modelled._replace(check=gap, doubts=[doubt] if is_clear else [])


def _quota_doubts(name: str, policy: Remembering, is_run: bool) -> list[str]:
    """A quota shows only in a policy's own runs, and not in what it would do after logged steps."""
    quota = policy.memory.filter.quota
    assert quota
    is_logged = policy.is_same.any(axis=1) @ quota.regions.numpy() > 0
    if is_run and not (quota.of_all + quota.of_meant).numpy()[~is_logged].any():
        return []
    return [
        f"The estimate leaves out the costly actions that {name} keeps up, as this log cannot show them."
    ]


def _unsteady(name: str, policy: Choices, data: EvaluationData) -> list[str]:
    """Fitted Q-evaluation values the refits of a cross-fitted policy, and not the policy itself."""
    if policy.whole is None:
        return []
    rows = pick_rows(len(data.steps), _PROBES, data.seed)
    numbers = data.steps.state[rows]
    refitted, own = policy.at(numbers, data.fold[rows]), policy.own[numbers]
    agreement = 1 - (refitted @ data.actions.are_rivals * own).any(axis=1).mean()
    doubt = (
        f"Refits on parts of the log repeat only {agreement:.0%} of {name}'s decisions, so their "
        "value may not be its value; evaluate it on data that it has not seen."
    )
    return [doubt] if agreement < _LEAST_AGREEMENT else []


def _few_transitions(name: str, terms: Terms) -> list[str]:
    effective = terms.visits.sum() ** 2 / (terms.visits @ terms.visits)
    doubt = (
        f"The log is so short, or so unlike what {name} does, that it counts as about "
        f"{max(effective, 1):.0f} transitions."
    )
    return [doubt] if exceeds(_ENOUGH_TRANSITIONS, effective) else []
