"""A store of populations after its one pass through the embedder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.arrays import Array, to_numpy
from mf_scale.data.schema import Schema, schema_from_tree, schema_to_tree
from mf_scale.data.store import Store
from mf_scale.embedding.averages import averages
from mf_scale.embedding.fourier import FourierEmbedder, parse_features, parse_inner
from mf_scale.embedding.moments import Moments
from mf_scale.embedding.noise import SamplingNoise
from mf_scale.embedding.pilot import Pilot
from mf_scale.embedding.table import Table
from mf_scale.kernels import Kernel
from mf_scale.runtime import mapped
from mf_scale.runtime.archive import Tree
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import dtype_name, resolve_device, resolve_dtype
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.options import checked_seed
from mf_scale.runtime.progress import Progress
from mf_scale.runtime.transfers import send


@dataclass(frozen=True)
class EmbeddingOptions:
    """The options of an embedding pass, checked before any agent is read."""

    features: int
    inner: Kernel
    seed: int
    dtype: torch.dtype | None
    budget: Budget

    @classmethod
    def parse(
        cls, *, features: Any, inner: Any, seed: Any, dtype: Any, device: Any, memory: Any, **_: Any
    ) -> "EmbeddingOptions":
        return cls(
            parse_features(features),
            parse_inner(inner),
            checked_seed(seed),
            resolve_dtype(dtype),
            Budget.parse(memory, resolve_device(device)),
        )

    def result_bytes(self, store: Store) -> int:
        """The size of the store's embeddings and moments."""
        return (
            len(store) * (self.features + 2 * store.width) * (self.dtype or torch.float32).itemsize
        )

    def identity(self) -> Tree:
        """What the embeddings depend on."""
        dtype, inner = dtype_name(self.dtype or torch.float32), self.inner.to_dict()
        return {"features": self.features, "inner": inner, "seed": self.seed, "dtype": dtype}

    def fit_embedder(self, pilot: Pilot) -> FourierEmbedder:
        return FourierEmbedder.fit(pilot, self.inner, self.features, self.dtype, self.seed)


@dataclass(frozen=True, eq=False)
class Vectors:
    """What is left of m populations once the agents are gone.

    Attributes:
        embeddings: (m, 1, D), a tensor or else an array that is mapped from a file.
        moments: (m, 2 d) averages of `moment_map`, held like the embeddings.
        context: (m, c), with c = 0 if there is none.
        sizes: (m,) agents in each population.
        allowed: (m, A) flags, or None.
        held: the rising numbers of the populations in `embeddings`, if other ranks have the rest.
    """

    embedder: FourierEmbedder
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
        maps: tuple[FourierEmbedder, Moments] | None = None,
    ) -> "Vectors":
        """Embed all of `store`, scaled for its populations numbered `candidates`.

        With a `scratch` folder, the embeddings go to a mapped file there instead of to memory.
        With a model's `maps`, the scaling is theirs.
        """
        shapes = (len(store), 1, options.features), (len(store), 2 * store.width)
        dtype, budget = options.dtype or torch.float32, options.budget
        tables = [Table(shape, dtype, budget.device, scratch) for shape in shapes]
        with progress.stage("embed", int(store.sizes.sum())) as advance:
            pilot = Pilot.draw(store, candidates, options.seed)
            embedder, moment_map = maps or (options.fit_embedder(pilot), Moments.fit(pilot, dtype))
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

    def take(self, numbers: np.ndarray, scratch: Path) -> "Vectors":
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
    def from_tree(cls, tree: Tree) -> "Vectors":
        return cls(
            FourierEmbedder.from_tree(tree["embedder"]),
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
