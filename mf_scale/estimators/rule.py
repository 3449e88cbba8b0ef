"""A policy of a few thresholds, which prints as the words that it follows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.actions import ActionSet
from mf_scale.data.labels import Labels
from mf_scale.data.levers import Levers
from mf_scale.data.names import ColumnNames, column_names
from mf_scale.data.populations import Populations
from mf_scale.data.schema import Schema
from mf_scale.data.steps import Steps
from mf_scale.data.store import Store
from mf_scale.errors import InputError
from mf_scale.evaluation.data import EvaluationData
from mf_scale.evaluation.policies import (
    CROSS_FITTED,
    Choices,
    GetLabels,
    Policy,
    Table,
    stands_for_its_model,
)
from mf_scale.model.inputs import as_batches, masks_of
from mf_scale.model.statistics import column_statistics
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.runtime.text import on_one_line
from mf_scale.storage.archive import write_archive
from mf_scale.storage.files import PathLike, require_writable
from mf_scale.storage.records import stored, to_tree
from mf_scale.storage.trees import digest

_ROUNDING = 1e-14  # A mean that equals a threshold on paper must not exceed it by rounding.
_FLATTERED = (
    "The simple rule was made from this log, which may flatter it; take its value from assess, or "
    "evaluate it on data that its model has not seen."
)


@stored()
class Condition(NamedTuple):
    """A column's "mean", "spread" or "share", or a "context" column, against a threshold."""

    statistic: str
    column: int
    is_above: bool
    threshold: float

    def holds(self, values: np.ndarray) -> np.ndarray:
        return (values > self.threshold + _ROUNDING * abs(self.threshold)) == self.is_above


@stored()
class Clause(NamedTuple):
    """Where all the `conditions` hold, take the first of the numbered `actions` that is allowed.

    The log's masks could call for the first `needed` of them.
    """

    conditions: tuple[Condition, ...]
    actions: tuple[int, ...]
    needed: int = 1


Clauses = tuple[Clause, ...]


def mark_of(steps: Steps) -> str:
    return digest({"action": steps.action, "reward": steps.reward})


def first_that_holds(
    clauses: Sequence[Sequence[Condition]], values: Callable[[Condition], np.ndarray], count: int
) -> np.ndarray:
    """For each population, the number of its clause. The last must have no conditions."""
    holds = np.ones((len(clauses), count), bool)
    for flags, conditions in zip(holds, clauses, strict=True):
        for each in conditions:
            flags &= each.holds(values(each))
    return holds.argmax(axis=0)


