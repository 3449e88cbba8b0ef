"""The transitions themselves, with populations given by their numbers in a store."""

from dataclasses import dataclass, replace

import numpy as np

from mf_scale.data.labels import Labels, columns_needed, mask_columns
from mf_scale.errors import InputError
from mf_scale.runtime.sampling import distinct
from mf_scale.storage import Tree
from mf_scale.storage.records import from_tree, to_tree

ENOUGH_RUNS, _STRETCHES = 10, 24
_COLUMN_KEYS = "state", "action", "reward", "next_state", "terminal", "episode", "propensity"


@dataclass(frozen=True, eq=False)
class Steps:
    """Every field except `labels` has one entry per transition. `action` indexes `labels`.

    `propensity` is the logged chance of the action that was taken, or for a dial its density.
    """

    labels: np.ndarray
    state: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_state: np.ndarray
    terminal: np.ndarray
    episode: np.ndarray | None
    propensity: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.reward)

    def take(self, rows: np.ndarray) -> "Steps":
        return replace(self, **{name: column[rows] for name, column in self._columns().items()})

    def runs(self) -> np.ndarray:
        """A group number for each transition, such that the groups are nearly independent.

        The groups are the episodes. If there are few episodes, they are cut into stretches.
        """
        if self.episode is None:
            return np.arange(len(self))
        found, episode = np.unique(self.episode, return_inverse=True)
        if len(found) >= ENOUGH_RUNS:
            return episode
        places = np.argsort(np.lexsort([self.state, episode]))
        stretch = places * _STRETCHES // len(self)
        return np.unique(episode * _STRETCHES + stretch, return_inverse=True)[1]

    def in_time_order(self) -> np.ndarray:
        """The rows, by episode and then in the order in which their states were given."""
        return np.lexsort([self.state] if self.episode is None else [self.state, self.episode])

    def first_rows(self, order: np.ndarray | None = None) -> np.ndarray:
        """Each episode's first transition, in `order` if given. With one episode or none, all of them."""
        if self.episode is None or self.episode.min() == self.episode.max():
            return np.arange(len(self))
        order = self.in_time_order() if order is None else order
        return np.sort(order[np.unique(self.episode[order], return_index=True)[1]])

    def require_consistent(self, allowed: np.ndarray | None, binds_log: bool) -> None:
        """Check that the masks have a column for each action, and if need be allow the logged ones."""
        if allowed is None:
            return
        if not (columns := mask_columns(self.labels).tolist()):
            raise InputError("masks apply to levers with a few whole values; leave allowed out.")
        if allowed.shape[1] != len(columns):
            raise InputError(
                f"allowed has {allowed.shape[1]} columns, but the logged actions are "
                f"{columns}; give one column for each, in that order."
            )
        if binds_log and (breach := self.first_breach(allowed)):
            raise InputError(
                f"transition {breach[0]} took action {columns[breach[1]]!r}, which "
                f"allowed forbids there; order the mask's columns as {columns}, or give "
                "allowed_binds='policy' if the rule is new."
            )

    def first_breach(self, allowed: np.ndarray) -> tuple[int, int] | None:
        """A transition whose action the masks forbid, and the column that does."""
        needed = columns_needed(self.labels)[self.action]
        rows, places = np.nonzero(~allowed[self.state[:, None], needed])
        return (int(rows[0]), int(needed[rows[0], places[0]])) if len(rows) else None

    def reached(self) -> np.ndarray:
        """The next states. After a terminal transition that may be mere filler, so the state stays."""
        return np.where(self.terminal, self.state, self.next_state)

    def used(self) -> np.ndarray:
        """The numbers of the populations that the transitions refer to, sorted."""
        return distinct(self.state, self.next_state)

    def logged_actions(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices in `labels` of the logged actions, and each transition's index in those."""
        return np.unique(self.action, return_inverse=True)

    def to_tree(self) -> Tree:
        columns = {key: to_tree(column, np.ndarray) for key, column in self._columns().items()}
        return {"labels": to_tree(self.labels, Labels), "columns": columns}

    @classmethod
    def from_tree(cls, tree: Tree) -> "Steps":
        columns = (from_tree(np.ndarray, tree["columns"].get(key)) for key in _COLUMN_KEYS)
        return cls(from_tree(Labels, tree["labels"]), *columns)

    def _columns(self) -> dict[str, np.ndarray]:
        return {key: column for key in _COLUMN_KEYS if (column := getattr(self, key)) is not None}
