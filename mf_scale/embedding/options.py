"""The options of an embedding, and the feature maps that they lead to."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from mf_scale.data.store import Store
from mf_scale.embedding.agent_sample import AgentSample, agent_sample_bytes
from mf_scale.embedding.maps import Embedder
from mf_scale.embedding.maps.exact import ExactEmbedder, require_small
from mf_scale.embedding.maps.fourier import FourierEmbedder
from mf_scale.embedding.maps.gated import GatedEmbedder
from mf_scale.embedding.maps.moments import Moments
from mf_scale.embedding.noise import SamplingNoise, noise_bytes
from mf_scale.embedding.relevance import relevant_columns, screening_bytes
from mf_scale.kernels.base import Kernel, ReLU
from mf_scale.runtime.devices import dtype_name
from mf_scale.runtime.memory import Budget
from mf_scale.storage import Tree
from mf_scale.storage.records import stored


@stored()
class FeatureMaps(NamedTuple):
    """The two maps that are averaged over each population, and the sampling noise in the results."""

    embedder: Embedder
    moment_map: Moments
    noise: SamplingNoise


@dataclass(frozen=True)
class EmbeddingOptions:
    """`on` fills in `actions` and, for the exact kernel, `features`.

    With `may_focus`, the user has left it open which columns the inner kernel sees.
    """

    features: int
    is_exact: bool
    inner: Kernel
    seed: int
    dtype: torch.dtype
    budget: Budget
    backend: str
    may_focus: bool = False
    actions: int = 1

    def on(self, store: Store, actions: int = 1) -> "EmbeddingOptions":
        if self.is_exact:
            require_small(store)
        features = len(store) + 1 if self.is_exact else self.features
        return replace(self, features=features, actions=actions)

    def like(self, embedder: Embedder) -> "EmbeddingOptions":
        """The options for a pass over the agents with that embedder."""
        return replace(self, features=embedder.features, dtype=embedder.dtype)

    def result_bytes(self, store: Store) -> int:
        """The size of the store's embeddings and moments."""
        return len(store) * (self.features + 2 * store.width) * self.dtype.itemsize

    def sampled_bytes(self, store: Store, coordinates: int) -> int:
        """The size of its moments and of so many coordinates, which a sampled pass keeps instead."""
        return len(store) * (2 * store.width * self.dtype.itemsize + 8 * coordinates)

    def setup_bytes(self, store: Store) -> int:
        """The memory for fitting the feature maps and measuring their noise."""
        parameters = 20 * store.width * self.features
        if isinstance(self.inner, ReLU):
            parameters = 16 * (self.actions + store.width) * self.features**2 // self.actions
        screening = screening_bytes(len(store), store.width) * self.may_focus
        working = max(noise_bytes(len(store), self.features), screening)
        return agent_sample_bytes(store.width) + parameters + working

    def require_memory(self, store: Store) -> None:
        purpose = f"Embedding {store.width:,} columns in {self.features:,} features"
        self.budget.require(self.setup_bytes(store), purpose, "use fewer of either")

    def identity(self) -> Tree:
        """The options that the embeddings depend on."""
        features, inner = "exact" if self.is_exact else self.features, self.inner.to_tree()
        dtype = dtype_name(self.dtype)
        return {"features": features, "inner": inner, "seed": self.seed, "dtype": dtype}


def fit_embedder(
    sample: AgentSample, store: Store, options: EmbeddingOptions, targets: np.ndarray | None = None
) -> Embedder:
    kernel, dtype, seed = options.inner, options.dtype, options.seed
    if targets is not None and options.may_focus:
        kernel = replace(kernel, focus=relevant_columns(sample, targets, seed))
    if kernel.lengthscale is None:
        kernel = kernel.with_lengthscale(sample.lengthscales(seed))
    if options.is_exact:
        where = options.backend, options.budget.device
        return ExactEmbedder.fit(store, sample, kernel, dtype, seed, *where)
    if isinstance(kernel, ReLU):
        return GatedEmbedder.fit(sample, kernel, options.features, options.actions, dtype, seed)
    return FourierEmbedder.fit(sample, kernel, options.features, dtype, seed)
