"""Building a log from the arrays of independent transitions or of trajectories."""

from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.arrays import as_column, as_flags, one_per_row, require_finite
from mf_scale.data.labels import as_actions, as_episodes, encode_actions, is_missing, mask_columns
from mf_scale.data.populations import Populations, as_populations
from mf_scale.data.propensities import with_propensities
from mf_scale.data.steps import Steps
from mf_scale.data.store import Store
from mf_scale.errors import EmptyError, InputError


class Log(NamedTuple):
    """Populations and the transitions between them, before the masks of actions are checked.

    `episodes` holds the labels that `steps.episode` indexes.
    """

    store: Store
    steps: Steps
    episodes: np.ndarray | None
    is_trajectories: bool = False


def independent(
    states: Any,
    actions: Any,
    rewards: Any,
    next_states: Any,
    terminals: Any = None,
    episodes: Any = None,
    propensities: Any = None,
) -> Log:
    """See `Transitions`."""
    before, after = as_populations("states", states), as_populations("next_states", next_states)
    count = len(before)
    if len(after) != count:
        raise InputError(
            f"next_states has {len(after):,} populations, but states has {count:,}; "
            "give one of each per transition."
        )
    labels, action = encode_actions(
        one_per_row("actions", as_actions(actions), count, "transition")
    )
    reward = as_column("rewards", rewards, count, "transition")
    require_finite("rewards", reward)
    terminal = _terminals(terminals, count, "transition")
    episode = None
    if episodes is not None:
        episodes, episode = as_episodes(episodes, count, "transition")
    state = np.arange(count)
    steps = Steps(labels, state, action, reward, count + state, terminal, episode)
    steps = with_propensities(steps, propensities, state, count, "transition")
    return Log(_checked_store(labels, states=before, next_states=after), steps, episodes)


def trajectories(
    populations: Any,
    actions: Any,
    rewards: Any,
    episodes: Any,
    terminals: Any = None,
    propensities: Any = None,
) -> Log:
    """See `Transitions.from_trajectories`."""
    visited = as_populations("populations", populations)
    episodes, episode = as_episodes(episodes, len(visited), "population")
    successor = _successors(episode)
    is_last = successor == np.arange(len(visited))
    taken = as_actions(actions)
    logged = np.arange(len(visited)) if len(taken) == len(visited) else np.flatnonzero(~is_last)
    if len(taken) != len(logged):
        raise InputError(
            f"actions has {len(taken):,} entries; give one per population ({len(visited):,}) "
            f"or one per transition ({len(logged):,})."
        )
    reward = as_column("rewards", rewards, len(logged), "action")
    terminal = _terminals(terminals, len(logged), "action")

    ends, lacks_action = is_last[logged] & terminal, is_missing(taken)
    if (unearned := ends & lacks_action & (np.nan_to_num(reward) != 0)).any():
        row = unearned.argmax()
        raise InputError(
            f"rewards[{row}] is {reward[row]}, but that step has no action; a reward belongs "
            "on the row of the action that earned it."
        )
    is_final_state = ends & (lacks_action | np.isnan(reward))
    terminal |= np.isin(successor[logged], logged[is_final_state])
    is_kept = ~is_last[logged] | (ends & ~is_final_state)
    if not is_kept.any():
        raise EmptyError("no episode has two steps, so there is no transition; check episodes.")
    require_finite("rewards", np.where(is_kept, reward, 0))

    rows = np.flatnonzero(is_kept)
    labels, action = encode_actions(taken, rows)
    state = logged[rows]
    after = successor[state]
    steps = Steps(labels, state, action, reward[rows], after, terminal[rows], episode[state])
    steps = with_propensities(steps, propensities, rows, len(logged), "action")
    return Log(_checked_store(labels, populations=visited), steps, episodes, is_trajectories=True)


def _checked_store(labels: np.ndarray, **parts: Populations) -> Store:
    for name, part in parts.items():
        part.require_finite_in_memory(name)
    return Store(list(parts.items()), labels=mask_columns(labels))


def _terminals(given: Any, rows: int, unit: str) -> np.ndarray:
    if given is None:
        return np.zeros(rows, dtype=bool)
    return as_flags("terminals", as_column("terminals", given, rows, unit))


def _successors(episode: np.ndarray) -> np.ndarray:
    """For each row, the next row of its episode; for an episode's last row, the row itself."""
    order = np.argsort(episode, kind="stable")
    goes_on = episode[order[:-1]] == episode[order[1:]]
    successor = np.arange(len(episode))
    successor[order[:-1][goes_on]] = order[1:][goes_on]
    return successor
