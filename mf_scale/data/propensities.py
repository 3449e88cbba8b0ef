"""The chances with which the logging policy took the logged actions, and the checks on them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mf_scale.data.arrays import as_numbers, one_per_row, to_numpy
from mf_scale.data.labels import are_levers, as_rows, is_dial
from mf_scale.data.names import UNNAMED, names_of, order_of, spelt_alike, without_index
from mf_scale.data.steps import Steps
from mf_scale.errors import InputError

_ROUNDING = 1e-6
_SLACK, _LAST_DIGIT = 1.1, 0.005  # Logged chances may be estimates, and rounded to two decimals.
_FALSE_ALARM = 1e-6
_STAKES = 0.01, 0.05, 0.2, 0.5, 0.9


def with_propensities(steps: Steps, given: Any, rows: np.ndarray, count: int, unit: str) -> Steps:
    """The `steps` are those `rows` of the `count` for which chances are given, if any are."""
    if given is None:
        return steps
    given = without_index(given)
    table = to_numpy(as_numbers("propensities", given)).astype(np.float64)
    if table.ndim == 2 and len(table) == count and table.shape[1] > 1:
        chances = table[rows, _columns(names_of(given), table.shape[1], steps.labels)[steps.action]]
    else:
        chances = one_per_row("propensities", table, count, unit)[rows]
    require_in_range(chances, are_densities(steps.labels), lambda k: f"propensities[{rows[k]}]")
    return replace(steps, propensity=chances)


def are_densities(labels: np.ndarray) -> bool:
    """Whether the actions may have a dial. Only a fit's `action_space` says so for certain."""
    return labels.dtype.kind != "U" and any(map(is_dial, as_rows(labels).T))


def require_in_range(chances: np.ndarray, are_dense: bool, locate: Callable[[int], str]) -> None:
    if (is_wrong := ~(np.isfinite(chances) & (chances > 0))).any():
        row = int(is_wrong.argmax())
        raise InputError(
            f"{locate(row)} is {chances[row]:g}; give the chance of the action that was taken, which "
            "is above 0. Write a small one with more digits, and 1 if there was no choice."
        )
    if not are_dense and (is_wrong := chances > 1 + _ROUNDING).any():
        row = int(is_wrong.argmax())
        raise InputError(
            f"{locate(row)} is {chances[row]:g}, but a chance is at most 1; divide percentages by "
            "100, and give the chance itself instead of its inverse."
        )


def require_plausible(steps: Steps) -> None:
    """Refuse chances of labels that the logged actions contradict."""
    chances, actions = steps.propensity, steps.action
    assert chances is not None
    require_in_range(chances, False, lambda row: f"the propensity of transition {row}")
    # An action may be drawn once and held, with its chance repeated, so a streak counts as one.
    order = steps.in_time_order()
    streaks = 1 + np.logical_or(np.diff(actions[order]), np.diff(chances[order])).sum()
    require_borne_out(chances, actions, steps.labels, streaks)


def require_borne_out(
    chances: np.ndarray, actions: np.ndarray, labels: np.ndarray, draws: float, remedy: str = ""
) -> None:
    """The `actions` are codes, and came from so many independent `draws`.

    Whatever the operator knew or was forbidden, each score below has a mean of at most 1, given the
    past. A product of bets on it is then an e-value, which is large only by a small chance.
    """
    count = len(labels)
    limit = math.log((count + 1) * len(_STAKES) / _FALSE_ALARM) * len(actions) / draws
    inverses = 1 / (_SLACK * (chances + _LAST_DIGIT))
    # What a likely action leaves to the others must show up as rows with small chances.
    left = np.where(chances > 0.55, (1 - chances) * inverses - 2 * _LAST_DIGIT, 0)
    left[chances >= 0.5] += 1
    if (evidence := _log_evidence(inverses, actions, count)).max() > limit:
        own = actions == evidence.argmax()
        problem = (
            f"action {labels[evidence.argmax()].item()!r} was taken in {own.mean():.0%} of "
            f"the log, too often for its chances, whose median is {np.median(chances[own]):.2g}"
        )
    elif _log_evidence(left, np.zeros_like(actions), 1)[0] > limit:
        problem = (
            f"their median is {np.median(chances):.2g}, which leaves room for less likely actions, "
            f"but only {(chances < 0.5).mean():.0%} of them are below 0.5"
        )
    else:
        return
    raise InputError(
        f"the propensities contradict the log: {problem}. Give the chance of the action that was "
        "taken in each row, and not that of one fixed action. If rows were picked by their action "
        f"or outcome, leave the propensities out.{remedy}"
    )


def _log_evidence(scores: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """For each group, against a mean of at most 1 for `scores` that count as 0 outside it."""
    gains = [
        np.bincount(groups, np.log1p(scores * (stake / (1 - stake))), count)
        + len(scores) * math.log1p(-stake)
        for stake in _STAKES
    ]
    return np.max(gains, axis=0)


def _columns(names: tuple[str, ...] | None, width: int, labels: np.ndarray) -> np.ndarray:
    """The column of each label in a table of all actions' chances."""
    if are_levers(labels):
        raise InputError(
            f"propensities has {width} columns; for levers give one number per transition, the "
            "joint density or chance of their logged values."
        )
    order = order_of(*spelt_alike(names, UNNAMED.with_actions(labels).allowed), "propensities")
    if order is None and width != len(labels):
        raise InputError(
            f"propensities has {width} columns, but the logged actions are {labels.tolist()}; give "
            "one column for each, in that order, or only the chance of the action that was taken."
        )
    return np.array(order or range(width))
