"""Whether Triton can run on a device, and launching its kernels there."""

from typing import Any

import torch

from mf_scale.backends.setup.checks import Unavailable
from mf_scale.runtime.devices import on_device_of

_FIRST_WITH_FLOAT64_TILES = 8  # The lowest compute capability that has float64 tensor cores.
OPTIONS = {"enable_fp_fusion": True}  # Not every release fuses multiply-adds by default.


def require_triton(device: torch.device) -> None:
    """Raise `Unavailable` if Triton cannot be imported or does not support `device`."""
    try:
        from triton import knobs
    except ImportError as error:
        raise Unavailable(
            f"it cannot be imported ({error}); install a CUDA build of torch for Linux, which brings it"
        ) from error
    if knobs.runtime.interpret:
        return
    if device.type != "cuda":
        raise Unavailable(f"it runs on CUDA GPUs, not on {device}; use device='cuda'")
    if torch.cuda.get_device_capability(device)[0] < _FIRST_WITH_FLOAT64_TILES:
        raise Unavailable("it needs compute capability 8.0; use an Ampere or later GPU")


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Launch on the GPU that holds the first argument. Triton alone would use the current GPU."""
    with on_device_of(arguments[0]):
        kernel[(programs,)](*arguments, **constants, **OPTIONS)
