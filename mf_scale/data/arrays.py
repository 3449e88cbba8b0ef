"""Turning what users pass into checked arrays, without copying the large ones."""

import math
import re
from typing import Any

import numpy as np
import torch
from scipy import sparse

from mf_scale.errors import InputError
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import spans

Array = np.ndarray | torch.Tensor

_TORCH_FLOATS = np.float32, np.float64
_TIME = re.compile("date|time|duration", re.IGNORECASE)  # How NumPy, pandas and Polars name them.


def as_numbers(name: str, given: Any) -> Array:
    """Check that `given` holds real numbers. Tensors and memory maps are not converted."""
    if isinstance(given, torch.Tensor):
        if given.is_complex() or given.layout != torch.strided:
            raise InputError(f"{name} is a complex or sparse tensor; give dense real numbers.")
        return given.detach()
    require_plain(name, given)
    given = given.toarray() if sparse.issparse(given) else given
    try:
        array = given if isinstance(given, np.memmap) else np.asarray(given)
        if array.dtype == object:
            array = array.astype(np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} is a {type(given).__name__} that is no regular array of numbers ({error})."
        ) from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} holds {array.dtype} values; give real numbers.")
    return array


def require_plain(name: str, given: Any) -> None:
    """Refuse what a conversion to numbers would silently misread: masks, and dates or durations."""
    if any(map(np.ma.is_masked, given if isinstance(given, list | tuple) else [given])):
        raise InputError(f"{name} has masked entries; fill them or leave them out.")
    kinds = list(given.dtypes) if hasattr(given, "columns") and hasattr(given, "dtypes") else []
    if isinstance(given, np.ndarray):
        kinds = [*{type(each) for each in given.flat}] if given.dtype == object else [given.dtype]
    if any(_TIME.match(getattr(each, "__name__", str(each))) for each in kinds):
        raise InputError(
            f"{name} holds dates or durations, whose numbers depend on how they are stored; give "
            "each date as a number, such as the days since a fixed date."
        )


def as_column(name: str, given: Any, rows: int, unit: str) -> np.ndarray:
    """A float64 copy of `given`, which must have `rows` numbers. Errors call a row a `unit`."""
    column = to_numpy(as_numbers(name, given)).astype(np.float64)
    return one_per_row(name, column, rows, unit)


def one_per_row(name: str, array: np.ndarray, rows: int, unit: str) -> np.ndarray:
    if array.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"{name} has shape {array.shape}, but there are {rows:,} {unit}s; "
            f"give one entry per {unit}."
        )
    return array.reshape(rows)


def as_flags(name: str, numbers: np.ndarray) -> np.ndarray:
    wrong = np.argwhere((numbers != 0) & (numbers != 1))
    if len(wrong):
        place = ", ".join(map(str, wrong[0]))
        raise InputError(f"{name}[{place}] is {numbers[tuple(wrong[0])]}; give True or False.")
    return numbers.astype(bool)


def first_non_finite(array: Any) -> tuple[int, ...] | None:
    """The index of the first NaN or infinity, or None. It reads one block at a time."""
    # One sum of the whole array uses every thread, and waits only once for a GPU.
    is_plain = type(array) is np.ndarray and array.flags.carray and array.dtype in _TORCH_FLOATS
    whole = torch.from_numpy(array) if is_plain and not mapped.is_mapped(array) else array
    if isinstance(whole, torch.Tensor) and whole.sum().isfinite():
        return None
    for rows in spans(len(array), max(1, 2**20 // max(1, math.prod(array.shape[1:])))):
        block = mapped.read(array, rows)
        finite = block.isfinite() if isinstance(block, torch.Tensor) else np.isfinite(block)
        if not finite.all():
            row, *rest = np.argwhere(~to_numpy(finite))[0].tolist()
            return (rows.start + row, *rest)
    return None


def describe_non_finite(value: Any) -> str:
    return "NaN" if math.isnan(value) else f"infinite ({float(value)})"


def require_finite(name: str, array: Array) -> None:
    if (index := first_non_finite(array)) is not None:
        raise InputError(
            f"{name}[{', '.join(map(str, index))}] is {describe_non_finite(array[index])}; "
            "fill it in or drop that row."
        )


def require_squarable(name: str, array: np.ndarray) -> None:
    largest = max(float(array.max()), -float(array.min()))
    if largest and not 1e-100 < largest < 1e100:
        raise InputError(f"{name} reaches {largest:.0e}; rescale it to between 1e-100 and 1e100.")


def to_numpy(array: Array) -> np.ndarray:
    if isinstance(array, torch.Tensor):
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
    if np.ma.is_masked(array):
        raise InputError("an array has masked entries; fill them or leave them out.")
    return np.asarray(array)


def to_floats(array: Array) -> torch.Tensor:
    """A contiguous tensor that must not be written to. All but float32 becomes float64."""
    if isinstance(array, np.ndarray):
        dtype = np.float32 if array.dtype == np.float32 else np.float64
        # torch cannot view read-only memory, such as a mapped file.
        return torch.from_numpy(
            np.array(array, dtype, copy=None if array.flags.carray else True, order="C")
        )
    return array.to(torch.float32 if array.dtype == torch.float32 else torch.float64).contiguous()


def like(result: torch.Tensor, given: object) -> Array:
    """`result` as a tensor on the device of `given` if that is a tensor, and otherwise as NumPy."""
    return result.to(given.device) if isinstance(given, torch.Tensor) else to_numpy(result)


def select_rows(rows: Any, count: int) -> np.ndarray:
    """Row numbers from an integer, a slice, integers or a mask."""
    if isinstance(rows, tuple) and len(rows) == 2 and rows[1] is Ellipsis:
        rows = rows[0]  # scikit-learn's splitters index as x[rows, ...].
    picked = np.arange(count)[to_numpy(rows) if isinstance(rows, torch.Tensor) else rows]
    if picked.ndim > 1 or picked.size == 0:
        raise InputError("rows must select at least one row, along one axis.")
    return picked.reshape(-1)
