"""One log out of many, whose agents are read again for each pass instead of being kept."""

import zlib
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from mf_scale.data.arrays import to_numpy
from mf_scale.data.labels import encode_actions
from mf_scale.data.logs import Log
from mf_scale.data.steps import Steps
from mf_scale.data.store import Part, Store
from mf_scale.errors import InputError, warn

NamedLogs = Callable[[], Iterator[tuple[str, Log]]]


class _Record(NamedTuple):
    """What is kept of a chunk."""

    name: str
    steps: Steps
    episodes: np.ndarray | None
    populations: int
    is_trajectories: bool
    fingerprint: int


class _Parts:
    """The chunks' populations. The first pass records the chunks, and later ones must agree."""

    def __init__(self, named_logs: NamedLogs) -> None:
        self._named_logs = named_logs
        self.records: list[_Record] = []

    def __iter__(self) -> Iterator[Part]:
        for name, log in self._repeat() if self.records else self._record():
            for part_name, part in log.store.parts:
                yield f"{part_name} of {name}", part

    def _record(self) -> Iterator[tuple[str, Log]]:
        for name, log in self._named_logs():
            is_trajectories = next(iter(log.store.parts))[0] == "populations"
            self.records.append(
                _Record(
                    name,
                    log.steps,
                    log.episodes,
                    len(log.store),
                    is_trajectories,
                    _fingerprint(log),
                )
            )
            yield name, log
        if not self.records:
            raise InputError("there are no chunks; give at least one.")

    def _repeat(self) -> Iterator[tuple[str, Log]]:
        for record, found in zip_longest(self.records, self._named_logs()):
            if not (record and found and record.fingerprint == _fingerprint(found[1])):
                raise InputError(
                    f"{(record or found)[0]} is not what it was on the first pass; give the same "
                    "chunks in the same order each time, with any random numbers seeded inside."
                )
            yield found


def join(named_logs: NamedLogs) -> Log:
    """The log that the chunks would make if they were put end to end."""
    parts = _Parts(named_logs)
    store, records = Store(parts), parts.records
    steps = [record.steps for record in records]
    firsts = np.cumsum([0] + [record.populations for record in records[:-1]])
    shifts = firsts.repeat(list(map(len, steps)))
    state, reward, next_state, terminal = (
        np.concatenate([getattr(each, column) for each in steps])
        for column in ("state", "reward", "next_state", "terminal")
    )
    labels, places = encode_actions(_end_to_end("actions", records, [s.labels for s in steps]))
    action = _recoded(places, [(len(each.labels), each.action) for each in steps])
    episodes, episode = _episodes(records)
    joined = Steps(labels, state + shifts, action, reward, next_state + shifts, terminal, episode)
    return Log(store, joined, episodes)


def _episodes(records: list[_Record]) -> tuple[np.ndarray | None, np.ndarray | None]:
    labelled = [(record.episodes, record.steps.episode) for record in records]
    if all(table is None for table, _ in labelled):
        return None, None
    tables, codes = [], []
    for record, (table, code) in zip(records, labelled, strict=True):
        if table is None or code is None:
            raise InputError(f"{record.name} has no episodes; give them in every chunk or in none.")
        tables.append(table)
        codes.append((len(table), code))
    episodes, places = np.unique(_end_to_end("episodes", records, tables), return_inverse=True)
    is_run = np.repeat([record.is_trajectories for record in records], list(map(len, tables)))
    if len(cut := np.flatnonzero(np.bincount(places[is_run]) > 1)):
        warn(
            f"{len(cut):,} episodes, such as {episodes[cut[0]].item()!r}, appear in several chunks. "
            "Steps are not joined across chunks, so each cut loses a transition unless the next "
            "chunk begins with the same step again. Separate runs need separate labels.",
            UserWarning,
        )
    return episodes, _recoded(places, codes)


def _end_to_end(what: str, records: list[_Record], tables: list[np.ndarray]) -> np.ndarray:
    for record, table in zip(records, tables, strict=True):
        if (table.dtype.kind == "U") != (tables[0].dtype.kind == "U"):
            raise InputError(
                f"the {what} of {records[0].name} and {record.name} differ in type; give all "
                "numbers or all strings."
            )
    return np.concatenate(tables)


def _recoded(places: np.ndarray, coded: list[tuple[int, np.ndarray]]) -> np.ndarray:
    """Codes into the merged table, from each chunk's table size and codes."""
    tables = np.split(places, np.cumsum([size for size, _ in coded])[:-1])
    return np.concatenate([table[codes] for table, (_, codes) in zip(tables, coded, strict=True)])


def _fingerprint(log: Log) -> int:
    """Of the steps, the sizes and each part's first and last agent. It spares reading the rest."""
    steps, crc = log.steps, 0
    ends = [
        to_numpy(part._read(slice(agent, agent + 1))[0])
        for _, part in log.store.parts
        for agent in (0, len(part.values) - 1)
    ]
    for array in (steps.action, steps.reward, steps.next_state, log.store.sizes, *ends):
        crc = zlib.crc32(array.tobytes(), crc)
    return crc
