"""What the user has fixed, and what is left to tuning."""

from dataclasses import dataclass

from torch import Tensor

from mf_scale.embedding.views.base import Rank, View
from mf_scale.kernels.base import Kernel


@dataclass(frozen=True)
class ModelOptions:
    """Tuning picks one of the `views`, and fills in a lengthscale or `ridge` that is None.

    For `loadings`, which come from the log, see `ModelSpec`.
    `uses_size` is None if tuning decides whether the view sees the number of agents.
    """

    views: tuple[type[View], ...]
    outer: Kernel
    rank: Rank
    ridge: float | None
    is_centred: bool
    pessimism: float
    loadings: Tensor | None = None
    uses_size: bool | None = False

    def widest(self, rows: int, features: int, columns: int, actions: int) -> int:
        """The most coordinates that tuning can give a population, apart from its context."""
        return max(view.widest(self.rank, rows, features, columns, actions) for view in self.views)
