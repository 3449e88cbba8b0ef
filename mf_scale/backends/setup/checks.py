"""Comparing a compiled kernel with torch on each device, before the kernel is first used there."""

import math
from collections.abc import Callable
from textwrap import shorten

import torch
from torch import Tensor


class Unavailable(Exception):
    """A backend cannot run here. The message says why, and how to mend it."""


def mismatch(run: Callable[[], Tensor], expected: Tensor, tolerance: float) -> str | None:
    """Why `run` does not give `expected`, or None if it does."""
    try:
        error = float((run().cpu() - expected).abs().nan_to_num(nan=math.inf).max())
    except Unavailable as refusal:
        return str(refusal)
    except torch.OutOfMemoryError:
        raise  # Running out of memory does not mean that the kernel is faulty.
    except Exception as failure:  # Compilers and drivers raise many types of exception.
        lines = str(failure).strip().splitlines() or [""]
        return (
            f"it failed to compile or run ({type(failure).__name__}: {shorten(lines[-1], 200)}); "
            "check that the C compiler, Python's headers and the GPU's driver work"
        )
    if error <= tolerance:
        return None
    return (
        f"it is off by {error:.1e} from torch on a small input; install the release that this "
        "torch was built with, and empty its cache"
    )
