"""Costs, budgets and eligibility, as users state them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import torch

from mf_scale.control.budget import Cap
from mf_scale.data.labels import plain_action
from mf_scale.errors import InputError
from mf_scale.runtime.text import folded
from mf_scale.storage.records import stored

_NOTHING = re.compile(r"(no|none|nothing|false|control|placebo|untreated)(?![a-z])", re.IGNORECASE)


@stored()
@dataclass(frozen=True)
class Column:
    """A place among an agent's columns, and that of the flag for its missing cells."""

    name: str
    place: int
    missing: int | None

    @classmethod
    def named(cls, option: str, name: Any, names: list[str]) -> "Column":
        """A column of yes and no stands for its yes."""
        known = [folded(each) for each in names]
        wanted = [folded(f"{name}{end}") for end in ("", "=yes", "=y", "=true", "=t")]
        if not (places := [known.index(each) for each in wanted if each in known]):
            raise InputError(
                f"{option} names {name!r}, which is not among the agents' columns; add it to the "
                f"state, or give one of {names}."
            )
        place = names.index(name) if name in names else places[0]
        flag = f"{names[place].partition('=')[0]} is missing"
        return cls(names[place], place, names.index(flag) if flag in names else None)

    def of(self, states: np.ndarray) -> np.ndarray:
        if self.missing is not None and states[:, self.missing].any():
            raise InputError(
                f"{self.name!r} is missing for some agents, and it says what they cost or who is "
                "eligible; fill it in."
            )
        return states[:, self.place].astype(np.float64)

    def flags(self, states: np.ndarray) -> np.ndarray:
        if not (is_flag := np.isin(values := self.of(states), (0, 1))).all():
            raise InputError(
                f"eligible names {self.name!r}, which holds {values[is_flag.argmin()]:g}; give a "
                "column of true and false, or of 1 and 0."
            )
        return values == 1


@stored()
@dataclass(frozen=True)
class Limits:
    """For each action, its cost and who is eligible. `budget` limits the mean cost, or `total` the sum."""

    costs: list[float | Column]
    eligible: list[Column | None]
    budget: float | None = None
    total: float | None = None

    @classmethod
    def parse(cls, costs: Any, eligible: Any, labels: np.ndarray, names: list[str]) -> "Limits":
        """Without a budget. A single `eligible` column is for all actions but the cheapest."""
        priced = [
            Column.named("costs", each, names) if isinstance(each, str) else _finite("costs", each)
            for each in _by_action("costs", {} if costs is None else costs, labels, 0)
        ]
        if isinstance(eligible, str):
            least = min((each for each in priced if isinstance(each, float)), default=None)
            eligible = {
                label: eligible
                for label, cost in zip(labels.tolist(), priced, strict=True)
                if cost != least
            }
            if not eligible:
                raise InputError(
                    "eligible does not say what for, as no action costs more than another; give "
                    "costs, or name the action, as in eligible={'visit': 'is_adult'}."
                )
        columns = [
            None if each is None else Column.named("eligible", each, names)
            for each in _by_action("eligible", {} if eligible is None else eligible, labels, None)
        ]
        if all(columns):
            raise InputError("eligible restricts every action; leave one that anyone may get.")
        return cls(priced, columns)

    def within(self, budget: Any, total: Any) -> "Limits":
        """These limits with another budget or total, if one is given."""
        if budget is None and total is None:
            return self
        if not any(self.costs) or (budget is not None and total is not None):
            raise InputError(
                "give costs and budget together, as in costs={'curtail': 1}, budget=0.2 for a fifth "
                "of the agents, or total=30 in place of budget for 30 of them."
            )
        if total is None:
            return replace(self, budget=_finite("budget", budget), total=None)
        return replace(self, budget=None, total=_finite("total", total))

    def doubts(self) -> list[str]:
        dearest = max(each if isinstance(each, float) else math.inf for each in self.costs)
        if self.budget is None or self.budget <= dearest:
            return []
        return [
            f"budget={self.budget:g} limits nothing, as it is for each agent and no action costs over "
            f"{dearest:g}. If it is for all agents together, give total={self.budget:g}."
        ]

    def for_size(self, agents: float) -> "Limits":
        """With a total as the budget that it is for so many agents."""
        return self if self.total is None else self.within(self.total / agents, None)

    def reference(self, labels: np.ndarray, counts: np.ndarray) -> int:
        """Doing nothing: unrestricted and cheapest, then named so, or else about the most logged."""
        costs = np.array([each if isinstance(each, float) else math.inf for each in self.costs])
        is_open = np.array([each is None for each in self.eligible])
        counts = counts * (is_open & (costs == costs[is_open].min()))
        named = counts * [each == 0 or bool(_NOTHING.match(str(each))) for each in labels.tolist()]
        counts = named if named.any() else counts
        return int(np.argmax(counts >= 0.8 * counts.max()))

    def cap(self, states: np.ndarray, shares: np.ndarray) -> Cap:
        """For one population, once `for_size` has turned any total into a budget."""
        costs = np.vstack(
            np.broadcast_arrays(
                *(each.of(states) if isinstance(each, Column) else each for each in self.costs)
            )
        )
        barred, cheapest = None, costs.min(axis=0)
        if any(self.eligible):
            nobody = np.zeros(len(states), bool)
            barred = np.stack([~each.flags(states) if each else nobody for each in self.eligible])
            cheapest = np.where(barred, np.inf, costs).min(axis=0)
        budget = math.inf if self.budget is None else self.budget
        if (least := (cheapest * shares).sum()) > budget + 1e-9 * abs(budget):
            raise InputError(
                f"the budget is {budget:g} for each agent, but the cheapest action costs {least:g}; "
                "raise it."
            )
        flags = None if barred is None else torch.from_numpy(barred)
        return Cap(torch.from_numpy(costs), budget, flags)


def _by_action(option: str, given: Any, labels: np.ndarray, default: Any) -> list[Any]:
    if not isinstance(given, Mapping):
        raise InputError(
            f"{option} is {given!r}; give a mapping from the logged actions, {labels.tolist()}."
        )
    given = {plain_action(label): value for label, value in given.items()}
    if unknown := [label for label in given if label not in labels.tolist()]:
        raise InputError(
            f"{option} names {unknown[0]!r}; give only the logged actions, {labels.tolist()}."
        )
    return [given.get(label, default) for label in labels.tolist()]


def _finite(option: str, value: Any) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{option} has {value!r}; give finite numbers.")
    return float(value)
