"""Checking the arguments of `read_table`, before any row is read."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from mf_scale.data.schema import Layout
from mf_scale.errors import InputError
from mf_scale.tables.names import folded, listed
from mf_scale.tables.steps.spacing import checked_every


def parse_layout(
    *,
    step: Any,
    state: Any,
    action: Any,
    reward: Any,
    episode: Any,
    terminal: Any,
    context: Any,
    categorical: Any,
    weight: Any,
    allowed: Any,
    every: Any,
    late: Any,
    size: Any,
) -> Layout:
    state, context = _several("state", state), _several("context", context)
    if not state:
        raise InputError("state is empty; name the columns that describe an agent.")
    outcomes = {"action": _one("action", action), "reward": _one("reward", reward)}
    if terminal is not None:
        outcomes["terminal"] = _one("terminal", terminal)
    late = _among("late", late, {**outcomes, **{name: name for name in outcomes.values()}})
    described = (*state, *context, outcomes["action"])
    allowed_for: tuple[str, ...] = ()
    if isinstance(allowed, Mapping):
        allowed_for = tuple(str(getattr(label, "value", label)) for label in allowed)
        allowed = tuple(_one("allowed", name) for name in allowed.values())
    elif not isinstance(allowed, str):
        allowed = _several("allowed", allowed)
    if np.ndim(size) or size not in (True, False):
        raise InputError(f"size is {size!r}; give True or False, or name a column in context=.")
    return Layout(
        _one("step", step),
        state,
        outcomes["action"],
        outcomes["reward"],
        _several("episode", episode),
        outcomes.get("terminal"),
        context,
        _among("categorical", categorical, {name: name for name in described}),
        None if weight is None else _one("weight", weight),
        allowed,
        allowed_for,
        checked_every(every),
        late,
        bool(size),
    )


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
