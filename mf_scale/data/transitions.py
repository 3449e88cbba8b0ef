"""A logged batch of (population, action, reward, next population)."""

from typing import Any

import numpy as np

from mf_scale.data.arrays import as_column, as_flags, one_per_row, require_finite
from mf_scale.data.labels import as_labels, encode, encode_actions, is_missing
from mf_scale.data.populations import Populations, as_populations
from mf_scale.data.steps import Steps
from mf_scale.data.store import Store
from mf_scale.errors import InputError


class Transitions:
    """n transitions of a population under one controller.

    Args:
        states: n populations: an (n, N, d) array, memory map or tensor, a list of (N_i, d) arrays,
            or `Populations`.
        actions: n labels, all numbers or all strings.
        rewards: n numbers.
        next_states: the n populations that followed. They need not be the same agents.
        terminals: n flags. Nothing is earned after a flagged transition.
        episodes: n labels that say which transitions belong to one run.
    """

    def __init__(
        self,
        states: Any,
        actions: Any,
        rewards: Any,
        next_states: Any,
        terminals: Any = None,
        *,
        episodes: Any = None,
    ) -> None:
        before, after = as_populations("states", states), as_populations("next_states", next_states)
        count = len(before)
        if len(after) != count:
            raise InputError(
                f"next_states has {len(after):,} populations, but states has {count:,}; "
                "give one of each per transition."
            )
        labels, action = encode_actions(_labels("actions", actions, count, "transition"))
        reward = as_column("rewards", rewards, count, "transition")
        require_finite("rewards", reward)
        terminal = _terminals(terminals, count, "transition")
        episode = None
        if episodes is not None:
            _, episode = encode("episodes", _labels("episodes", episodes, count, "transition"))
        state = np.arange(count)
        steps = Steps(labels, state, action, reward, count + state, terminal, episode)
        self._hold(Store(states=before, next_states=after), steps)

    @classmethod
    def from_trajectories(
        cls, populations: Any, actions: Any, rewards: Any, *, episodes: Any, terminals: Any = None
    ) -> "Transitions":
        """Join each population to the next one of its episode. Each is held and embedded once.

        `populations` and `episodes` have one row per step, in time order within an episode.
        `actions`, `rewards` and `terminals` describe what followed each step. They have either one
        row per step too, or no row for the last step of each episode.

        The end of an episode is a cut-off, and a last step's action and reward are ignored, unless
        that step is flagged terminal. Then it is a final transition if it has both, and otherwise
        the terminal state that the step before led to.
        """
        visited = as_populations("populations", populations)
        _, episode = encode("episodes", _labels("episodes", episodes, len(visited), "population"))
        successor = _successors(episode)
        is_last = successor == np.arange(len(visited))
        taken = as_labels("actions", actions)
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
            raise InputError("no episode has two steps, so there is no transition; check episodes.")
        require_finite("rewards", np.where(is_kept, reward, 0))

        rows = np.flatnonzero(is_kept)
        labels, action = encode_actions(taken, rows)
        state = logged[rows]
        steps = Steps(
            labels, state, action, reward[rows], successor[state], terminal[rows], episode[state]
        )
        transitions = cls.__new__(cls)
        transitions._hold(Store(populations=visited), steps)
        return transitions

    def _hold(self, store: Store, steps: Steps) -> None:
        for name, part in store.parts.items():
            part.require_finite_in_memory(name)
        steps.require_consistent(store.allowed)
        self._store, self._steps = store, steps

    def __len__(self) -> int:
        return len(self._steps)

    def __repr__(self) -> str:
        return (
            f"Transitions({len(self):,} transitions, {self._store.sizes.sum():,} agent states, "
            f"d={self._store.width}, actions={self._steps.labels.tolist()})"
        )

    @property
    def states(self) -> Populations:
        return self._populations("states", self._steps.state)

    @property
    def next_states(self) -> Populations:
        return self._populations("next_states", self._steps.next_state)

    @property
    def actions(self) -> np.ndarray:
        return self._steps.labels[self._steps.action]

    @property
    def rewards(self) -> np.ndarray:
        return self._steps.reward

    @property
    def terminals(self) -> np.ndarray:
        return self._steps.terminal

    def _populations(self, name: str, numbers: np.ndarray) -> Populations:
        parts = self._store.parts
        return parts[name] if name in parts else parts["populations"][numbers]


def _labels(name: str, given: Any, rows: int, unit: str) -> np.ndarray:
    return one_per_row(name, as_labels(name, given), rows, unit)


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
