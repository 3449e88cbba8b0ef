"""What a policy would do at each logged population."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mf_scale.coverage.behaviour import FOLDS
from mf_scale.data.labels import Constant
from mf_scale.data.populations import Populations
from mf_scale.data.transitions import Transitions
from mf_scale.embedding.summaries import Summaries
from mf_scale.errors import InputError
from mf_scale.estimators.mffqi import MFFQI
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import LOGGED, as_probabilities, name_of
from mf_scale.fqi.bellman import iterate
from mf_scale.fqi.problem import IterationOptions, Problem
from mf_scale.model.function import KernelFunction
from mf_scale.ridge.prepare import Hyperparameters
from mf_scale.runtime.blocks import clip_offsets, spans
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.options import is_auto
from mf_scale.runtime.sampling import pick_rows

_HARMLESS_OVERLAP = 0.02
_PROBES, _LEAST_AGREEMENT = 1024, 0.6
_AGENTS_AT_ONCE = 2**21


@dataclass(frozen=True, eq=False)
class Choices:
    """For each fold, (populations, A) probabilities of the logged actions.

    A row adds up to less than 1 where the policy takes an action that the log lacks. The logging
    policy has no table. A policy that does not depend on the fold has a single one.
    """

    tables: list[np.ndarray]
    method: str = "fitted Q-evaluation"
    doubts: list[str] = field(default_factory=list)

    def at(self, numbers: np.ndarray, folds: np.ndarray | int) -> np.ndarray:
        result = self.tables[0][numbers]
        for fold, table in enumerate(self.tables[1:], 1):
            result = np.where(np.equal(folds, fold)[..., None], table[numbers], result)
        return result


def choices_of(policy: Any, book: EvaluationData) -> Choices:
    if policy is LOGGED:
        return Choices([])
    if isinstance(policy, Constant):
        row = np.arange(len(book.labels)) == policy._place_in(book.labels)
        return _unmasked(policy, np.broadcast_to(row, (len(book.vectors.sizes), len(row))), book)
    if not isinstance(policy, MFFQI):
        return _unmasked(policy, _of_function(policy, book), book)
    if not set(policy.actions_.tolist()) & set(book.labels.tolist()):
        raise InputError(
            f"the model's actions are {policy.actions_.tolist()}, but the log's are "
            f"{book.labels.tolist()}; give a log with the same labels."
        )
    vectors, (share, rewards) = book.vectors_for(policy), book.recognition(policy)
    if share > _HARMLESS_OVERLAP and rewards is not None:
        return _cross_fitted(policy, vectors, rewards, book)
    table = _greedy(policy._function, policy.actions_, vectors, book)
    if share > _HARMLESS_OVERLAP:
        doubt = (
            "The learned policy was fitted on these populations and actions with other rewards, so "
            "this log may flatter it; evaluate it on data that it has not seen."
        )
        return Choices([table], doubts=[doubt])
    return Choices([table], "fitted Q-evaluation on held-out data")


def _unmasked(policy: Any, table: np.ndarray, book: EvaluationData) -> Choices:
    """Unlike a model, a constant or a function is not held to the masks."""
    if book.allowed is None:
        return Choices([table])
    numbers = np.union1d(book.steps.state, book.steps.next_state[~book.steps.terminal])
    forbidden = (table[numbers] * ~book.allowed[numbers]).sum(axis=1)
    if forbidden.max() < 1e-6:
        return Choices([table])
    share = f"{forbidden.mean():.0%}" if forbidden.mean() >= 0.01 else "under 1%"
    doubt = (
        f"For {share} of the populations, {name_of(policy)} takes an action that is not allowed."
    )
    return Choices([table], doubts=[doubt])


def _refit_options(model: MFFQI, book: EvaluationData) -> dict[str, Any]:
    """The model's settings, less those that only suited the machine that it was fitted on."""
    given = dict(model.settings_)
    if given["backend"] != "torch" or book.budget.device == CPU:
        given["backend"] = "auto"
    if given["solver"] in ("direct", "cg"):
        given |= {"solver": "auto", "centers": "auto"}
    if np.ndim(given["initial_q"]):
        given["initial_q"] = "auto"
    if is_auto(given["tol"]):
        given["tol"] = 1e-2  # Closer than this changes next to no decision.
    return given


