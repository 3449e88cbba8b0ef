"""Where the arithmetic runs, and in what precision."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, is_dataclass, replace
from operator import is_not
from textwrap import shorten
from typing import Any, TypeVar, cast

import numpy as np
import torch

from mf_scale.errors import InputError
from mf_scale.runtime.options import is_auto, one_of

Record = TypeVar("Record", bound=Any)

CPU = torch.device("cpu")


def resolve_device(device: str | torch.device) -> torch.device:
    """The named device, after a check that float64 works there. "auto" prefers a CUDA GPU."""
    if is_auto(device):
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, dtype=torch.float64, device=torch.device(device))
        probe.item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = shorten(str(error), 120)
        raise InputError(
            f"device {device!r} cannot be used ({reason}); try device='cpu'."
        ) from None
    return probe.device


def is_named_by(option: str | torch.device, device: torch.device) -> bool:
    """Whether the option allows `device`. This is far quicker than resolving it."""
    if is_auto(option):
        return device != CPU or not torch.cuda.is_available()
    return str(option) in (device.type, f"{device.type}:{device.index or 0}")


def resolve_dtype(dtype: Any) -> torch.dtype | None:
    """float32 or float64 from a name, a NumPy type or a torch type; None for "auto"."""
    name = one_of("dtype", dtype_name(dtype), ("auto", "float32", "float64"))
    return None if name == "auto" else getattr(torch, name)


def dtype_name(dtype: Any) -> str:
    return str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")


def float32_products_are_safe(device: torch.device) -> bool:
    """Whether float32 matrix products have full precision, which a program can switch off.

    On a GPU the answer is always no, so that TF32 settings cannot affect the results.
    """
    library: Any = torch.backends.mkldnn
    is_reduced = library.matmul.fp32_precision not in ("none", "ieee")
    return device.type == "cpu" and not is_reduced and not torch.is_autocast_enabled("cpu")


def on_device_of(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """Makes the tensor's GPU the current one for a while, if it is on one."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def moved_to(record: Record, device: torch.device) -> Record:
    """With the tensors of all its dataclasses, tuples and lists on `device`. The rest is shared."""
    given: Any = record
    if isinstance(given, torch.Tensor):
        return cast(Record, given.to(device))
    if isinstance(given, list | tuple):
        parts = [moved_to(each, device) for each in given]
        make: Any = getattr(given, "_make", type(given))
        return make(parts) if any(map(is_not, parts, given)) else record
    if not is_dataclass(type(given)):
        return record
    own = {each.name: getattr(given, each.name) for each in fields(given) if each.init}
    moved = {k: new for k, old in own.items() if (new := moved_to(old, device)) is not old}
    return replace(given, **moved) if moved else record
