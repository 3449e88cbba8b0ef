"""Action and episode labels: any numbers or strings, held as codes into a sorted table."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from numbers import Real
from typing import Annotated, Any

import numpy as np
import torch

from mf_scale.data.arrays import to_numpy
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.runtime.text import folded
from mf_scale.storage.records import Codec

MAX_ACTIONS = 256

# A tensor cannot hold strings, so labels are stored as JSON.
Labels = Annotated[
    np.ndarray,
    Codec(
        lambda labels: {"values": labels.tolist(), "dtype": labels.dtype.str},
        lambda tree: np.array(tree["values"], dtype=tree["dtype"]),
    ),
]


@dataclass(frozen=True)
class Constant:
    """The policy that always takes the action `label`."""

    label: Any


def place_of(action: Any, labels: np.ndarray) -> int:
    """The index of an action in `labels`."""
    label = plain_action(action)
    if np.ndim(label) or label not in labels.tolist():
        raise InputError(f"there is no action {label!r}; give one of {labels.tolist()}.")
    return labels.tolist().index(label)


def plain_action(action: Any) -> Any:
    """The label that a `Constant` or an enum stands for."""
    action = action.label if isinstance(action, Constant) else action
    return action.value if isinstance(action, Enum) else action


def warn_of_spellings(where: str, labels: Iterable[object]) -> None:
    """Warn of labels that differ only in letter case or spaces, and so are probably one."""
    first: dict[str, str] = {}
    for label in sorted(map(str, labels)):
        if (other := first.setdefault(folded(label), label)) != label:
            warn(
                f"{where} has both {other!r} and {label!r}, which count as different; if they mean "
                "the same, write them alike.",
                DataWarning,
            )


def as_labels(name: str, given: Any) -> np.ndarray:
    """One label per row, perhaps missing. Lists keep their objects, so 1 never becomes "1"."""
    if isinstance(given, list | tuple):
        items = [item.tolist() if isinstance(item, torch.Tensor) else item for item in given]
        labels = np.array(items, dtype=object)
    elif np.ma.is_masked(given):
        labels = np.array(given.tolist(), dtype=object)  # Masked entries become None.
    else:
        labels = to_numpy(given)
    if labels.ndim == 0 or labels.shape[1:] not in ((), (1,)):
        raise InputError(f"{name} has shape {labels.shape}; give one label per row.")
    return labels.reshape(-1)


def is_missing(labels: np.ndarray) -> np.ndarray:
    if labels.dtype == object:
        return np.array([_is_missing(label) for label in labels], dtype=bool)
    return ~np.isfinite(labels) if labels.dtype.kind == "f" else np.zeros(len(labels), dtype=bool)


def _is_missing(label: object) -> bool:
    return label is None or (isinstance(label, float | np.floating) and not np.isfinite(label))


def encode(
    name: str, labels: np.ndarray, rows: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct labels of `rows` (by default, all), and each row's index in them."""
    rows = np.arange(len(labels)) if rows is None else rows
    labels = labels[rows]
    if (missing := is_missing(labels)).any():
        row = rows[missing.argmax()]
        raise InputError(f"{name}[{row}] is missing, NaN or infinite; fill it in or drop that row.")
    if labels.dtype.kind in "OT":
        labels = _unboxed(name, labels.tolist(), rows)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, errors="backslashreplace")
    if labels.dtype.kind not in "biufU":
        raise InputError(f"{name} holds {labels.dtype} values; give numbers or strings.")
    return np.unique(labels, return_inverse=True)


def _unboxed(name: str, objects: list[Any], rows: np.ndarray) -> np.ndarray:
    items = [item.value if isinstance(item, Enum) else item for item in objects]
    kind = str if isinstance(items[0], str) else Real | np.bool_
    for row, item in zip(rows, items, strict=True):
        if not isinstance(item, kind):
            raise InputError(f"{name}[{row}] is {item!r}; give all numbers or all strings.")
    labels = np.array(items)
    if labels.tolist() != items:
        raise InputError(f"{name} has labels that NumPy would alter; give them as plain strings.")
    return labels


def encode_actions(
    labels: np.ndarray, rows: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    table, codes = encode("actions", labels, rows)
    if len(table) > MAX_ACTIONS:
        raise InputError(
            f"actions has {len(table):,} distinct labels, and the limit is {MAX_ACTIONS}; "
            "round a continuous action to a few levels."
        )
    return table, codes
