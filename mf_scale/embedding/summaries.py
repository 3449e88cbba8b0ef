"""What is left of the populations after the pass over their agents."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.arrays import Array, to_numpy
from mf_scale.data.names import UNNAMED, ColumnNames, column_names
from mf_scale.data.schema import Schema
from mf_scale.embedding.maps import Embedder
from mf_scale.embedding.maps.moments import Moments
from mf_scale.embedding.noise import SamplingNoise
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.transfers import send
from mf_scale.storage.records import Codec, stored, to_tree
from mf_scale.storage.trees import digest

# A NumPy array in a tree stays mapped when its file is opened, whereas a tensor is read.
Mapped = Annotated[Array, Codec(to_numpy, lambda array: array)]


@stored(without=("held", "is_projected"))
@dataclass(frozen=True, eq=False)
class Summaries:
    """All that later stages know of m populations.

    Attributes:
        embeddings: (m, 1, D), a tensor or else an array that is mapped from a file.
        moments: (m, 2 d) averages of `moment_map`, held like the embeddings.
        context: (m, c), with c = 0 if there is none.
        sizes: (m,) agents in each population.
        allowed: (m, A) flags, or None.
        held: the sorted numbers of the populations in `embeddings`, if those are not all.
        is_projected: whether `embeddings` holds the tuned view's coordinates instead.
    """

    embedder: Embedder
    moment_map: Moments
    noise: SamplingNoise
    embeddings: Mapped
    moments: Mapped
    context: np.ndarray
    sizes: np.ndarray
    allowed: np.ndarray | None
    schema: Schema | None
    names: ColumnNames = UNNAMED
    held: np.ndarray | None = None
    is_projected: bool = False

    @property
    def width(self) -> int:
        """The number of columns in an agent's state."""
        return len(self.embedder.centre)

    @property
    def maps(self) -> tuple[Embedder, Moments]:
        return self.embedder, self.moment_map

    def column_names(self) -> tuple[list[str], list[str]]:
        return column_names(self.schema, self.names, (self.width, self.context.shape[1]))

    def moment_names(self) -> list[str]:
        """Names for each column's mean, each column's spread and the context, in that order."""
        state, context = self.column_names()
        return [f"{kind} of {name}" for kind in ("mean", "spread") for name in state] + context

    def fingerprint(self) -> str:
        return digest(to_tree(self))

    def read(
        self, numbers: np.ndarray, device: torch.device, moments: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The embeddings, or else the moments, and the context of some populations, in float64."""
        table = self.moments if moments else self.embeddings[:, 0]
        rows = numbers
        if self.held is not None and not moments:
            rows = np.searchsorted(self.held, numbers)
            assert np.array_equal(self.held[rows], numbers)
        found = mapped.gather(
            table, send(rows, table.device) if isinstance(table, Tensor) else rows
        )
        return send(found, device).double(), send(self.context[numbers], device)

    @property
    def device(self) -> torch.device:
        return self.embeddings.device if isinstance(self.embeddings, Tensor) else CPU

    @property
    def is_on_disk(self) -> bool:
        return not isinstance(self.embeddings, Tensor)

    def take(self, numbers: np.ndarray, scratch: Path) -> "Summaries":
        """Some populations. If they are on disk they stay there, in the folder `scratch`."""
        return replace(
            self,
            embeddings=_take(self.embeddings, numbers, scratch),
            moments=_take(self.moments, numbers, scratch),
            context=self.context[numbers],
            sizes=self.sizes[numbers],
            allowed=None if self.allowed is None else self.allowed[numbers],
        )


def checksum_of_maps(maps: tuple[Embedder, Moments]) -> str:
    """Summaries can be compared only if this is the same for both."""
    return digest({"maps": to_tree(maps)})


def _take(table: Array, numbers: np.ndarray, scratch: Path) -> Array:
    if isinstance(table, Tensor):
        return table[numbers]
    spool = mapped.Spool(scratch, table.shape[1:], table.dtype)
    for rows in spans(len(numbers), mapped.rows_per_window(table)):
        spool.append(mapped.gather(table, numbers[rows]))
    return spool.finish()
