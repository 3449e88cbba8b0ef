"""The options of an embedding pass, and the embedder that they lead to."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from mf_scale.backends.products.choose import BACKEND_NAMES
from mf_scale.data.store import Store
from mf_scale.embedding.maps.exact import ExactEmbedder, require_small
from mf_scale.embedding.maps.fourier import FourierEmbedder
from mf_scale.embedding.maps.gated import GatedEmbedder
from mf_scale.embedding.pilot import Pilot
from mf_scale.errors import InputError
from mf_scale.kernels import INNER_NAMES, Kernel, parse_kernel
from mf_scale.runtime.devices import dtype_name, resolve_device, resolve_dtype
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.options import checked_seed, is_auto, one_of, whole_number
from mf_scale.storage.archive import Tree

Embedder = FourierEmbedder | GatedEmbedder | ExactEmbedder

_KINDS: dict[str, Any] = {
    "fourier": FourierEmbedder,
    "gated": GatedEmbedder,
    "exact": ExactEmbedder,
}
_DEFAULT_FEATURES, _MOST_FEATURES = 512, 2**20


@dataclass(frozen=True)
class EmbeddingOptions:
    """Checked before any agent is read. `features` is 0 for the exact kernel, until `on` a store."""

    features: int
    inner: Kernel
    seed: int
    dtype: torch.dtype | None
    budget: Budget
    is_exact: bool = False
    backend: str = "auto"
    actions: int = 1

    @classmethod
    def parse(
        cls,
        *,
        features: Any,
        inner: Any,
        seed: Any,
        dtype: Any,
        device: Any,
        memory: Any,
        variant: Any = "default",
        backend: Any = "auto",
        **_: Any,
    ) -> "EmbeddingOptions":
        kernel, is_exact = parse_inner(inner, features, variant), _is(features, "exact")
        if is_exact and kernel.name in ("multiscale", "relu"):
            raise InputError(
                f"features='exact' has no formula for inner={kernel.name!r}; use 'rbf' or a Matern."
            )
        if _is(variant, "deep_sets") and kernel.name != "relu":
            raise InputError("variant='deep_sets' has inner='relu'; leave inner out.")
        return cls(
            0 if is_exact else _parse_features(features),
            kernel,
            checked_seed(seed),
            resolve_dtype(dtype),
            Budget.parse(memory, resolve_device(device)),
            is_exact,
            one_of("backend", backend, BACKEND_NAMES),
        )

    def on(self, store: Store, actions: int = 1) -> "EmbeddingOptions":
        """With what the data decides."""
        if self.is_exact:
            require_small(store)
        features = len(store) + 1 if self.is_exact else self.features
        return replace(self, features=features, actions=actions)

    def result_bytes(self, store: Store) -> int:
        """The size of the store's embeddings and moments."""
        itemsize = (self.dtype or torch.float32).itemsize
        return len(store) * (self.features + 2 * store.width) * itemsize

    def identity(self) -> Tree:
        """What the embeddings depend on."""
        features = "exact" if self.is_exact else self.features
        dtype, inner = dtype_name(self.dtype or torch.float32), self.inner.to_dict()
        return {"features": features, "inner": inner, "seed": self.seed, "dtype": dtype}

    def fit_embedder(self, pilot: Pilot, store: Store) -> Embedder:
        kernel, dtype, seed = self.inner, self.dtype or torch.float32, self.seed
        if kernel.lengthscale is None:
            kernel = kernel.with_lengthscale(pilot.lengthscales(seed))
        if self.is_exact:
            where = self.backend, self.budget.device
            return ExactEmbedder.fit(store, pilot, kernel, dtype, seed, *where)
        if kernel.name == "relu":
            return GatedEmbedder.fit(pilot, kernel, self.features, self.actions, dtype, seed)
        return FourierEmbedder.fit(pilot, kernel, self.features, dtype, seed)


def embedder_from_tree(tree: Tree) -> Embedder:
    parsed = {"kernel": parse_inner(tree["kernel"]), "dtype": getattr(torch, tree["dtype"])}
    fields = tree | parsed
    return _KINDS[fields.pop("type")](**fields)


def features_option(embedder: Embedder) -> int | str:
    """The `features` that asks for that embedder."""
    return "exact" if isinstance(embedder, ExactEmbedder) else embedder.features


def parse_inner(inner: Any, features: Any = "auto", variant: Any = "default") -> Kernel:
    """The other two options decide what "auto" is."""
    default = "rbf" if _is(features, "exact") else "multiscale"
    return parse_kernel(
        "inner", inner, INNER_NAMES, "relu" if _is(variant, "deep_sets") else default
    )


def _is(option: Any, word: str) -> bool:
    return isinstance(option, str) and option == word


def _parse_features(features: Any) -> int:
    if is_auto(features):
        return _DEFAULT_FEATURES
    count = whole_number("features", features, least=2, most=_MOST_FEATURES)
    if count % 2:
        raise InputError(f"features is {count}; give an even number, as sines pair with cosines.")
    return count
