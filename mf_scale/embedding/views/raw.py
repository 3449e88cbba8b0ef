"""Views of the embedding as it is."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.embedding.maps.gated import GatedEmbedder
from mf_scale.embedding.views.base import Rank, Request, View
from mf_scale.embedding.views.directions import leading, principal_directions
from mf_scale.kernels.base import Kernel
from mf_scale.ridge.gated import GatedKernel
from mf_scale.ridge.pairs import PairKernel
from mf_scale.storage.records import stored

_MOST_NUMBERS = 2**23  # A small log may keep more directions, up to this many numbers in all.


@stored(view="raw")
class RawView(View):
    """The whole embedding, or its principal directions."""

    name, shares_lengthscale = "raw", True

    @staticmethod
    def most_directions(rows: int) -> int:
        return max(View.most_directions(rows), _MOST_NUMBERS // rows)

    def reduce(self, centred: Tensor, request: Request) -> tuple[Self, Tensor]:
        view, rank = self, request.rank
        if rank is not None:
            variances, directions = principal_directions(centred)
            if rank == "auto":
                rank = min(leading(variances), self.most_directions(len(request.states)))
            view = self.onto(directions, rank)
        return view, centred.new_ones(view.summary_width)


@stored(view="gated")
@dataclass(frozen=True, eq=False)
class GatedView(RawView):
    """The deep-sets form: `rank` coordinates for each action, and the outer gates that see them."""

    gates: Tensor | None = None

    @classmethod
    def widest(cls, rank: Rank, rows: int, features: int, columns: int, actions: int) -> int:
        assert isinstance(rank, int)
        return actions * rank**2  # Kernel products expand the coordinates to this many features.

    @property
    def rank(self) -> int | None:
        return None if self.gates is None else self.gates.shape[1]

    def reduce(self, centred: Tensor, request: Request) -> tuple[Self, Tensor]:
        """All actions share one matrix: the directions that hold most of their blocks' length."""
        embedder, actions, rank = request.summaries.embedder, request.actions, request.rank
        assert isinstance(embedder, GatedEmbedder)
        assert isinstance(rank, int)
        blocks = centred[:, : actions * embedder.block_length].reshape(-1, embedder.block_length)
        directions = principal_directions(blocks)[1][:, :rank]
        # An eigenvector's sign is arbitrary, and the gates would see it.
        largest = directions.take_along_dim(directions.abs().argmax(0, keepdim=True), dim=0)
        matrix = pad(directions * largest.sign(), (0, rank - directions.shape[1]))
        basis = torch.block_diag(*[matrix] * actions)
        basis = pad(basis, (0, 0, 0, embedder.features - len(basis)))
        shape = rank + len(self.context_centre), rank
        gates = basis.new_tensor(np.random.default_rng([embedder.seed, 10]).standard_normal(shape))
        return replace(self, basis=basis, gates=gates), basis.new_ones(basis.shape[1])

    def pair_kernel(self, outer: Kernel, actions: int, share: float | None) -> PairKernel:
        assert self.gates is not None
        return GatedKernel(outer.unscaled(), actions, share, outer.variance, gates=self.gates)
