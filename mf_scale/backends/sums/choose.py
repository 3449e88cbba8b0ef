"""Choosing a backend for the weighted sums of Fourier features over ragged populations."""

from functools import cache
from importlib import import_module
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from mf_scale.backends.setup.checks import mismatch
from mf_scale.backends.setup.triton_setup import require_triton
from mf_scale.backends.sums.runs import RUN
from mf_scale.errors import report_fallback

_MOST_CHECKED_NUMBERS, _MOST_CHECKED_WAVES = 2**22, 256
_FALLEN_BACK: set[torch.device] = set()


class FeatureSums(Protocol):
    def __call__(
        self,
        values: Tensor,
        offsets: np.ndarray,
        weights: Tensor | None,
        centre: Tensor,
        frequencies: Tensor,
    ) -> Tensor:
        """For each population, the sum over its agents of weight * [cos(2 pi t), sin(2 pi t)].

        The phase t = (value - centre) @ frequencies is in turns. A value that is NaN or infinite
        makes its population's sums NaN.

        Args:
            values: (M, d) float32 or float64, contiguous.
            offsets: (m + 1,) strictly rising, from 0 to M.
            weights: (M,) float64, each at most 1, or None for ones.
            centre: (d,) float64.
            frequencies: (d, F) float64.

        Returns:
            (m, 2 F) float64.
        """


class Sums(NamedTuple):
    """A backend's sums over agents. For `moments`, see `moments_torch.moment_sums`."""

    features: FeatureSums
    moments: FeatureSums


def choose_sums(values: Tensor, weights: Tensor | None, dtype: torch.dtype, waves: int = 1) -> Sums:
    """The fastest backend that reaches the accuracy of `dtype` for agents like `values`."""
    device = values.device
    if name_sums(device, dtype) == "triton":
        # Triton compiles a kernel for each such form, so each is checked.
        form = values.shape[1], values.dtype, weights is not None, min(waves, _MOST_CHECKED_WAVES)
        if fault := sums_fault("triton", device, *form):
            _FALLEN_BACK.add(device)
            report_fallback(f"The embedding fell back to torch. Triton cannot run: {fault}.")
    return load_sums(name_sums(device, dtype))


def name_sums(device: torch.device, dtype: torch.dtype) -> str:
    if dtype != torch.float32 or device in _FALLEN_BACK:
        return "torch"
    return {"cpu": "numba", "cuda": "triton"}.get(device.type, "torch")


@cache
def load_sums(backend: str) -> Sums:
    features, moments = (
        import_module(f"mf_scale.backends.sums.{kind}_{backend}") for kind in Sums._fields
    )
    return Sums(features.feature_sums, moments.moment_sums)


@cache
def sums_fault(
    backend: str,
    device: torch.device,
    width: int,
    dtype: torch.dtype,
    is_weighted: bool,
    waves: int = 5,
) -> str | None:
    """Why a backend fails on `device` for agents of that width and dtype, or None if it works."""
    rng = np.random.default_rng(0)
    sizes = np.array([1, 2, 9, max(min(RUN + 3, _MOST_CHECKED_NUMBERS // width), 1)])
    offsets = np.r_[0, sizes.cumsum()]
    table = rng.normal(size=(offsets[-1], width))
    table[5] *= 1e4  # This agent is so far out that its phases need float64.
    values = torch.from_numpy(table).to(dtype)
    weights = torch.from_numpy(rng.random(len(table))) if is_weighted else None
    centre, scales, frequencies = (
        torch.from_numpy(rng.uniform(0.1, 1, shape)) for shape in (width, width, (width, waves))
    )

    def means(backend: str, device: torch.device) -> Tensor:
        if backend == "triton":
            require_triton(device)
        agents = values.to(device), offsets, None if weights is None else weights.to(device)
        features, moments = load_sums(backend)
        sums = [
            features(*agents, centre.to(device), frequencies.to(device) / width),
            moments(*agents, centre.to(device), scales.to(device)),
        ]
        return torch.cat(sums, dim=1).cpu() / torch.from_numpy(sizes)[:, None]

    return mismatch(lambda: means(backend, device), means("torch", values.device), 1e-4)