def _cross_fitted(
    model: MFFQI, vectors: Summaries, rewards: np.ndarray, book: EvaluationData
) -> Choices:
    """The model has seen this log, so each fold judges a refit that has not seen the fold."""
    given, space = _refit_options(model, book), model._function.space.to(book.budget.device)
    fitted_on, tables, doubts = model._summary["data"]["transitions"], [], []
    shuffled = np.random.default_rng([book.seed, 8]).permutation(book.run.max() + 1)[book.run]
    for fold in range(FOLDS):
        rows = np.flatnonzero(book.fold != fold)
        # With more rows than the model had, a refit would be better than the model.
        steps = replace(book.steps, reward=rewards).take(
            np.sort(rows[np.argsort(shuffled[rows], kind="stable")[:fitted_on]])
        )
        options = IterationOptions.parse(steps, **given)
        engine = book.engine(given, space.projection.width, len(steps))
        problem = Problem(vectors, steps, options, space.paper, engine)
        setting = Hyperparameters(
            replace(space, actions=len(problem.labels)), given["ridge"] * fitted_on / len(steps)
        )
        regression, bellman = (
            problem.regression(setting, given["pessimism"], engine),
            problem.bellman(),
        )
        state = problem.start(bellman)
        if (stopped := iterate(state, bellman, regression, options.iterations, options.tol)) in (
            "diverged",
            "solver failed",
        ):
            doubts = [f"A refit on part of the log broke down ({stopped})."]
        assert state.fit is not None
        tables.append(
            _greedy(
                KernelFunction.of(vectors, regression, state.fit), problem.labels, vectors, book
            )
        )
    rows = pick_rows(len(book.steps), _PROBES, book.seed)
    numbers = book.steps.state[rows]
    own = _greedy(model._function, model.actions_, vectors, book, numbers)[numbers]
    agreement = (Choices(tables).at(numbers, book.fold[rows]) == own).all(axis=1).mean()
    if agreement < _LEAST_AGREEMENT:
        doubts.append(
            f"Refits on parts of the log repeat only {agreement:.0%} of the learned policy's "
            "decisions, so their value may not be its value; evaluate it on data that it has not seen."
        )
    return Choices(tables, "cross-fitted Q-evaluation, as the model has seen this log", doubts)


def _greedy(
    function: KernelFunction,
    labels: np.ndarray,
    vectors: Summaries,
    book: EvaluationData,
    used: np.ndarray | None = None,
) -> np.ndarray:
    is_same = labels.astype(object)[:, None] == book.labels.astype(object)
    table = np.zeros((len(vectors.sizes), len(book.labels)), dtype=bool)
    used = np.union1d(book.steps.state, book.steps.next_state) if used is None else used
    for rows in spans(len(used), 2**14):
        numbers = used[rows]
        values = function.at(function.space.read(vectors, numbers, book.budget)).numpy(force=True)
        if (allowed := book.allowed_of(labels, numbers)) is not None:
            values[~allowed] = -np.inf
        table[numbers] = is_same[values.argmax(axis=1)]
    return table


def _of_function(policy: Any, book: EvaluationData) -> np.ndarray:
    if not isinstance(book.data, Transitions):
        raise InputError(
            "a function needs the agents, which an embedded batch no longer has; give the log itself."
        )
    store = book.data._store
    is_plain = store.schema is None and store.allowed is None and not store.context.size
    is_plain = is_plain and store.sizes.min() == store.sizes.max()
    answers = []
    for _, part in store.parts:
        first = 0
        while first < len(part):
            reach = slice(part.offsets[first], part.offsets[first] + _AGENTS_AT_ONCE)
            count = max(len(clip_offsets(part.offsets, reach)[1]) - 2, 1)
            block: Populations = part[first : (first := first + count)]
            is_dense = is_plain and block.weights is None
            given = block.values.reshape(len(block), -1, block.width) if is_dense else block
            answers.append(as_probabilities(policy(given), len(block), book.labels))
    return np.concatenate(answers)