def first_allowed(orders: np.ndarray, clause: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    """For each population, the first action in its clause's row of `orders` that its mask allows."""
    if allowed is None:
        return orders[clause, 0]
    ranks = orders.argsort(axis=1).astype(np.int16)[clause]
    return np.where(allowed, ranks, orders.shape[1]).argmin(axis=1)


@stored()
@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """Up to three thresholds on a population's traits. `mf.assess(model, data).rule` is one.

    It prints in plain words. A spread is a standard deviation, and agents count by their weights.

    Attributes:
        actions_: as for the model that it came from.

    Example:
        >>> crowd = np.random.default_rng(0).normal(size=(200, 1))
        >>> report.rule.predict([crowd + 2, crowd - 2])  # As mf.assess's example made it.
        array([1, 2])
    """

    clauses: Clauses
    labels: Labels
    levers: Levers | None
    schema: Schema | None
    names: ColumnNames
    widths: tuple[int, ...]  # Of the state and the context.
    gamma: float
    horizon: int | None
    outliers: str
    fitted_on: str = ""  # The `mark_of` a log that would flatter it.

    @cached_property
    def actions(self) -> ActionSet:
        return ActionSet(self.labels, self.levers)

    @property
    def actions_(self) -> np.ndarray:
        return self.actions.for_user(self.labels)

    @property
    def fitted_(self) -> "Rule":
        """Where a simulator looks for a model's levers and schema."""
        return self

    @stands_for_its_model
    @explaining_exhaustion()
    def predict(
        self, populations: Any, context: Any = None, allowed: Any = None, *, steps_left: Any = None
    ) -> np.ndarray:
        """Follow the rule. The arguments are those of `MFFQI.predict`.

        In place of an action that is not allowed, it takes the allowed one that the model rated
        highest under the same conditions. It ignores `steps_left`, and any history.

        Returns:
            An action for each population.
        """
        labels = self.actions.mask_labels if allowed is None else None
        return self.choose(as_batches(populations, self, context, "auto", labels), allowed)

    def choose(self, batches: list[Populations], allowed: Any = None) -> np.ndarray:
        """`predict` for populations whose columns are already matched."""
        masks = masks_of(batches, allowed, self.actions, self.schema)
        return self.actions_[self.numbers(batches, masks, [self.clauses])[0]]

    def numbers(
        self, batches: Iterable[Populations], allowed: np.ndarray | None, lists: list[Clauses]
    ) -> list[np.ndarray]:
        """The numbers of the actions by each of some lists of clauses, from one pass over the agents."""
        places = np.hstack([self._places(batch, lists) for batch in batches])
        orders = (np.array([each.actions for each in clauses]) for clauses in lists)
        return [first_allowed(*each, allowed) for each in zip(orders, places, strict=True)]

    def _places(self, populations: Populations, lists: list[Clauses]) -> np.ndarray:
        count = len(populations)
        context = np.empty((count, 0)) if populations.context is None else populations.context
        found = {"populations": populations.width, "context": context.shape[1]}
        for (name, width), fitted in zip(found.items(), self.widths, strict=True):
            if width != fitted:
                raise InputError(
                    f"{name} has {width} columns, but the rule was made from {fitted}; give the "
                    "same columns as in training, in the same order."
                )
        used = (each for clauses in lists for clause in clauses for each in clause.conditions)
        columns = [*{each.column for each in used if each.statistic != "context"}]
        table = column_statistics(populations, range(count), columns) if columns else np.empty(0)

        def values(each: Condition) -> np.ndarray:
            if each.statistic == "context":
                return context[:, each.column]
            return table[int(each.statistic == "spread"), :, columns.index(each.column)]

        conditions = ([clause.conditions for clause in clauses] for clauses in lists)
        return np.array([first_that_holds(each, values, count) for each in conditions])

    def save(self, path: PathLike) -> None:
        """Write the rule to a small file, which `mf.load` opens."""
        require_writable(path)
        write_archive(path, "Rule", {"fitted": to_tree(self)})

    def __policy__(self) -> "RulePolicy":
        """How `mf.evaluate` sees this rule."""
        return RulePolicy(self)

    def __str__(self) -> str:
        *clauses, last = self.clauses
        lines = [
            f"{'Otherwise, if' if place else 'If'} {self._said(each.conditions)}: {self._done(each)}."
            for place, each in enumerate(clauses)
        ]
        lines.append(f"{'Otherwise' if clauses else 'Always'}: {self._done(last)}.")
        return "\n".join(map(on_one_line, lines))

    __repr__ = __str__

    def _said(self, conditions: Sequence[Condition]) -> str:
        """Two thresholds on one trait share their subject."""
        about: dict[str, list[str]] = {}
        for each in sorted(conditions, key=lambda each: not each.is_above):
            subject, predicate = self._words(each)
            about.setdefault(subject, []).append(predicate)
        return " and ".join(f"{k} is {' and '.join(said)}" for k, said in about.items())

    def _words(self, condition: Condition) -> tuple[str, str]:
        statistic, column, is_above, threshold = condition
        state, context = column_names(self.schema, self.names, (self.widths[0], self.widths[1]))
        side = "above" if is_above else "at most"
        if statistic == "share":
            return f"the share with {state[column]}", f"{side} {100 * threshold:z.13g}%"
        if statistic != "context":
            return f"the {statistic} of {state[column]}", f"{side} {threshold:z,.15g}"
        for each in self.schema.context if self.schema else ():
            meanings = [*map(repr, each.levels or [None]), "missing"]
            flags = dict(zip(each.features, meanings, strict=False))
            if context[column] in flags.keys() - {each.name}:
                return each.name, ("" if is_above else "not ") + flags[context[column]]
        return context[column], f"{side} {threshold:z,.15g}"

    def _done(self, clause: Clause) -> str:
        def shown(label: Any) -> str:
            if not self.levers:
                return repr(label + 0.0 if isinstance(label, float) else label)
            pairs = zip(self.levers.names, label, strict=True)
            return ", ".join(f"{name}={value:z.15g}" for name, value in pairs)

        order = np.array(clause.actions[: clause.needed])
        if self.levers:  # A setting gets no turn if it needs all that an earlier one needs.
            needs = self.levers.needs(self.labels[order])
            order = order[~np.triu(~(needs.T @ ~needs), 1).any(axis=0)]
        return "; if that is not allowed, ".join(map(shown, self.actions_[order].tolist()))


class RulePolicy(Policy):
    """With `refits`, one for each fold, it is cross-fitted. `doubts` are those about its model."""

    name = "the simple rule"

    def __init__(
        self, rule: Rule, refits: Sequence[Clauses] = (), doubts: Sequence[str] = ()
    ) -> None:
        self.rule, self._refits, self._doubts, self.levers = rule, refits, [*doubts], rule.levers
        self.gamma, self.horizon, self.outliers = rule.gamma, rule.horizon, rule.outliers

    def actor(self, labels: GetLabels, rng: np.random.Generator) -> Any:
        return self.rule

    def choices(self, data: EvaluationData) -> Choices:
        rule = self.rule
        if not isinstance(data.source, Store):
            raise InputError(
                "a rule needs the agents, which an embedded batch no longer has; give the log itself."
            )
        if not (is_same := data.same_actions(rule.labels)).any():
            raise InputError(
                f"the rule's actions are {rule.actions.region_labels.tolist()}, but the log's are "
                f"{data.actions.region_labels.tolist()}; give a log with the same labels."
            )
        parts = (as_batches(part, rule, None, "auto")[0] for _, part in data.source.parts)
        allowed = data.allowed_of(rule.labels, np.arange(len(data.source)))
        found = rule.numbers(parts, allowed, [rule.clauses, *self._refits])
        whole, *folds = (Table(each, is_same) for each in found)
        if folds:
            return Choices(folds, CROSS_FITTED, self._doubts, whole=whole)
        flattery = [_FLATTERED] if rule.fitted_on == mark_of(data.logged) else []
        return Choices([whole], doubts=self._doubts + flattery)
