"""A store of populations after its one pass through the embedder."""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.store import Store
from mf_scale.embedding.averages import averages
from mf_scale.embedding.fourier import FourierEmbedder, parse_features, parse_inner
from mf_scale.embedding.moments import Moments
from mf_scale.embedding.noise import SamplingNoise
from mf_scale.embedding.pilot import Pilot
from mf_scale.kernels import Kernel
from mf_scale.runtime.archive import Tree
from mf_scale.runtime.devices import dtype_name, resolve_device, resolve_dtype
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.options import checked_seed
from mf_scale.runtime.progress import Progress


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

    def fit_embedder(self, store: Store, candidates: np.ndarray) -> tuple[FourierEmbedder, Pilot]:
        pilot = Pilot.draw(store, candidates, self.seed)
        return FourierEmbedder.fit(pilot, self.inner, self.features, self.dtype, self.seed), pilot


@dataclass(frozen=True, eq=False)
class Vectors:
    """What is left of m populations once the agents are gone.

    Attributes:
        embeddings: (m, 1, D), on a device or mapped from a file.
        moments: (m, 2 d) averages of `moment_map`, held like the embeddings.
        context: (m, c), with c = 0 if there is none.
        sizes: (m,) agents in each population.
        allowed: (m, A) flags, or None.
    """

    embedder: FourierEmbedder
    moment_map: Moments
    embeddings: Tensor
    moments: Tensor
    context: np.ndarray
    sizes: np.ndarray
    allowed: np.ndarray | None
    noise: SamplingNoise

    @classmethod
    def compute(
        cls,
        store: Store,
        candidates: np.ndarray,
        options: EmbeddingOptions,
        progress: Progress,
        scratch: Path | None = None,
    ) -> "Vectors":
        """Embed all of `store`, scaled for its populations numbered `candidates`.

        With a `scratch` folder, the embeddings go to a mapped file there instead of to memory.
        """
        shapes = (len(store), 1, options.features), (len(store), 2 * store.width)
        dtype, budget = options.dtype or torch.float32, options.budget
        if scratch is None:
            budget.require(
                sum(map(math.prod, shapes)) * dtype.itemsize,
                f"Holding {len(store):,} embeddings",
                "embed to a file with mf.embed(data, out=...)",
            )
        embeddings, moments = (
            _scratch_tensor(scratch, shape, dtype)
            if scratch
            else torch.empty(shape, dtype=dtype, device=budget.device)
            for shape in shapes
        )
        with progress.stage("embed", int(store.sizes.sum())) as advance:
            embedder, pilot = options.fit_embedder(store, candidates)
            moment_map, rows = Moments.fit(pilot, dtype), slice(0)
            for name, part in store.parts.items():
                for block in averages([embedder, moment_map], name, part, budget, advance):
                    rows = slice(rows.stop, rows.stop + len(block[0]))
                    embeddings[rows, 0], moments[rows] = block
            noise = SamplingNoise.measure(pilot, embedder, moment_map, budget.device)
        described = store.context, store.sizes, store.allowed
        return cls(embedder, moment_map, embeddings, moments, *described, noise)

    def read(
        self, numbers: np.ndarray, device: torch.device, moments: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The embeddings, or else the moments, and the context of some populations, in float64."""
        stored = self.moments[numbers] if moments else self.embeddings[numbers, 0]
        context = torch.as_tensor(self.context[numbers], device=device)
        return stored.to(device, torch.float64), context

    def take(self, numbers: np.ndarray) -> "Vectors":
        return replace(
            self,
            embeddings=self.embeddings[numbers],
            moments=self.moments[numbers],
            context=self.context[numbers],
            sizes=self.sizes[numbers],
            allowed=None if self.allowed is None else self.allowed[numbers],
        )

    def to_tree(self) -> Tree:
        return {
            "embedder": self.embedder.to_tree(),
            "moment_map": self.moment_map.to_tree(),
            "embeddings": self.embeddings,
            "moments": self.moments,
            "context": torch.from_numpy(self.context),
            "sizes": torch.from_numpy(self.sizes),
            "allowed": None if self.allowed is None else torch.from_numpy(self.allowed),
            "noise": self.noise.to_tree(),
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
        )


def _scratch_tensor(folder: Path, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor mapped onto a nameless file, which is gone when the tensor is."""
    row = bytes(math.prod(shape[1:]) * dtype.itemsize)
    with tempfile.TemporaryFile(dir=folder) as file:
        # Written out, not left sparse: a full disk is then an OSError here, not a crash later.
        file.writelines(row for _ in range(shape[0]))
        file.flush()
        return torch.from_numpy(np.memmap(file, dtype_name(dtype), "r+", shape=shape))
