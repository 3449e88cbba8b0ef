"""What the user has fixed, and what is left to tuning."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from mf_scale.embedding.views.base import Rank, View
from mf_scale.kernels.base import Kernel

Backup = Literal["auto", "dynamics", "log"]


@dataclass(frozen=True)
class LatentOptions:
    """For a fit on the latent view. `is_given` says whether the user named that view."""

    outer: Kernel
    rank: int | None = None
    ridge: float | None = None
    is_given: bool = False


@dataclass(frozen=True)
class ModelOptions:
    """Tuning picks one of the `views`, and fills in a lengthscale or `ridge` that is None.

    Those are for a fit on the logged rows, and `latent` is for one in fitted dynamics. `backup`
    chooses between the two. It is "log" also if another option rules the dynamics out, and
    `why_log` then says which.
    With `prunes`, the view of a long log may drop most of the embedding's features.
    For `loadings`, which come from the log, see `ModelSpec`.
    `uses_size` is None if tuning decides whether the view sees the number of agents.
    """

    views: tuple[type[View], ...]
    outer: Kernel
    rank: Rank
    ridge: float | None
    is_centred: bool
    pessimism: float
    backup: Backup = "log"
    latent: LatentOptions | None = None
    why_log: str = ""
    prunes: bool = False
    loadings: Tensor | None = None
    uses_size: bool | None = False

    def widest(self, rows: int, features: int, columns: int, actions: int) -> int:
        """The most coordinates that tuning can give a population, apart from its context."""
        return max(view.widest(self.rank, rows, features, columns, actions) for view in self.views)
