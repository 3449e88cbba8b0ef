"""The transitions themselves, with populations given by their numbers in a store."""

from dataclasses import dataclass, fields, replace

import numpy as np
import torch

from mf_scale.data.labels import labels_from_tree, labels_to_tree
from mf_scale.errors import InputError
from mf_scale.storage.archive import Tree, digest

_ENOUGH_EPISODES, _STRETCHES = 10, 24


@dataclass(frozen=True, eq=False)
class Steps:
    """One entry per transition in every field but `labels`, into which `action` points."""

    labels: np.ndarray
    state: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_state: np.ndarray
    terminal: np.ndarray
    episode: np.ndarray | None

    def __len__(self) -> int:
        return len(self.reward)

    def take(self, rows: np.ndarray) -> "Steps":
        return replace(self, **{name: column[rows] for name, column in self._columns().items()})

    def runs(self) -> np.ndarray:
        """Numbers the groups of transitions that are about independent of each other.

        They are episodes. Where those are few, they are stretches of episodes.
        """
        if self.episode is None:
            return np.arange(len(self))
        found, episode = np.unique(self.episode, return_inverse=True)
        if len(found) >= _ENOUGH_EPISODES:
            return episode
        places = np.argsort(np.lexsort([self.state, episode]))
        stretch = places * _STRETCHES // len(self)
        return np.unique(episode * _STRETCHES + stretch, return_inverse=True)[1]

    def first_rows(self) -> np.ndarray:
        """Each episode's first transition. With one episode or none, all transitions."""
        if self.episode is None or self.episode.min() == self.episode.max():
            return np.arange(len(self))
        order = np.lexsort([self.state, self.episode])
        return np.sort(order[np.diff(self.episode[order], prepend=-1) != 0])

    def require_consistent(self, allowed: np.ndarray | None) -> None:
        """Check the store's masks against what was logged."""
        if allowed is None:
            return
        if allowed.shape[1] != len(self.labels):
            raise InputError(
                f"allowed has {allowed.shape[1]} columns, but the logged actions are "
                f"{self.labels.tolist()}; give one column for each, in that order."
            )
        if (forbidden := ~allowed[self.state, self.action]).any():
            row = forbidden.argmax()
            raise InputError(
                f"transition {row} took action {self.labels[self.action[row]].item()!r}, which "
                f"allowed forbids there; order the mask's columns as {self.labels.tolist()}."
            )

    def identity(self) -> Tree:
        """Tells logs apart, in terms that a message can use."""
        checksum = digest(self.to_tree())
        return {"the data's length": len(self), "the data's actions, rewards or episodes": checksum}

    def to_tree(self) -> Tree:
        columns = {name: torch.tensor(column) for name, column in self._columns().items()}
        return {"labels": labels_to_tree(self.labels), "columns": columns}

    @classmethod
    def from_tree(cls, tree: Tree) -> "Steps":
        columns = {name: column.numpy() for name, column in tree["columns"].items()}
        episode = columns.pop("episode", None)
        return cls(labels_from_tree(tree["labels"]), episode=episode, **columns)

    def _columns(self) -> dict[str, np.ndarray]:
        named = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        return {name: column for name, column in named.items() if column is not None}
