"""The simple rule that loses least by a model's Q, where the rule itself would lead."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from mf_scale.data.arrays import to_numpy
from mf_scale.estimators.rule import Clause, Clauses, Rule, RulePolicy, first_allowed, mark_of
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.learned import LearnedPolicy
from mf_scale.evaluation.model_based import ModelEvaluation
from mf_scale.evaluation.policies import Choices
from mf_scale.model.function import KernelFunction
from mf_scale.report.sample import sampled_rows
from mf_scale.report.thresholds import Conditions, Search, relevant
from mf_scale.report.traits import Trait, traits_of

_STAGES, _ROUNDS = 8, 2
_ANYWHERE = 0.25  # The weight of the log as it is. A rule may start from any logged population.
_WORTH_A_THRESHOLD = 0.005  # As a share of the best constant action's regret.


def distil(
    policy: LearnedPolicy, choices: Choices, data: EvaluationData, dynamics: ModelEvaluation | None
) -> RulePolicy:
    """Where the model's `choices` are cross-fitted, so is the rule, which inherits the model's luck."""
    greedy, steps, rows = policy.greedy, data.steps, sampled_rows(data)
    states, is_same = steps.state[rows], data.same_actions(greedy.labels)
    points = greedy.function.spec.read(data.summaries, states, data.budget)
    allowed = data.allowed_of(greedy.labels, states)
    regrets = _Regrets(_values(greedy.function, points, data.gamma), allowed)
    traits = relevant(traits_of(data, states), regrets.filled, data.run[rows])

    def weights_of(actions: np.ndarray) -> np.ndarray:
        even = np.full(len(rows), 1 / len(rows))
        visits = dynamics.time_at(rows, is_same[actions]) if dynamics else even
        return (1 - _ANYWHERE) * visits + _ANYWHERE * even

    search, conditions = _best(traits, regrets, weights_of)
    refits = []
    for table in choices.tables if choices.whole else ():
        shift = np.subtract(table[states], choices.own[states], dtype=float) @ is_same.T
        own = regrets.moved(shift, greedy.actions.are_rivals)
        again = Search(traits, own.filled, search.weights)
        refits.append(own.clauses(again, again.polished(conditions)))
    clauses = regrets.clauses(search, conditions)
    if data.allowed is not None:
        is_barred = is_same @ ~data.allowed[steps.state].all(axis=0)
        clauses = tuple(_with_needed(each, is_barred) for each in clauses)
    rule = Rule(
        clauses=clauses,
        labels=greedy.labels,
        levers=greedy.levers,
        schema=greedy.schema,
        names=greedy.function.names,
        widths=(data.summaries.width, data.summaries.context.shape[1]),
        gamma=data.gamma,
        horizon=data.horizon,
        outliers=policy.outliers,
        fitted_on=mark_of(data.logged) if refits else "",
    )
    return RulePolicy(rule, refits, choices.doubts)


def _best(
    traits: list[Trait], regrets: "_Regrets", weights_of: Callable[[np.ndarray], np.ndarray]
) -> tuple[Search, Conditions]:
    """A rule loses its regret summed along its own runs, so each round adds the last one's runs."""
    weights, found = weights_of(regrets.best), []
    price = _WORTH_A_THRESHOLD * (weights @ regrets.filled).min()
    for _ in range(_ROUNDS):
        search, visited = Search(traits, regrets.filled, weights), []
        for conditions in search.candidates():
            actions = regrets.actions(search, conditions)
            visited.append(own := weights_of(actions))
            loss = own @ regrets.table[np.arange(len(actions)), actions]
            found.append((loss + price * sum(map(len, conditions)), search, conditions))
        weights = (weights + np.mean(visited[1:] or visited, axis=0)) / 2
    _, search, conditions = min(found, key=lambda each: each[0])
    return search, search.plainest(conditions)


def _values(function: KernelFunction, points: Tensor, gamma: float) -> np.ndarray:
    """(n, A) values of Q. A rule knows no deadline, so with one they are averaged over the steps."""
    if not function.stages:
        return to_numpy(function.at(points))
    count = len(function.stages.intercepts)
    spent = (gamma ** np.arange(count)).cumsum()
    left = count - spent.searchsorted(spent[-1] * (np.arange(_STAGES) + 0.5) / _STAGES)
    stages = function.in_stages(points, [slice(each - 1, each) for each in left.tolist()])
    return np.mean([*map(to_numpy, stages)], axis=0)


class _Regrets:
    """What each action loses against the `best` allowed one, as an (n, A) `table`.

    In `filled`, an action that is not allowed has the regret of the usual replacement.
    """

    def __init__(self, values: np.ndarray, allowed: np.ndarray | None) -> None:
        rows, one = np.arange(len(values)), np.zeros(len(values), int)
        self._allowed = np.ones(values.shape, bool) if allowed is None else allowed
        self.best = np.where(self._allowed, values, -np.inf).argmax(axis=1)
        self.table = values[rows, self.best, None] - values
        usual = first_allowed(self._orders(one, 1, np.ones(len(rows))), one, allowed)
        self.filled = np.where(self._allowed, self.table, self.table[rows, usual, None])

    def moved(self, shift: np.ndarray, are_rivals: np.ndarray) -> "_Regrets":
        """Those of a refit, whose choice trades values with the model's. `shift` is 1 and -1 at the two."""
        gaps = np.abs((shift * self.table).sum(axis=1, keepdims=True))
        return _Regrets(gaps * (shift @ ~are_rivals) - self.table, self._allowed)

    def clauses(self, search: Search, conditions: Conditions) -> Clauses:
        orders = self._orders(search.places(conditions), len(conditions), search.weights)
        return tuple(map(Clause, conditions, map(tuple, orders.tolist())))

    def actions(self, search: Search, conditions: Conditions) -> np.ndarray:
        places = search.places(conditions)
        orders = self._orders(places, len(conditions), search.weights)
        return first_allowed(orders, places, self._allowed)

    def _orders(self, places: np.ndarray, count: int, weights: np.ndarray) -> np.ndarray:
        """For each of `count` clauses, the actions by their mean regret where they are allowed."""
        shares = (np.arange(count)[:, None] == places) * weights
        totals = shares @ self._allowed
        means = shares @ (self.table * self._allowed) / np.where(totals > 0, totals, 1)
        return np.lexsort([shares @ self.table, np.where(totals > 0, means, np.inf)])


def _with_needed(clause: Clause, is_barred: np.ndarray) -> Clause:
    """Its actions are needed up to the first that the log always allows."""
    needed = 1 + is_barred[[*clause.actions[:-1]]].cumprod().sum()
    return clause._replace(needed=int(needed))
