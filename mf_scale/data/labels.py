"""Action and episode labels: any numbers or strings, held as codes into a sorted table.

The label of an action with several levers is a record, with a float64 field for each.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from numbers import Real
from typing import Annotated, Any

import numpy as np
import torch

from mf_scale.data.arrays import one_per_row, to_numpy
from mf_scale.data.names import Names, are_default, names_of, without_index
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.runtime.text import folded
from mf_scale.storage.records import Codec

MAX_ACTIONS = 256

_MOST_MASKED = 32  # Values of one lever.
_MOST_DISCRETE = 16


def _dump(labels: np.ndarray) -> Any:
    """A tensor cannot hold strings, so labels are stored as JSON, unless they are many numbers."""
    if labels.dtype.names:
        return {"rows": torch.from_numpy(as_rows(labels)), "levers": lever_names(labels)}
    is_long = len(labels) > MAX_ACTIONS and labels.dtype.kind in "if"
    return {
        "values": torch.tensor(labels) if is_long else labels.tolist(),
        "dtype": labels.dtype.str,
    }


def _load(tree: Any) -> np.ndarray:
    if "levers" in tree:
        return as_records(tree["rows"].numpy(), tree["levers"])
    return to_numpy(tree["values"]).astype(tree["dtype"])


Labels = Annotated[np.ndarray, Codec(_dump, _load)]


@dataclass(frozen=True)
class Constant:
    """The policy that always takes the action `label`.

    Example:
        >>> env = mf.envs.make("epidemic", agents=50)
        >>> mf.collect(env, mf.Constant(1), n=3).actions.tolist()
        [1, 1, 1]
    """

    label: Any


def as_records(rows: np.ndarray, names: Sequence[str]) -> np.ndarray:
    return np.ascontiguousarray(rows, np.float64).view([(name, "f8") for name in names])[:, 0]


def as_rows(labels: np.ndarray) -> np.ndarray:
    """(n, levers) float64 values."""
    if labels.dtype.names:
        return np.column_stack([labels[name] for name in labels.dtype.names])
    return labels.astype(np.float64).reshape(len(labels), -1)


def is_dial(values: np.ndarray) -> bool:
    """Whether a lever with these logged values is taken for a dial, if no space says what it is."""
    return bool((values % 1).any()) or len(np.unique(values)) > _MOST_DISCRETE


def are_levers(labels: np.ndarray) -> bool:
    """Whether these actions are levers, whatever a fit's `action_space` says."""
    return bool(labels.dtype.names) or len(labels) > MAX_ACTIONS


def lever_names(labels: np.ndarray) -> list[str]:
    return list(labels.dtype.names or ["action"])


def given_names(levers: Sequence[str]) -> Names:
    """None for levers that came from an array, or for a lone one."""
    return None if len(levers) == 1 or (*levers,) == _numbered_levers(len(levers)) else (*levers,)


def _numbered_levers(count: int) -> tuple[str, ...]:
    return tuple(f"lever {k}" for k in range(count))


def masked_levels(labels: np.ndarray) -> tuple[tuple[int, float], ...]:
    """The lever and value of each column of a mask: all those of levers with a few whole values."""
    found = []
    for lever, column in enumerate(as_rows(labels).T):
        values = np.unique(column)
        if not are_levers(labels) or (len(values) <= _MOST_MASKED and not (values % 1).any()):
            found += [(lever, value) for value in values.tolist()]
    return tuple(found)


def mask_labels(names: Sequence[str], masked: Sequence[Sequence[float]]) -> np.ndarray:
    """Such as "testing=1". A lone lever's are its values."""
    form = "{name}={value:.15g}" if len(names) > 1 else "{value:.15g}"
    return np.array([form.format(name=names[int(k)], value=value) for k, value in masked], str)


def mask_columns(labels: np.ndarray) -> np.ndarray:
    """What the columns of a log's masks are about."""
    return mask_labels(lever_names(labels), masked_levels(labels)) if are_levers(labels) else labels


def columns_needed(labels: np.ndarray) -> np.ndarray:
    """(labels, any) the columns of a mask that must all allow each action."""
    if not are_levers(labels):
        return np.arange(len(labels))[:, None]
    rows, masked = as_rows(labels), np.array(masked_levels(labels)).reshape(-1, 2)
    levers, firsts = np.unique(masked[:, 0].astype(int), return_index=True)
    places = [np.unique(rows[:, k], return_inverse=True)[1] for k in levers]
    return firsts + np.array(places, int).reshape(-1, len(labels)).T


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


def as_actions(given: Any) -> np.ndarray:
    """`as_labels`, which also takes a row of numbers for each action."""
    given = given.tolist() if np.ma.is_masked(given) else without_index(given)
    rows = np.array(given, dtype=object) if isinstance(given, list | tuple) else to_numpy(given)
    if rows.ndim != 2 or rows.shape[1] < 2:
        return as_labels("actions", given)
    names = names_of(given)
    if not names or are_default(names) or len({*names} - {""}) < len(names):
        names = _numbered_levers(rows.shape[1])
    try:
        return as_records(rows, names)
    except (TypeError, ValueError):
        raise InputError(
            "actions has several columns, and not only numbers; number each lever's values."
        ) from None


def is_missing(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.names:
        return ~np.isfinite(as_rows(labels)).all(axis=1)
    if labels.dtype == object:
        return np.array([_is_missing(label) for label in labels], dtype=bool)
    return ~np.isfinite(labels) if labels.dtype.kind == "f" else np.zeros(len(labels), dtype=bool)


def _is_missing(label: object) -> bool:
    is_none = label is None or type(label).__name__ == "NAType"  # pandas need not be loaded.
    return is_none or (isinstance(label, float | np.floating) and not np.isfinite(label))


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
    if labels.dtype.kind not in "biufU" and not labels.dtype.names:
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


def as_episodes(given: Any, rows: int, unit: str) -> tuple[np.ndarray, np.ndarray]:
    """`encode` for one label in each of `rows`, which errors call a `unit`."""
    return encode("episodes", one_per_row("episodes", as_labels("episodes", given), rows, unit))


def encode_actions(
    labels: np.ndarray, rows: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    table, codes = encode("actions", labels, rows)
    if len(table) > MAX_ACTIONS and table.dtype.kind == "U":
        raise InputError(
            f"actions has {len(table):,} distinct labels, and the limit is {MAX_ACTIONS}; "
            "give a continuous action as numbers."
        )
    return table, codes
