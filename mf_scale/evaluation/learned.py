"""A fitted model as a `Policy`. On the log that it was fitted on, it is cross-fitted."""

from dataclasses import replace
from typing import Any

import numpy as np

from mf_scale.config import Config
from mf_scale.coverage.behaviour import FOLDS
from mf_scale.data.arrays import to_numpy
from mf_scale.dynamics.backup import AnchorSystem, prepare_backup
from mf_scale.dynamics.memory import beliefs_along
from mf_scale.dynamics.model.chains import are_first
from mf_scale.dynamics.planning.filtering import Filter
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.base import View
from mf_scale.errors import InputError
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import (
    CROSS_FITTED,
    Choices,
    GetLabels,
    Policy,
    Remembering,
    Table,
)
from mf_scale.fqi.iteration import Stop, fit_q
from mf_scale.fqi.problem import Problem
from mf_scale.fqi.warm_start import newton_targets
from mf_scale.model.encoding import Encoding
from mf_scale.model.function import KernelFunction
from mf_scale.model.spec import Hyperparameters
from mf_scale.policy.greedy import GreedyPolicy, Recalled
from mf_scale.ridge.plan import plan_solver
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU, moved_to
from mf_scale.runtime.options import is_auto
from mf_scale.storage import Tree

_HARMLESS_OVERLAP = 0.02
_STRETCH = 128
_TUNED = ("backup", "view", "outer", "rank", "ridge")


class LearnedPolicy(Policy):
    """`model` is the estimator. The other arguments are what it learned, its settings and summary."""

    name = "the learned policy"
    encoding: Encoding

    def __init__(self, model: Any, greedy: GreedyPolicy, settings: Tree, summary: Tree) -> None:
        self.greedy, self.summary, self._model, self._settings = greedy, summary, model, settings
        maps = greedy.coverage.embedder, greedy.coverage.moment_map
        context = len(greedy.function.spec.view.context_centre)
        self.encoding = Encoding(maps, greedy.schema, greedy.function.names, context)
        self.gamma, self.horizon, self.levers = settings["gamma"], greedy.horizon, greedy.levers
        self.outliers = model.outliers

    def actor(self, labels: GetLabels, rng: np.random.Generator) -> Any:
        return self._model

    def choices(self, data: EvaluationData) -> Choices:
        greedy = self.greedy
        if not data.same_actions(greedy.labels).any():
            raise InputError(
                f"the model's actions are {greedy.actions.region_labels.tolist()}, but the log's are "
                f"{data.actions.region_labels.tolist()}; give a log with the same labels."
            )
        summaries = data.summaries_for(self.encoding)
        choices = self._on_logged_histories(summaries, data)
        if greedy.memory is None:
            return choices
        seen = greedy.function.spec.view.to(CPU).read(summaries, data.steps.state, data.budget)
        own = Remembering(greedy.memory.to(CPU), seen, data.same_actions(greedy.labels))
        return replace(choices, controller=own)

    def q_values(self, data: EvaluationData, numbers: np.ndarray) -> np.ndarray:
        """At those populations of a log that was embedded with the model's maps, without memory."""
        function = self.greedy.function
        points = function.spec.to(data.budget.device).read(data.summaries, numbers, data.budget)
        return function.at(points.to(function.points)).numpy(force=True)

    def _on_logged_histories(self, summaries: Summaries, data: EvaluationData) -> Choices:
        greedy = self.greedy
        steps = self.levers.snapped(data.logged, None)[0] if self.levers else data.logged
        found, has_rewards = greedy.coverage.fingerprint.recognise(summaries, steps)
        overlap = found * self.summary["data"]["transitions"] / len(data.steps)
        if overlap > _HARMLESS_OVERLAP and has_rewards:
            choices = self._cross_fitted(summaries, data)
            return replace(choices, tuned=self._tuned_for(data) if overlap > 0.9 else None)
        first, *later = (Choices([table]) for table in self._tables(summaries, data))
        if overlap <= _HARMLESS_OVERLAP:
            return replace(first, note=" on held-out data", later=later)
        doubt = (
            "The learned policy was fitted on these populations and actions with other rewards, so "
            "this log may flatter it; give the rewards as they were, or data that it has not seen."
        )
        return replace(first, doubts=[doubt], later=later)

    def _tables(self, summaries: Summaries, data: EvaluationData) -> list[Table]:
        greedy, memory = self.greedy, self.greedy.memory
        function = (memory or greedy).function
        return _greedy(function, memory.filter if memory else None, greedy.labels, summaries, data)

    def _tuned_for(self, data: EvaluationData) -> Hyperparameters | None:
        """The model's hyperparameters, if the defaults tuned them on this very log.

        Those that a user chose would make the evaluation miss whatever the model misses.
        """
        spec, counts = self.greedy.function.spec, self.summary["data"]["action_counts"]
        is_default = spec.is_centred and all(is_auto(getattr(self._model, key)) for key in _TUNED)
        asked = data.gamma, data.horizon, data.actions.levers, np.bincount(data.action).tolist()
        if is_default and (self.gamma, self.horizon, self.levers, counts) == asked:
            return Hyperparameters(spec.to(data.budget.device), self._settings["ridge"])
        return None

    def _cross_fitted(self, summaries: Summaries, data: EvaluationData) -> Choices:
        """Each fold is judged by a refit of the model on the other folds."""
        config, greedy, device = self._refit_config(data), self.greedy, data.budget.device
        spec, steps = greedy.function.spec.to(device), data.logged
        fitted_on = self.summary["data"]["transitions"]
        shuffled = np.random.default_rng([data.seed, 8]).permutation(data.run.max() + 1)[data.run]

        def refit(fold: int) -> tuple[list[Table], Stop]:
            """The fit's kernel blocks are freed on return, so only one fold's are held at a time."""
            rows = np.flatnonzero(data.fold != fold)
            # With more rows than the model had, a refit would be better than the model.
            rows = np.sort(rows[np.argsort(shuffled[rows], kind="stable")[:fitted_on]])
            problem = Problem.of(
                steps.take(rows), summaries.allowed, config.iteration, device, self.levers
            )
            ridge = self._settings["ridge"] * fitted_on / len(rows)
            own = replace(spec, actions=len(problem.labels), loadings=problem.loadings)
            chosen = Hyperparameters(own, ridge)
            plan = plan_solver(config.solver, problem.size(spec.view.width))
            originals, pessimism = data.originals[rows], config.pessimism
            system = prepare_backup(problem, summaries, originals, chosen, pessimism, plan)
            fitted = fit_q(system, warm_start=newton_targets)
            tracker = system.plan.filter if isinstance(system, AnchorSystem) else None
            tracker = moved_to(tracker, device)
            function = fitted.function(summaries)
            return _greedy(function, tracker, problem.labels, summaries, data), fitted.stop

        tables, stops = map(list, zip(*map(refit, range(FOLDS)), strict=True))
        failures = [stop for stop in stops if stop in (Stop.DIVERGED, Stop.SOLVER_FAILED)]
        doubts = [f"A refit on part of the log broke down ({stop})." for stop in failures[-1:]]
        wholes = self._tables(summaries, data)
        first, *later = (
            Choices(by_fold, whole=w) for w, *by_fold in zip(wholes, *tables, strict=True)
        )
        return replace(first, note=CROSS_FITTED, doubts=doubts, later=later)

    def _refit_config(self, data: EvaluationData) -> Config:
        """The model's settings, without those that only suited the machine or the log of its fit."""
        given = self._settings | {name: data.config.given[name] for name in ("device", "memory")}
        given["dtype"] = "auto"
        if given["backend"] != "torch" or data.budget.device == CPU:
            given["backend"] = "auto"
        if given["solver"] in ("direct", "cg"):
            given |= {"solver": "auto", "centers": "auto"}
        if np.ndim(given["initial_q"]):
            given["initial_q"] = "auto"
        if is_auto(given["tol"]):
            given["tol"] = 1e-2  # A closer fit changes almost no decision.
        return Config.parse(given)


