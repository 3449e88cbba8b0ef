"""Tracks the hidden state of running episodes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mf_scale.storage.records import stored


@stored()
@dataclass(frozen=True, eq=False)
class Filter:
    """A belief is a row of `width` numbers. A row of zeros stands for an episode that has not begun.

    Attributes:
        effects: (A, k) how far each action has yet to move the coordinates, a step after it.
    """

    effects: Tensor

    @property
    def width(self) -> int:
        return self.effects.shape[1]

    def __call__(self, beliefs: Tensor, seen: Tensor, sizes: Tensor, taken: Tensor) -> Tensor:
        """The beliefs after one more step.

        Args:
            seen: (m, k) the view's coordinates of this step's populations and context.
            sizes: (m,) their numbers of agents.
            taken: (m,) the numbers of the last step's actions, or -1 where there was none.
        """
        return seen + torch.nn.functional.pad(self.effects, (0, 0, 1, 0))[taken + 1]

    def points(self, beliefs: Tensor) -> Tensor:
        """The input of the kernel on which Q was fitted."""
        return beliefs

    def to(self, device: torch.device) -> "Filter":
        return Filter(self.effects.to(device))
