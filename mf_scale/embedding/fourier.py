"""The mean embedding: random Fourier features, averaged over each population."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.features import choose_feature_sums
from mf_scale.data.arrays import to_floats
from mf_scale.data.populations import Populations
from mf_scale.data.store import Store
from mf_scale.embedding.pilot import Pilot
from mf_scale.embedding.spectra import draw_frequencies
from mf_scale.errors import InputError
from mf_scale.kernels import INNER_NAMES, Kernel, parse_kernel
from mf_scale.runtime.archive import Tree
from mf_scale.runtime.devices import dtype_name
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.options import is_auto, whole_number
from mf_scale.runtime.progress import Advance, ignore

_DEFAULT_FEATURES = 512
_MOST_FEATURES = 2**20
_NOISE_DRAWS = 2048
_AGENTS_PER_DRAW = 32


def parse_inner(inner: Any) -> Kernel:
    return parse_kernel("inner", inner, INNER_NAMES, default="multiscale")


def parse_features(features: Any) -> int:
    if is_auto(features):
        return _DEFAULT_FEATURES
    count = whole_number("features", features, least=2, most=_MOST_FEATURES)
    if count % 2:
        raise InputError(f"features is {count}; give an even number, as sines pair with cosines.")
    return count


@dataclass(frozen=True, eq=False)
class FourierEmbedder:
    """mu_p = the mean over p's agents of [cos(2 pi t), sin(2 pi t)] / sqrt(F).

    The phase is t = (s - centre) @ frequencies, with `frequencies` (d, F) in turns per unit.
    """

    kernel: Kernel
    centre: Tensor
    frequencies: Tensor
    dtype: torch.dtype
    seed: int

    @classmethod
    def fit(
        cls, pilot: Pilot, kernel: Kernel, features: int, dtype: torch.dtype | None, seed: int
    ) -> "FourierEmbedder":
        if kernel.lengthscale is None:
            kernel = kernel.with_lengthscale(pilot.lengthscales(seed))
        centre = pilot.centre()
        angular = draw_frequencies(kernel.name, len(centre), features // 2, seed)
        turns = angular / (2 * math.pi * kernel.lengthscales(len(centre), "inner"))
        frequencies = torch.from_numpy(turns.T.copy())
        return cls(kernel, torch.from_numpy(centre), frequencies, dtype or torch.float32, seed)

    @property
    def features(self) -> int:
        return 2 * self.frequencies.shape[1]

    @property
    def _amplitude(self) -> float:
        return math.sqrt(2 * self.kernel.variance / self.features)

    def embed(
        self, store: Store, budget: Budget, advance: Advance = ignore, out: Tensor | None = None
    ) -> Tensor:
        """(m, 1, D). The middle axis is for actions, which these features do not see."""
        if out is None:
            out = torch.empty(len(store), 1, self.features, dtype=self.dtype, device=budget.device)
        done = 0
        for name, part in store.parts.items():
            for means in self.stream(name, part, budget, advance):
                out[done : done + len(means), 0] = means
                done += len(means)
        return out

    def stream(
        self, name: str, populations: Populations, budget: Budget, advance: Advance = ignore
    ) -> Iterator[Tensor]:
        """The embeddings in order, as (rows, D) blocks, reading a bounded run of agents at a time."""
        if populations.width != len(self.centre):
            raise InputError(
                f"{name} has {populations.width} columns, but the model was fitted on "
                f"{len(self.centre)}; give the same columns in the same order."
            )
        device, weights = budget.device, populations.weights
        _, feature_sums = choose_feature_sums(device, self.dtype)
        centre, frequencies = self.centre.to(device), self.frequencies.to(device)
        totals = (
            populations.sizes
            if weights is None
            else np.add.reduceat(weights, populations.offsets[:-1])
        )
        most_agents = budget.block_rows(populations.width * populations.values.itemsize)
        unfinished: Tensor | float = 0.0
        for block in populations.blocks(most_agents, budget.block_rows(16 * self.features)):
            values = to_floats(populations.values[block.agents], device)
            total = totals[block.populations]
            if weights is None:
                means = feature_sums(values, block.offsets, None, centre, frequencies)
                means *= to_floats(self._amplitude / total, device)[:, None]
            else:
                shares = to_floats(
                    weights[block.agents] / total.repeat(np.diff(block.offsets)), device
                )
                means = feature_sums(values, block.offsets, shares, centre, frequencies)
                means *= self._amplitude
            if not means.sum().isfinite():
                populations.require_finite(name)
                raise InputError(f"{name} holds values so large that they overflow; rescale them.")
            means[0] += unfinished
            is_cut = block.agents.stop < populations.offsets[block.populations.stop]
            unfinished = means[-1] if is_cut else 0.0
            advance(len(values))
            if len(means) > is_cut:
                yield means[: len(means) - int(is_cut)].to(self.dtype)

    def sampling_noise(self, pilot: Pilot, device: torch.device) -> Tensor:
        """(draws, D) vectors with the covariance of an embedding's error from having N agents only.

        Half the squared difference of two agents' features estimates their variance, so a draw is
        a feature sum with alternating signs.
        """
        count, kept, width = pilot.agents.shape
        owners = np.arange(min(_NOISE_DRAWS, 8 * count)) % count
        picks = np.random.default_rng([self.seed, 3]).integers(
            kept, size=(len(owners), _AGENTS_PER_DRAW)
        )
        values = to_floats(pilot.agents[owners[:, None], picks].reshape(-1, width), device)
        size = (_AGENTS_PER_DRAW * np.maximum(pilot.sizes[owners] - 1, 1)) ** -0.5
        signed = to_floats(np.outer(size, np.resize([1, -1], _AGENTS_PER_DRAW)).ravel(), device)
        offsets = np.arange(len(owners) + 1) * _AGENTS_PER_DRAW
        _, feature_sums = choose_feature_sums(device, self.dtype)
        draws = feature_sums(
            values, offsets, signed, self.centre.to(device), self.frequencies.to(device)
        )
        return draws.mul_(self._amplitude).float()

    def to_tree(self) -> Tree:
        return {
            "type": "fourier",
            "kernel": self.kernel.to_dict(),
            "centre": self.centre,
            "frequencies": self.frequencies,
            "dtype": dtype_name(self.dtype),
            "seed": self.seed,
        }

    @classmethod
    def from_tree(cls, tree: Tree) -> "FourierEmbedder":
        kernel, dtype = parse_inner(tree["kernel"]), getattr(torch, tree["dtype"])
        return cls(kernel, tree["centre"], tree["frequencies"], dtype, tree["seed"])
