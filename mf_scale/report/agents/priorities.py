"""A few groups of agents, in the order in which a policy serves them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.schema import Column
from mf_scale.embedding.agent_sample import column_scales
from mf_scale.evaluation.agents.log import AgentLog
from mf_scale.evaluation.agents.policies import Plan
from mf_scale.report.agents.spending import Spending
from mf_scale.runtime.sampling import pick_rows
from mf_scale.runtime.text import on_one_line

_ROWS, _LEAVES, _DEPTH = 2**15, 6, 3
_WORTH_A_SPLIT = 0.02  # As a share of the variance of the policy's chances.


class Group(NamedTuple):
    """Agents for whom each of some columns is above the first of its `bounds`, up to the second."""

    bounds: dict[int, tuple[float, float]]
    action: int = 0

    def members(self, states: np.ndarray) -> np.ndarray:
        flags = np.ones(len(states), bool)
        for column, (low, high) in self.bounds.items():
            flags &= (states[:, column] > low) & (states[:, column] <= high)
        return flags


@dataclass(frozen=True, eq=False)
class Priorities:
    """The `groups` get their actions in turn, while the budget lasts. The rest get nothing."""

    groups: list[Group]
    spending: Spending

    @classmethod
    def like(cls, chances: np.ndarray, spending: Spending, wanted: np.ndarray) -> "Priorities":
        """From a small tree on a policy's chances at the `wanted` rows. It sees no reward."""
        log, reference = spending.log, spending.reference
        rows = np.flatnonzero(wanted & (spending.allowed.sum(1) > 1))
        if not len(rows := rows[pick_rows(len(rows), _ROWS, log.seed)]):
            return cls([], spending)
        states, own, found = log.rows.states[rows], chances[rows], []
        for group in _leaves(states, own):
            if (members := group.members(states)).any():
                shares = own[members].mean(0)
                action = int(np.where(np.arange(len(shares)) == reference, -1, shares).argmax())
                found.append((1 - shares[reference], group._replace(action=action)))
        result, usual = cls([], spending), 1 - own[:, reference].mean()
        is_binding = spending.spent(chances) > 0.95 * spending.budget
        for share, group in sorted(found, key=lambda each: -each[0]):
            has_room = spending.spent(result.chances()) < 0.95 * spending.budget
            if share > 0.5 or (is_binding and has_room and share > usual / 2):
                result.groups.append(group)
        return result

    def chances(self, weights: np.ndarray | None = None) -> np.ndarray:
        states = self.spending.log.rows.states
        return self.spending.in_turn([(k.members(states), k.action) for k in self.groups], weights)

    def __str__(self) -> str:
        spending, labels = self.spending, self.spending.log.labels.tolist()
        rest = f"gets {labels[spending.reference]!r}."
        if not self.groups:
            return f"Everyone {rest}"
        lines = [
            f"{place}. Give {labels[group.action]!r} {self._said(group)}."
            for place, group in enumerate(self.groups, 1)
        ]
        if not spending.allowed[:, [each.action for each in self.groups]].all():
            lines.append("Skip those who are not eligible.")
        if np.isfinite(spending.budget):
            lines.append(
                "Go down the list until the budget is spent, at random within the last group."
            )
        return "\n".join([*lines, f"Everyone else {rest}"])

    def _said(self, group: Group) -> str:
        words = [_range(self.spending.log, column, *ends) for column, ends in group.bounds.items()]
        return f"if {', and '.join(map(on_one_line, words))}" if words else "to anyone"


def simple_rule(plan: Plan, spending: Spending) -> tuple[str, Plan]:
    """In words, and on the log. Where the policy is cross-fitted, each fold has its refit's rule."""
    assert plan.chances is not None
    folds, everyone = spending.log.folds, np.ones(len(spending.log), bool)
    rule = Priorities.like(plan.chances if plan.whole is None else plan.whole, spending, everyone)
    parts = [(everyone, rule)]
    if plan.whole is not None:
        flags = (folds == fold for fold in np.unique(folds))
        parts = [(each, Priorities.like(plan.chances, spending, each)) for each in flags]

    def chances(weights: np.ndarray | None = None) -> Any:
        return sum(rows[:, None] * each.chances(weights) for rows, each in parts)

    whole = None if plan.whole is None else rule.chances()
    return str(rule), Plan(
        "the simple rule", chances(), whole, chances, None, plan.note, plan.doubts
    )


def _leaves(states: np.ndarray, chances: np.ndarray) -> list[Group]:
    """Thresholds are rounded down, to two digits of their column's spread."""
    from sklearn.tree import DecisionTreeRegressor  # Slow to load.

    centre, scales = np.median(states, axis=0), column_scales(states)
    least = _WORTH_A_SPLIT * chances.var(0).mean() + 1e-12
    model = DecisionTreeRegressor(
        max_depth=_DEPTH, max_leaf_nodes=_LEAVES, min_impurity_decrease=least, random_state=0
    )
    tree = model.fit(((states - centre) / scales).clip(-1e30, 1e30), chances).tree_

    def under(node: int, bounds: dict[int, tuple[float, float]]) -> list[Group]:
        if (column := int(tree.feature[node])) < 0:
            return [Group(bounds)]
        step = 10.0 ** (np.floor(np.log10(scales[column], dtype=float)) - 1)
        exact = centre[column] + scales[column] * tree.threshold[node]
        cut = float(f"{np.floor(exact / step + 1e-3) * step:z.12g}")
        low, high = bounds.get(column, (-np.inf, np.inf))
        return [
            *under(tree.children_left[node], bounds | {column: (low, cut)}),
            *under(tree.children_right[node], bounds | {column: (cut, high)}),
        ]

    return under(0, {})


def _range(log: AgentLog, place: int, low: float, high: float) -> str:
    """Of one of the log's features, in words about the column that it came from."""
    states = log.data.states
    name, schema = [*states.column_names, *states.context_names][place], states.schema
    columns = schema.state + schema.context if schema else ()
    column = next((each for each in columns if name in each.features), Column(name))
    cases = [*(column.levels or [None]), *["missing"] * column.has_missing]
    if case := cases[column.features.index(name)]:
        others = [each for each in cases if each != case]
        opposite = others[0] if len(others) == 1 and others[0] else f"not {case}"
        return f"{column.name} is {case if low >= 0 else opposite}"
    ends = ("above", low), ("at most", high)
    said = " and ".join(f"{side} {end:,.12g}" for side, end in ends if np.isfinite(end))
    if np.isin(log.rows.states[:, place], (0, 1)).all():
        said = str(int(low >= 0))
    return f"{name} is {said}{' or missing' * (column.has_missing and low < column.fill <= high)}"
