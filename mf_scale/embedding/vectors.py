"""A store of populations after its one pass through the embedder."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.store import Store
from mf_scale.embedding.fourier import FourierEmbedder, parse_features, parse_inner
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
        context: (m, c), with c = 0 if there is none.
        sizes: (m,) agents in each population.
        allowed: (m, A) flags, or None.
        noise: (draws, D) samples of an embedding's sampling error.
    """

    embedder: FourierEmbedder
    embeddings: Tensor
    context: np.ndarray
    sizes: np.ndarray
    allowed: np.ndarray | None
    noise: Tensor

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
        shape, dtype = (len(store), 1, options.features), options.dtype or torch.float32
        out = None
        if scratch is None:
            options.budget.require(
                len(store) * options.features * dtype.itemsize,
                f"Holding {len(store):,} embeddings",
                "embed to a file with mf.embed(data, out=...)",
            )
        else:
            out = _scratch_tensor(scratch, shape, dtype)
        with progress.stage("embed", int(store.sizes.sum())) as advance:
            embedder, pilot = options.fit_embedder(store, candidates)
            embeddings = embedder.embed(store, options.budget, advance, out)
            noise = embedder.sampling_noise(pilot, options.budget.device)
        return cls(embedder, embeddings, store.context, store.sizes, store.allowed, noise)

    def read(self, numbers: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
        """The embeddings and context of some populations, in float64."""
        embeddings = self.embeddings[numbers, 0].to(device, torch.float64)
        return embeddings, torch.as_tensor(self.context[numbers], device=device)

    def take(self, numbers: np.ndarray) -> "Vectors":
        allowed = None if self.allowed is None else self.allowed[numbers]
        context, sizes = self.context[numbers], self.sizes[numbers]
        return Vectors(self.embedder, self.embeddings[numbers], context, sizes, allowed, self.noise)

    def to_tree(self) -> Tree:
        return {
            "embedder": self.embedder.to_tree(),
            "embeddings": self.embeddings,
            "context": torch.from_numpy(self.context),
            "sizes": torch.from_numpy(self.sizes),
            "allowed": None if self.allowed is None else torch.from_numpy(self.allowed),
            "noise": self.noise,
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "Vectors":
        return cls(
            FourierEmbedder.from_tree(tree["embedder"]),
            tree["embeddings"],
            tree["context"].numpy(),
            tree["sizes"].numpy(),
            None if tree["allowed"] is None else tree["allowed"].numpy(),
            tree["noise"],
        )


def _scratch_tensor(folder: Path, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor mapped onto a nameless file, which is gone when the tensor is."""
    row = bytes(int(np.prod(shape[1:])) * dtype.itemsize)
    with tempfile.TemporaryFile(dir=folder) as file:
        # Written out, not left sparse: a full disk is then an OSError here, not a crash later.
        file.writelines(row for _ in range(shape[0]))
        file.flush()
        return torch.from_numpy(np.memmap(file, dtype_name(dtype), "r+", shape=shape))