def _greedy(
    function: KernelFunction,
    tracker: Filter | None,
    labels: np.ndarray,
    summaries: Summaries,
    data: EvaluationData,
) -> list[Table]:
    """One table or, for a function with stages, one for each step of the evaluation."""
    stages, used, is_same = [], data.steps.used(), data.same_actions(labels)
    if tracker:
        beliefs = recall(tracker, function.spec.view, labels, summaries, data).beliefs
        believed = beliefs.new_zeros(len(summaries.sizes), tracker.metric.width)
        for numbers, half in zip(data.ends, beliefs.chunk(2), strict=True):
            believed[numbers] = tracker.points(half)
    if function.stages and data.horizon:
        left = np.minimum(np.arange(data.horizon, 0, -1), len(function.stages.intercepts))
        stages = [slice(each - 1, each) for each in left.tolist()]
    picked = np.zeros((len(stages) or 1, len(summaries.sizes)), np.uint8)
    for rows in spans(len(used), 2**14):
        numbers = used[rows]
        points = (
            believed[numbers] if tracker else function.spec.read(summaries, numbers, data.budget)
        )
        allowed = data.allowed_of(labels, numbers)
        found = function.in_stages(points, stages) if stages else [function.at(points)]
        for own, values in zip(picked, found, strict=True):
            ranked = np.where(True if allowed is None else allowed, to_numpy(values), -np.inf)
            own[numbers] = ranked.argmax(axis=1)
    return [Table(each, is_same, tracker is not None) for each in picked]


def recall(
    tracker: Filter, view: View, labels: np.ndarray, summaries: Summaries, data: EvaluationData
) -> Recalled:
    """The beliefs at each row's state and then at each next state, after the logged steps before."""
    order, numbers, rows = (
        data.timeline.order,
        np.concatenate(data.ends),
        np.arange(len(data.steps)),
    )
    seen = view.read(summaries, numbers, data.budget)
    before, after = (each[order] for each in seen.chunk(2))
    is_first = to_numpy(are_first(before, after, data.steps.terminal[order])) | data.timeline.is_cut
    # Stretches can be filtered side by side.
    is_first |= (rows - np.maximum.accumulate(rows * is_first)) % _STRETCH == 0
    previous = np.tile(rows, 2)
    previous[order] = np.where(is_first, -1, np.roll(order, 1))
    is_same = data.same_actions(labels)
    taken = np.where(is_same.any(axis=0), is_same.argmax(axis=0), -1)[data.action]
    sizes = seen.new_tensor(summaries.sizes[numbers])
    beliefs = beliefs_along(tracker, seen, sizes, previous, np.tile(taken, 2))
    return Recalled(seen, beliefs, previous >= 0)
