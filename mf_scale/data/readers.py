"""Batches stored as NumPy arrays: an .npz file, a folder of .npy files, or a folder of either."""

import difflib
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mf_scale.data.agents import AgentTransitions
from mf_scale.data.chunks import join
from mf_scale.data.logs import Log, independent, trajectories
from mf_scale.data.numpy_files import read_arrays
from mf_scale.data.populations import Populations, as_populations
from mf_scale.errors import InputError, warn
from mf_scale.storage.files import PathLike, in_natural_order

_POPULATION_KEYS = ("states", "next_states", "populations")
_DECISION = ("states", "actions", "rewards")
_TRANSITION = (*_DECISION, "next_states")
_TRAJECTORY = ("populations", "actions", "rewards", "episodes")
_DETAILS = ("offsets", "weights", "context", "allowed")
_KNOWN_KEYS = (
    *_POPULATION_KEYS,
    *("actions", "rewards", "terminals", "episodes", "propensities", "clusters"),
    *(f"{name}_{detail}" for name in _POPULATION_KEYS for detail in _DETAILS),
)
_USUAL_MISNAMINGS = dict.fromkeys(("done", "dones", "terminated"), "terminals")
_USUAL_MISNAMINGS |= dict.fromkeys(("propensity", "pscore", "action_probs"), "propensities")
_USUAL_MISNAMINGS |= {detail: f"states_{detail}" for detail in _DETAILS}


def read_log(path: PathLike) -> Log:
    """Read the batch at `path`, or join the shards in that folder."""
    if shards := _shards(Path(path)):
        readers = [(str(shard), partial(_read_batch, shard)) for shard in shards]
        return join(partial(iter, readers), [_size(shard) for shard in shards])
    return _read_batch(path)


def read_agent_transitions(path: PathLike) -> AgentTransitions:
    """Read one batch in which `actions` has an entry for each agent."""
    arrays = _read_arrays(path)
    if np.any(arrays.get("terminals", False)):
        raise InputError(f"{path} has terminals; with per-agent actions, leave them out.")
    optional = {key: arrays.get(key) for key in ("episodes", "propensities", "clusters")}
    with naming(path):
        if "next_states" in arrays:
            return AgentTransitions(*_required(arrays, *_TRANSITION), **optional)
        return AgentTransitions(*_required(_as_one_if_flat(arrays), *_DECISION), **optional)


def holds_decisions(path: PathLike) -> bool:
    """Whether the batch has an action for each agent, and no next states."""
    names: set[str] = set()

    def note(key: str) -> bool:
        names.add(key)
        return False

    read_arrays(path, note)
    if "next_states" in names or not {"states", "actions"} <= names:
        return False
    arrays = read_arrays(path, ("states", "actions").__contains__)
    return arrays["actions"].size == math.prod(arrays["states"].shape[:-1])


def log_of_arrays(name: object, arrays: Mapping[str, Any]) -> Log:
    """Build a log from arrays that have the same names as in an .npz file."""
    arrays = {key: arrays[key] for key in arrays if _is_known(name, str(key))}
    if "clusters" in arrays:
        warn(f"{name}: the array 'clusters' is ignored without per-agent actions.", UserWarning)
    optional = {key: arrays.get(key) for key in ("terminals", "propensities")}
    with naming(name):
        if _holds_trajectories(arrays):
            return trajectories(*_required(arrays, *_TRAJECTORY), **optional)
        optional["episodes"] = arrays.get("episodes")
        return independent(*_required(arrays, *_TRANSITION), **optional)


def read_populations(path: PathLike, may_be_flat: bool = False) -> Iterator[Populations]:
    """The `states` or `populations` of a batch or of each of its shards, or a single .npy array."""
    for each in _shards(Path(path)) or [Path(path)]:
        arrays = _as_one_if_flat(_read_arrays(each)) if may_be_flat else _read_arrays(each)
        with naming(each):
            yield from _required(arrays, "populations" if _holds_trajectories(arrays) else "states")


@contextmanager
def naming(where: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"in {where}, {error}") from None


def _shards(path: Path) -> list[Path]:
    """The .npz files and folders of .npy files below a folder, unless it holds a batch itself."""
    if not path.is_dir():
        return []
    shards: list[Path] = []
    for entry in in_natural_order(path.iterdir()):
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if not entry.exists():
            raise InputError(f"{entry} is a link to nothing; restore its target or remove it.")
        if inside := _shards(entry):
            shards += inside
        elif entry.suffix.lower() == ".npz" or any(entry.glob("*.npy")):
            shards.append(entry)
    if shards and any((path / f"{key}.npy").exists() for key in _POPULATION_KEYS):
        ignored = f"{shards[0]} and any other shards in it"
        warn(f"{path} holds a batch, so {ignored} are ignored.", UserWarning)
        return []
    if shards and (loose := next(path.glob("[!.]*.npy"), None)):
        warn(f"{loose} is ignored, since each shard must hold all of its own arrays.", UserWarning)
    return shards


def _size(shard: Path) -> int:
    return sum(file.stat().st_size for file in (shard, *shard.glob("*")) if file.is_file())


def _read_batch(path: PathLike) -> Log:
    return log_of_arrays(path, _read_arrays(path))


def _as_one_if_flat(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """(N, d) states without offsets are one population."""
    if "states" not in arrays or arrays["states"].ndim != 2 or "states_offsets" in arrays:
        return arrays
    return arrays | {"states": arrays["states"][None]}


def _holds_trajectories(arrays: Mapping[str, Any]) -> bool:
    return "populations" in arrays and "states" not in arrays


def _read_arrays(path: PathLike) -> dict[str, np.ndarray]:
    return read_arrays(path, partial(_is_known, path))


def _is_known(path: object, key: str) -> bool:
    """Whether `key` names an array of a log. It warns if not, since the name may be misspelt."""
    if key in _KNOWN_KEYS:
        return True
    close = difflib.get_close_matches(key.lower(), _KNOWN_KEYS, n=1, cutoff=0.8)
    meant = close[0] if close else _USUAL_MISNAMINGS.get(key.lower())
    hint = f"; if it is meant as {meant!r}, rename it" if meant else ""
    warn(f"{path}: the array {key!r} is ignored{hint}.", UserWarning)
    return False


def _required(arrays: Mapping[str, Any], *keys: str) -> list[Any]:
    """Those arrays, with each batch of populations joined to its details."""
    if missing := [key for key in keys if key not in arrays]:
        raise InputError(
            f"there is no array named {' or '.join(missing)}; it needs {', '.join(keys)}."
        )
    return [_populations(key, arrays) if key in _POPULATION_KEYS else arrays[key] for key in keys]


def _populations(name: str, arrays: Mapping[str, Any]) -> Populations:
    details = {key: arrays[f"{name}_{key}"] for key in _DETAILS if f"{name}_{key}" in arrays}
    if not details:
        return as_populations(name, arrays[name])
    with naming(name):
        return Populations(arrays[name], **details)
