"""The inner kernel itself, summed over all pairs of agents, for small batches."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.products.choose import Shape, checked, choose_backend
from mf_scale.data.arrays import to_floats
from mf_scale.data.outliers import reined
from mf_scale.data.populations import read_agents
from mf_scale.data.store import Store
from mf_scale.embedding.agent_sample import AgentSample
from mf_scale.errors import InputError
from mf_scale.kernels.base import Kernel
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.transfers import send
from mf_scale.storage.records import stored

MOST_POPULATIONS, MOST_AGENTS = 2**11, 2**16
_ROUNDING = 1e-7  # The root of that in a squared distance, as the roughest kernel takes one.
_AGENTS_AT_ONCE = 128
_REACH = 1e4  # In lengthscales.
_RESOLUTION = 1e-12  # Of the populations' Gram matrix, as a share of its largest eigenvalue.


def require_small(store: Store) -> None:
    if len(store) > MOST_POPULATIONS or store.sizes.sum() > MOST_AGENTS:
        raise InputError(
            f"features='exact' takes at most {MOST_POPULATIONS:,} populations and {MOST_AGENTS:,} "
            f"agents in all, and there are {len(store):,} and {store.sizes.sum():,}; give a number "
            "of random features instead."
        )


# The file may be opened where the backend of the fit does not run.
@stored(type="exact", backend="auto", without=("backend",))
@dataclass(frozen=True, eq=False)
class ExactEmbedder:
    """Gives an embedding's coordinates in the span of the logged ones, and its distance from it.

    Its length, and its inner product with any logged embedding, are therefore exact.

    Attributes:
        agents: (M, d) the logged agents, centred and scaled.
        shares, owners: (M,) each one's share of its population, and that population's number.
        whitening: (m, m), from inner products with the logged embeddings to coordinates.
    """

    kernel: Kernel
    centre: Tensor
    agents: Tensor
    shares: Tensor
    owners: Tensor
    whitening: Tensor
    dtype: torch.dtype
    seed: int
    backend: str = "auto"
    needs_whole_populations: ClassVar[bool] = True

    @classmethod
    def fit(
        cls,
        store: Store,
        sample: AgentSample,
        kernel: Kernel,
        dtype: torch.dtype,
        seed: int,
        backend: str,
        device: torch.device,
    ) -> "ExactEmbedder":
        states, weights = _everyone(store)
        centre, offsets = torch.from_numpy(sample.centre()), np.r_[0, store.sizes.cumsum()]
        agents = _scaled(states, centre, kernel)
        shares = weights / np.add.reduceat(weights, offsets[:-1]).repeat(store.sizes)
        owners = np.arange(len(store)).repeat(store.sizes)
        tensors = agents, torch.from_numpy(shares), torch.from_numpy(owners)
        identity = torch.eye(len(store), dtype=torch.float64, device=CPU)
        plain = cls(kernel, centre, *tensors, identity, dtype, seed, backend)
        gram, _ = plain._inner_products(states.to(device), offsets, plain.shares.to(device))
        strengths, directions = torch.linalg.eigh(gram.cpu())
        is_resolved = strengths > _RESOLUTION * strengths[-1]
        whitening = directions * strengths.rsqrt().where(is_resolved, 0)
        # An agent of weight zero adds nothing, so no file needs its row.
        kept = {k: getattr(plain, k)[plain.shares > 0] for k in ("agents", "shares", "owners")}
        return replace(plain, whitening=whitening.contiguous(), **kept)

    @property
    def features(self) -> int:
        return len(self.whitening) + 1

    def sums(self, values: Tensor, offsets: np.ndarray, weights: Tensor | None) -> Tensor:
        if (largest := np.diff(offsets).max()) > MOST_AGENTS:
            raise InputError(
                f"a population has {largest:,} agents, and features='exact' takes at most "
                f"{MOST_AGENTS:,}; give a sample of them."
            )
        with_logged, with_itself = self._inner_products(values, offsets, weights)
        coordinates = with_logged @ send(self.whitening, values.device)
        beyond = with_itself - coordinates.square().sum(1)
        # For a logged population that is only rounding, which the root would magnify.
        beyond = beyond.where(beyond > _ROUNDING * with_itself, 0)
        return torch.column_stack([coordinates, beyond.sqrt()])

    def _inner_products(
        self, values: Tensor, offsets: np.ndarray, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each population's inner products with the logged embeddings, and with itself."""
        device, base = values.device, self.kernel.unscaled()
        centre, agents, shares, owners = (
            send(each, device) for each in (self.centre, self.agents, self.shares, self.owners)
        )
        points = _scaled(values, centre, self.kernel)
        weights = points.new_ones(len(points)) if weights is None else weights
        chosen = choose_backend(self.backend, Shape(base, len(centre), 1, torch.float64, device))
        backend = checked(chosen, is_named=self.backend != "auto")
        with_logged = points.new_zeros(len(offsets) - 1, len(self.whitening))
        with_itself = points.new_zeros(len(with_logged))
        # Small populations share a pass over the logged agents, with a column for each.
        firsts = np.unique(offsets[:-1] // _AGENTS_AT_ONCE, return_index=True)[1].tolist()
        for first, stop in pairwise([*firsts, len(with_logged)]):
            own = slice(offsets[first], offsets[stop])
            belongs = np.eye(stop - first).repeat(np.diff(offsets[first : stop + 1]), axis=0)
            masses = send(belongs, device) * weights[own, None]
            at = backend(base, points[own], torch.float64)(torch.cat([agents, points[own]]), masses)
            with_logged[first:stop].index_add_(1, owners, at[: len(agents)].T * shares)
            with_itself[first:stop] = (at[len(agents) :] * masses).sum(0)
        return self.kernel.variance * with_logged, self.kernel.variance * with_itself


def _scaled(values: Tensor, centre: Tensor, kernel: Kernel) -> Tensor:
    lengthscales = send(kernel.lengthscales(len(centre), "inner"), values.device)
    return reined((values - centre) / lengthscales, _REACH)


def _everyone(store: Store) -> tuple[Tensor, np.ndarray]:
    states, weights = [], []
    for name, part in store.parts:
        part.require_finite(name)
        values, given = read_agents(part, slice(0, len(part.values)))
        states.append(to_floats(values).cpu().double())
        weights.append(np.ones(len(values)) if given is None else given)
    return torch.cat(states), np.concatenate(weights)
