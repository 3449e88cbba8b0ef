"""Defines `read_table`, and checks its arguments before any row is read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from mf_scale.data.schema import Layout
from mf_scale.data.transitions import checked_binds
from mf_scale.errors import InputError
from mf_scale.runtime.options import one_of
from mf_scale.runtime.text import folded, listed
from mf_scale.tables.columns.retry import with_retries
from mf_scale.tables.steps.masks import mask_label
from mf_scale.tables.steps.spacing import parse_every
from mf_scale.tables.steps.tables import open_tables
from mf_scale.tables.steps.transitions import read_transitions

Names = str | Sequence[str]


def read_table(
    source: Any,
    *,
    step: str | None = None,
    state: Names,
    action: Names,
    reward: str,
    episode: Names | None = None,
    agent: str | None = None,
    terminal: str | None = None,
    propensity: str | None = None,
    cluster: str | None = None,
    steps: Any = None,
    context: Names = (),
    categorical: Names = (),
    weight: str | None = None,
    allowed: Names | Mapping[Any, str] | None = None,
    allowed_binds: str = "log",
    every: str | float | timedelta | None = None,
    late: Names = (),
    size: bool = False,
    missing: str | float | Sequence[str | float] = (),
    lists: str | None = None,
    decimal: str | None = None,
    memory: str | float = "auto",
) -> Any:
    """Read a log from a table with one row per agent and step, in any order.

    Each step is joined to the next of its episode, never across a gap. If no agent is seen twice, as
    in a trial, each row is one decision with nothing after it.

    Args:
        source: a DataFrame, a CSV, TSV or Parquet file, a folder of such files, or a list of these.
        step: the column of step numbers or timestamps. Leave it out for a trial with one row per person.
        state: the columns that describe an agent. Text becomes categories.
        action: the column with the controller's action at that step, or one for each lever.
        reward: the column with what that action earned.
        episode: the column, or columns, that tell runs apart. Without it there is one run.
        agent: the column that names each agent, if each has its own action. A trial needs none.
            Both rule out `terminal`, `allowed` and `late`.
        terminal: a column of flags. Nothing is earned after a flagged step.
        propensity: the column with the chance that the logged action had, or a dial's density. It
            is read from the action's row, also if that is late. Predictions do not need it.
        cluster: the column that groups agents who are not independent, such as a household's.
        steps: a second table, with one row per step, for the columns that belong to a step.
        context: columns that belong to the step, such as the weather.
        categorical: columns whose numbers are names of categories.
        weight: a column of weights. An agent of weight 2 counts as two agents.
        allowed: a mapping from actions to columns of flags, or one column that lists actions.
        allowed_binds: "policy" if those masks are a new rule, which the logged actions may break.
        every: the distance between consecutive steps, such as 5 or "15min", if it is not obvious.
            Times within a tenth of that are one step. With a duration, 20200131 is a date.
        late: which of the action, reward and terminal columns are logged on the next step's rows.
        size: add the logarithm of each population's size, or total weight, to the context.
        missing: more marks for a missing value, such as "." or -999, except in the step and episode.
        lists: what a list in a state cell holds: one agent's "columns", such as its position, or
            one value for each of several "agents". The default is "columns".
        decimal: "." or ",", for a file whose numbers do not show which it uses.
        memory: a budget such as "4GiB". Rows that need over a sixteenth of it go to a scratch file.

    Returns:
        `Transitions`, or `AgentTransitions` with `agent` or without `step`. Its `report` says what
        was left out.

    Example:
        >>> rows = [{"day": k // 2, "kwh": k, "price": k // 2 % 2, "profit": 5} for k in range(6)]
        >>> log = mf.read_table(rows, step="day", state="kwh", action="price", reward="profit")
        >>> print(log.report)
        Made 2 transitions from 6 rows: 3 steps, 1 apart, in 1 episode...
        >>> trial = {"age": [34, 71, 52], "arm": ["letter", "none", "none"], "voted": [1, 0, 1]}
        >>> print(mf.read_table(trial, state="age", action="arm", reward="voted").report)
        Made 3 decisions from 3 rows, with no next states.
        Actions: 'letter' (1), 'none' (2).
    """
    state, context = _several("state", state), _several("context", context)
    if not state:
        raise InputError("state is empty; name the columns that describe an agent.")
    if not (levers := _several("action", action)):
        raise InputError("action is empty; name the column of actions, or one for each lever.")
    outcomes = {"action": levers[0], "reward": _one("reward", reward)}
    if terminal is not None:
        outcomes["terminal"] = _one("terminal", terminal)
    propensity = None if propensity is None else _one("propensity", propensity)
    late = [*_several("late", late)]
    if propensity and {"action", folded(levers[0])} & {*map(folded, late)}:
        late = [name for name in late if folded(name) not in ("propensity", folded(propensity))]
    late += [name for name in levers[1:] if "action" in map(folded, late) and name not in late]
    late = _among("late", late, outcomes | {name: name for name in (*outcomes.values(), *levers)})
    described = {name: name for name in (*state, *context, outcomes["action"])}
    allowed_for: tuple[str, ...] = ()
    if isinstance(allowed, Mapping):
        allowed_for = tuple(mask_label(str(getattr(key, "value", key)), levers) for key in allowed)
        allowed = tuple(_one("allowed", name) for name in allowed.values())
    elif not isinstance(allowed, str):
        allowed = _several("allowed", allowed)
    if np.ndim(size) or size not in (True, False):
        raise InputError(f"size is {size!r}; give True or False, or name a column in context=.")
    layout = Layout(
        step="" if step is None else _one("step", step),
        state=state,
        action=outcomes["action"],
        reward=outcomes["reward"],
        episode=_several("episode", episode),
        terminal=outcomes.get("terminal"),
        context=context,
        categorical=_among("categorical", categorical, described),
        weight=None if weight is None else _one("weight", weight),
        allowed=allowed,
        allowed_for=allowed_for,
        every=parse_every(every),
        late=late,
        size=bool(size),
        missing=as_marks(missing),
        lists=None if lists is None else one_of("lists", lists, ("columns", "agents")),
        allowed_binds=checked_binds(allowed_binds),
        levers=levers if len(levers) > 1 else (),
        agent=None if agent is None else _one("agent", agent),
        propensity=propensity,
        cluster=None if cluster is None else _one("cluster", cluster),
    )
    if propensity and folded(propensity) in map(folded, replace(layout, propensity=None).names):
        raise InputError(
            f"propensity names {propensity!r}, which another argument names too; leave it out of "
            "that one, as a policy cannot see the operator's chances when it acts."
        )
    _require_consistent(layout, steps is not None)
    tables = open_tables(source, steps, layout, decimal)
    return with_retries(partial(read_transitions, tables, memory))


def _require_consistent(layout: Layout, has_steps: bool) -> None:
    """Refuse the arguments that do not apply to this kind of table."""
    if not layout.is_per_agent:
        if layout.cluster:
            raise InputError(
                "cluster is for agents with their own actions; name them in agent=, or leave step "
                "out if each row is another person."
            )
        return
    of_populations = layout.levers, layout.terminal, layout.allowed, layout.late
    is_shared = any(of_populations) or layout.lists == "agents"
    if layout.is_trial and (is_shared or has_steps or layout.every):
        raise InputError(
            "step is missing; name the column of steps. For a trial with one row per person, give "
            "one column of actions, and leave out steps, every, terminal, allowed and late."
        )
    if is_shared:
        raise InputError(
            "with agent=, give one row per agent and one column of actions, and leave out terminal, "
            "allowed and late."
        )
    known = layout.agent, layout.cluster, *(layout.state + layout.context) * layout.is_trial
    for role, other in (("action", layout.reward), ("reward", layout.action)):
        if (name := getattr(layout, role)) in (other, *known):
            raise InputError(
                f"{role} names {name!r}, which another argument names too; leave it out of that "
                f"one, as an agent's {role} is not known before the decision."
            )


def as_marks(given: Any) -> tuple[str, ...]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    marks = list(given) if is_several else [] if given is None else [given]
    if not all(isinstance(mark, str | Real) for mark in marks):
        raise InputError(f"missing is {given!r}; give marks for all columns, such as ['.', -999].")
    return tuple(sorted({str(mark).strip() for mark in marks}))


def _one(argument: str, name: Any) -> str:
    if not isinstance(name, str | Integral):
        raise InputError(f"{argument} is a {type(name).__name__}; give the name of a column.")
    return str(name)


def _several(argument: str, given: Any) -> tuple[str, ...]:
    if isinstance(given, set | frozenset):
        given = sorted(given, key=str)
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = () if given is None else (given,)
    names = tuple(_one(argument, name) for name in given)
    if repeated := [name for place, name in enumerate(names) if name in names[:place]]:
        raise InputError(f"{argument} names {repeated[0]!r} twice; name it once.")
    return names


def _among(argument: str, given: Any, choices: dict[str, str]) -> tuple[str, ...]:
    loosely = {folded(choice): name for choice, name in choices.items()}
    found = []
    for name in _several(argument, given):
        if (column := choices.get(name, loosely.get(folded(name)))) is None:
            raise InputError(f"{argument} names {name!r}; choose from {listed([*choices])}.")
        found.append(column)
    return tuple(found)
