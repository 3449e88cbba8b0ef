"""One log out of many, whose agents are read again for each pass instead of being kept."""

import zlib
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.arrays import to_numpy
from mf_scale.data.labels import encode_actions
from mf_scale.data.logs import Log
from mf_scale.data.steps import Steps
from mf_scale.data.store import Part, Store
from mf_scale.errors import EmptyError, InputError, warn

# Starts a pass: each chunk's name, and the function that reads it.
Chunks = Callable[[], Iterator[tuple[str, Callable[[], Log]]]]

_FINGERPRINTED_AGENTS = 16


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

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self.records: list[_Record] = []
        self.skipped: set[str] = set()

    def __iter__(self) -> Iterator[Part]:
        for name, log in self._repeat() if self.records else self._record():
            for part_name, part in log.store.parts:
                yield f"{part_name} of {name}", part

    def _named_logs(self) -> Iterator[tuple[str, Log]]:
        for name, read in self._chunks():
            try:
                yield name, read()
            except EmptyError:
                self.skipped.add(name)

    def _record(self) -> Iterator[tuple[str, Log]]:
        for name, log in self._named_logs():
            self.records.append(
                _Record(
                    name,
                    log.steps,
                    log.episodes,
                    len(log.store),
                    log.is_trajectories,
                    _fingerprint(log),
                )
            )
            yield name, log
        if not self.records:
            raise InputError("there are no chunks with a transition; give at least one.")
        if self.skipped:
            warn(
                f"{len(self.skipped):,} chunks hold no transition and are skipped, such as "
                f"{min(self.skipped)}.",
                UserWarning,
            )

    def _repeat(self) -> Iterator[tuple[str, Log]]:
        for record, found in zip_longest(self.records, self._named_logs()):
            if not (record and found and record.fingerprint == _fingerprint(found[1])):
                raise InputError(
                    f"{(record or found)[0]} is not what it was on the first pass; give the same "
                    "chunks in the same order each time, with any random numbers seeded inside."
                )
            yield found


def join(chunks: Chunks) -> Log:
    """The log that the chunks would make if they were put end to end."""
    parts = _Parts(chunks)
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
    return Log(store, joined, episodes, all(record.is_trajectories for record in records))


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
    """Of all but the agents, and of a few of those. It spares reading the rest."""
    steps, store, crc = log.steps, log.store, 0
    arrays: list[Any] = [*vars(steps).values(), store.sizes, store.context, store.allowed]
    for _, part in store.parts:
        for agent in np.linspace(0, len(part.values) - 1, _FINGERPRINTED_AGENTS).astype(int):
            arrays += part._read(slice(agent, agent + 1))
    for array in arrays:
        if array is not None:
            crc = zlib.crc32(to_numpy(array).tobytes(), crc)
    return crc
