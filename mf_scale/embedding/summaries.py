"""A store of populations after its one pass through the embedder."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.arrays import Array, to_numpy
from mf_scale.data.schema import Schema, schema_from_tree, schema_to_tree
from mf_scale.data.store import Store
from mf_scale.embedding.averages import averages
from mf_scale.embedding.buffer import Table
from mf_scale.embedding.maps.moments import Moments
from mf_scale.embedding.noise import SamplingNoise
from mf_scale.embedding.options import (
    Embedder,
    EmbeddingOptions,
    embedder_from_tree,
)
from mf_scale.embedding.pilot import Pilot
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.progress import Progress
from mf_scale.runtime.transfers import send
from mf_scale.storage.archive import Tree


@dataclass(frozen=True, eq=False)
class Summaries:
    """What is left of m populations once the agents are gone.

    Attributes:
        embeddings: (m, 1, D), a tensor or else an array that is mapped from a file.
        moments: (m, 2 d) averages of `moment_map`, held like the embeddings.
        context: (m, c), with c = 0 if there is none.
        sizes: (m,) agents in each population.
        allowed: (m, A) flags, or None.
        held: the rising numbers of the populations in `embeddings`, if other ranks have the rest.
    """

    embedder: Embedder
    moment_map: Moments
    embeddings: Array
    moments: Array
    context: np.ndarray
    sizes: np.ndarray
    allowed: np.ndarray | None
    noise: SamplingNoise
    schema: Schema | None
    held: np.ndarray | None = None

    @classmethod
    def compute(
        cls,
        store: Store,
        candidates: np.ndarray,
        options: EmbeddingOptions,
        progress: Progress,
        scratch: Path | None = None,
        maps: tuple[Embedder, Moments] | None = None,
    ) -> "Summaries":
        """Embed all of `store`, scaled for its populations numbered `candidates`.

        With a `scratch` folder, the embeddings go to a mapped file there instead of to memory.
        With a model's `maps`, the scaling is theirs.
        """
        shapes = (len(store), 1, options.features), (len(store), 2 * store.width)
        dtype, budget = options.dtype or torch.float32, options.budget
        tables = [Table(shape, dtype, budget.device, scratch) for shape in shapes]
        with progress.stage("embed", int(store.sizes.sum())) as advance:
            pilot = Pilot.draw(store, candidates, options.seed)
            maps = maps or (options.fit_embedder(pilot, store), Moments.fit(pilot, dtype))
            embedder, moment_map = maps
            for blocks in averages([embedder, moment_map], store.parts, budget, advance):
                for table, block in zip(tables, blocks, strict=True):
                    table.append(block)
            noise = SamplingNoise.measure(pilot, embedder, moment_map, budget.device)
        embeddings, moments = (table.finish() for table in tables)
        described = store.context, store.sizes, store.allowed
        return cls(embedder, moment_map, embeddings, moments, *described, noise, store.schema)

    def read(
        self, numbers: np.ndarray, device: torch.device, moments: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The embeddings, or else the moments, and the context of some populations, in float64."""
        table = self.moments if moments else self.embeddings[:, 0]
        rows = numbers
        if self.held is not None and not moments:
            rows = np.searchsorted(self.held, numbers)
            assert np.array_equal(self.held[rows], numbers)
        if isinstance(table, Tensor):
            stored = table[send(rows, table.device)]
        else:
            stored = mapped.gather(table, rows)
        return send(stored, device).double(), send(self.context[numbers], device)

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

    def to_tree(self, embeddings: bool = True) -> Tree:
        return {
            "embedder": self.embedder.to_tree(),
            "moment_map": self.moment_map.to_tree(),
            "embeddings": to_numpy(self.embeddings) if embeddings else None,
            "moments": to_numpy(self.moments),
            "context": torch.from_numpy(self.context),
            "sizes": torch.from_numpy(self.sizes),
            "allowed": None if self.allowed is None else torch.from_numpy(self.allowed),
            "noise": self.noise.to_tree(),
            "schema": schema_to_tree(self.schema),
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "Summaries":
        return cls(
            embedder_from_tree(tree["embedder"]),
            Moments.from_tree(tree["moment_map"]),
            tree["embeddings"],
            tree["moments"],
            tree["context"].numpy(),
            tree["sizes"].numpy(),
            None if tree["allowed"] is None else tree["allowed"].numpy(),
            SamplingNoise(**tree["noise"]),
            schema_from_tree(tree["schema"]),
        )


def _take(table: Array, numbers: np.ndarray, scratch: Path) -> Array:
    if isinstance(table, Tensor):
        return table[numbers]
    spool = mapped.Spool(scratch, table.shape[1:], table.dtype)
    for rows in spans(len(numbers), mapped.rows_per_window(table)):
        spool.append(mapped.gather(table, numbers[rows]))
    return spool.finish()
