"""A fitted model as a `Policy`. On the log that it was fitted on, it is cross-fitted."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mf_scale.config import Config
from mf_scale.coverage.behaviour import FOLDS
from mf_scale.embedding.summaries import Summaries
from mf_scale.errors import InputError
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import Choices, Policy
from mf_scale.fqi.fitted_backup import prepare_backup
from mf_scale.fqi.iteration import Stop
from mf_scale.fqi.policy import GreedyPolicy
from mf_scale.fqi.problem import Problem
from mf_scale.fqi.two_level import fit_in_two_levels
from mf_scale.model.encoding import Encoding
from mf_scale.model.function import KernelFunction
from mf_scale.model.spec import Hyperparameters
from mf_scale.ridge.plan import plan_solver
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.options import is_auto
from mf_scale.runtime.sampling import pick_rows
from mf_scale.storage import Tree

_HARMLESS_OVERLAP = 0.02
_PROBES, _LEAST_AGREEMENT = 1024, 0.6
_TUNED = ("view", "outer", "rank", "ridge")


class LearnedPolicy(Policy):
    """`model` is the estimator. The other arguments are what it learned, its settings and summary."""

    name = "the learned policy"
    encoding: Encoding

    def __init__(self, model: Any, greedy: GreedyPolicy, settings: Tree, summary: Tree) -> None:
        self.greedy, self.summary, self._model, self._settings = greedy, summary, model, settings
        maps = greedy.coverage.embedder, greedy.coverage.moment_map
        context = len(greedy.function.spec.view.context_centre)
        self.encoding = Encoding(maps, greedy.schema, greedy.function.names, context)
        self.gamma = settings["gamma"]

    def actor(self, labels: Callable[[], np.ndarray], rng: np.random.Generator) -> Any:
        return self._model

    def choices(self, data: EvaluationData) -> Choices:
        greedy = self.greedy
        if not data.same_actions(greedy.labels).any():
            raise InputError(
                f"the model's actions are {greedy.labels.tolist()}, but the log's are "
                f"{data.labels.tolist()}; give a log with the same labels."
            )
        summaries = data.summaries_for(self.encoding)
        found, rewards = greedy.coverage.fingerprint.recognise(summaries, data.steps)
        overlap = found * self.summary["data"]["transitions"] / len(data.steps)
        if overlap > _HARMLESS_OVERLAP and rewards is not None:
            choices = self._cross_fitted(summaries, rewards, data)
            return replace(choices, tuned=self._tuned_for(data) if overlap > 0.9 else None)
        table = _greedy_table(greedy.function, greedy.labels, summaries, data, data.steps.used())
        if overlap <= _HARMLESS_OVERLAP:
            return Choices([table], " on held-out data")
        doubt = (
            "The learned policy was fitted on these populations and actions with other rewards, so "
            "this log may flatter it; evaluate it on data that it has not seen."
        )
        return Choices([table], doubts=[doubt])

    def _tuned_for(self, data: EvaluationData) -> Hyperparameters | None:
        """The model's hyperparameters, if the defaults tuned them on this very log.

        Those that a user chose would make the evaluation miss whatever the model misses.
        """
        spec, counts = self.greedy.function.spec, self.summary["data"]["action_counts"]
        is_default = spec.is_centred and all(is_auto(getattr(self._model, key)) for key in _TUNED)
        if is_default and (self.gamma, counts) == (data.gamma, np.bincount(data.action).tolist()):
            return Hyperparameters(spec.to(data.budget.device), self._settings["ridge"])
        return None

    def _cross_fitted(
        self, summaries: Summaries, rewards: np.ndarray, data: EvaluationData
    ) -> Choices:
        """Each fold is judged by a refit of the model on the other folds."""
        config, greedy, device = self._refit_config(data), self.greedy, data.budget.device
        spec, steps = greedy.function.spec.to(device), replace(data.steps, reward=rewards)
        fitted_on, used = self.summary["data"]["transitions"], steps.used()
        shuffled = np.random.default_rng([data.seed, 8]).permutation(data.run.max() + 1)[data.run]

        def refit(fold: int) -> tuple[np.ndarray, Stop]:
            """The fit's kernel blocks are freed on return, so only one fold's are held at a time."""
            rows = np.flatnonzero(data.fold != fold)
            # With more rows than the model had, a refit would be better than the model.
            rows = np.sort(rows[np.argsort(shuffled[rows], kind="stable")[:fitted_on]])
            problem = Problem.of(steps.take(rows), summaries.allowed, config.iteration, device)
            ridge = self._settings["ridge"] * fitted_on / len(rows)
            chosen = Hyperparameters(replace(spec, actions=len(problem.labels)), ridge)
            plan = plan_solver(config.solver, problem.size(spec.view.width))
            originals, pessimism = data.originals[rows], config.model.pessimism
            fitted = fit_in_two_levels(
                prepare_backup(problem, summaries, originals, chosen, pessimism, plan)
            )
            function = fitted.function(summaries)
            return _greedy_table(function, problem.labels, summaries, data, used), fitted.stop

        tables, stops = map(list, zip(*map(refit, range(FOLDS)), strict=True))
        failures = [stop for stop in stops if stop in (Stop.DIVERGED, Stop.SOLVER_FAILED)]
        doubts = [f"A refit on part of the log broke down ({stop})." for stop in failures[-1:]]
        rows = pick_rows(len(data.steps), _PROBES, data.seed)
        numbers = data.steps.state[rows]
        own = _greedy_table(greedy.function, greedy.labels, summaries, data, used)
        agreement = (
            (Choices(tables).at(numbers, data.fold[rows]) == own[numbers]).all(axis=1).mean()
        )
        if agreement < _LEAST_AGREEMENT:
            doubts.append(
                f"Refits on parts of the log repeat only {agreement:.0%} of the learned policy's "
                "decisions, so their value may not be its value; evaluate it on data that it has not seen."
            )
        return Choices(tables, ", cross-fitted as the model has seen this log", doubts, whole=own)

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


def _greedy_table(
    function: KernelFunction,
    labels: np.ndarray,
    summaries: Summaries,
    data: EvaluationData,
    used: np.ndarray,
) -> np.ndarray:
    """A table for `Choices`, with the rows `used` filled in."""
    table = np.zeros((len(summaries.sizes), len(data.labels)), bool)
    is_same = data.same_actions(labels)
    for rows in spans(len(used), 2**14):
        numbers = used[rows]
        values = function.at(function.spec.read(summaries, numbers, data.budget)).numpy(force=True)
        if (allowed := data.allowed_of(labels, numbers)) is not None:
            values[~allowed] = -np.inf
        table[numbers] = is_same[values.argmax(axis=1)]
    return table
