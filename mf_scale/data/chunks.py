"""Joining chunks into one log, whose agents are read again on each pass instead of being kept."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import count, zip_longest
from typing import Any, NamedTuple

import numpy as np

from mf_scale.data.labels import Labels, encode_actions, lever_names, mask_columns
from mf_scale.data.logs import Log
from mf_scale.data.steps import Steps
from mf_scale.data.store import Outline, Part, Store
from mf_scale.errors import DataWarning, EmptyError, InputError, warn
from mf_scale.parallel.ranks import Ranks, alone, current_ranks
from mf_scale.runtime.blocks import balance
from mf_scale.storage.records import from_tree, stored, to_tree
from mf_scale.storage.trees import digest

# Starts a pass over the chunks. It yields each one's name and a function that reads it.
Chunks = Callable[[], Iterator[tuple[str, Callable[[], Log]]]]


@stored()
class _Record(NamedTuple):
    """Everything about a chunk except its agents. This stays in memory between passes."""

    number: int
    name: str
    steps: Steps
    episodes: Labels | None
    outlines: list[Outline]
    is_trajectories: bool
    fingerprint: str

    @classmethod
    def of(cls, number: int, name: str, log: Log) -> "_Record":
        outlines = [each._replace(name=f"{each.name} of {name}") for each in log.store.outlines]
        return cls(
            number, name, log.steps, log.episodes, outlines, log.is_trajectories, _fingerprint(log)
        )


class _ChunkedStore(Store):
    """A store that reads the chunks again on each pass, and checks that they have not changed."""

    def __init__(
        self,
        chunks: Chunks,
        records: list[_Record],
        names: list[str],
        costs: Sequence[int] | None,
        actions: np.ndarray,
    ) -> None:
        self._chunks, self._names, self._costs = chunks, names, costs
        self._fingerprints = {record.number: record.fingerprint for record in records}
        self._chunk_of_part = [record.number for record in records for _ in record.outlines]
        super().__init__(self, [each for record in records for each in record.outlines], actions)

    def __iter__(self) -> Iterator[Part]:
        return (part for _, part in self.select(range(len(self.outlines))))

    def select(self, places: Collection[int]) -> Iterator[tuple[int, Part]]:
        # The chunks that were empty are read too, as they must stay so.
        skipped = self._fingerprints.keys() - {self._chunk_of_part[place] for place in places}
        entries = _read(self._chunks, lambda number: number not in skipped)
        for number, (known, entry) in enumerate(zip_longest(self._names, entries)):
            if known is None or entry is None:
                raise _changed(known or entry[0])
            name, log = entry
            found = None if log is None else _fingerprint(log)
            if number not in skipped and found != self._fingerprints.get(number):
                raise _changed(name)
            if log is not None:
                first = bisect_left(self._chunk_of_part, number)
                inside = [k for k in range(len(log.store.outlines)) if first + k in places]
                for k, (_, populations) in log.store.select(inside):
                    name = self.outlines[first + k].name
                    yield first + k, (name, populations.aligned(self.names, name))

    def readers(self, ranks: int) -> list[int]:
        return list(map(_reader(self._costs, ranks), self._chunk_of_part))

    def fingerprint(self) -> str:
        return digest({"chunks": list(self._fingerprints.values())})


def join(chunks: Chunks, costs: Sequence[int] | None = None) -> Log:
    """Concatenate the chunks into one log.

    Inside a `together` block, the ranks divide the chunks by their `costs`, or else take turns.
    """
    records, names = _record(chunks, costs, current_ranks())
    if not records:
        raise InputError("there are no chunks with a transition; give at least one.")
    if skipped := set(names) - {record.name for record in records}:
        warn(
            f"{len(skipped):,} chunks hold no transition and are skipped, such as {min(skipped)}.",
            UserWarning,
        )
    first: dict[str, str] = {}
    for record in records:
        if (original := first.setdefault(record.fingerprint, record.name)) != record.name:
            warn(
                f"{record.name} repeats {original}, so it counts twice; give it once.", DataWarning
            )
            break
    counts = [sum(len(each.sizes) for each in record.outlines) for record in records]
    firsts = np.cumsum([0, *counts[:-1]])
    episodes, episode = _episodes(records)
    steps = joined_steps({record.name: record.steps for record in records}, firsts, episode)
    store = _ChunkedStore(chunks, records, names, costs, mask_columns(steps.labels))
    return Log(store, steps, episodes, all(record.is_trajectories for record in records))


def joined_steps(named: dict[str, Steps], firsts: np.ndarray, episode: np.ndarray | None) -> Steps:
    """Each part's populations are numbered from its entry in `firsts`. `episode` is the result's."""
    steps, (first, *_) = list(named.values()), named
    for name, each in named.items():
        if (each.labels.dtype.kind == "U") != (steps[0].labels.dtype.kind == "U"):
            raise InputError(
                f"the actions of {first} and {name} differ in type; give all numbers or all strings."
            )
        if each.labels.dtype.names != steps[0].labels.dtype.names:
            raise InputError(
                f"the levers of {first} are {lever_names(steps[0].labels)}, and those of {name} are "
                f"{lever_names(each.labels)}; give the same ones, in the same order."
            )
        if (each.propensity is None) != (steps[0].propensity is None):
            lacking = name if each.propensity is None else first
            raise InputError(f"{lacking} has no propensities; give them in every part or in none.")
    shifts = firsts.repeat(list(map(len, steps)))

    def column(name: str) -> Any:
        parts = [getattr(each, name) for each in steps]
        return None if parts[0] is None else np.concatenate(parts)

    tables = [each.labels for each in steps]
    labels, places = encode_actions(np.concatenate(tables))
    return Steps(
        labels=labels,
        state=column("state") + shifts,
        action=_recoded(places, tables, [each.action for each in steps]),
        reward=column("reward"),
        next_state=column("next_state") + shifts,
        terminal=column("terminal"),
        episode=episode,
        propensity=column("propensity"),
    )


def _record(
    chunks: Chunks, costs: Sequence[int] | None, ranks: Ranks
) -> tuple[list[_Record], list[str]]:
    """Make the first pass. Returns the records of the non-empty chunks, and the names of all."""
    reader, records, names, first = _reader(costs, ranks.size), [], [], None

    def is_read(number: int) -> bool:
        # Chunks from a function have no file names, so the ranks compare the first chunk.
        return reader(number) == ranks.rank or (number == 0 and costs is None)

    for number, (name, log) in enumerate(_read(chunks, is_read)):
        ranks.check()
        names.append(name)
        if log is None:
            continue
        record = _Record.of(number, name, log)
        if number == 0 and costs is None:
            first = record.fingerprint
        if reader(number) == ranks.rank:
            records.append(record)
    if ranks.size > 1:
        listed = digest({"names": names, "costs": costs})
        ranks.require_same(
            {"the number of chunks": len(names), "their files": listed, "their first chunk": first}
        )
        found = ranks.gathered({"records": to_tree(records)})
        records = [from_tree(_Record, tree) for each in found for tree in each["records"]]
    return sorted(records, key=lambda record: record.number), names


def _reader(costs: Sequence[int] | None, ranks: int) -> Callable[[int], int]:
    """A function from a chunk's number to the rank that reads it."""
    return (lambda number: number % ranks) if costs is None else balance(costs, ranks).__getitem__


def _read(chunks: Chunks, is_wanted: Callable[[int], bool]) -> Iterator[tuple[str, Log | None]]:
    """Each chunk's name, and its log if that is wanted and not empty."""
    with alone():
        entries = chunks()
    for number in count():
        log = None
        # A chunk may itself consist of chunks, which this rank must then read without the others.
        with alone():
            if (entry := next(entries, None)) is None:
                return
            with suppress(EmptyError):
                log = entry[1]() if is_wanted(number) else None
        yield entry[0], log


def _changed(name: str) -> InputError:
    return InputError(
        f"{name} is not what it was on the first pass; give the same chunks in the same order "
        "each time, with any random numbers seeded inside."
    )


def _episodes(records: list[_Record]) -> tuple[np.ndarray | None, np.ndarray | None]:
    tables = [record.episodes for record in records if record.episodes is not None]
    if not tables:
        return None, None
    if lacking := [r.name for r in records if r.episodes is None]:
        raise InputError(f"{lacking[0]} has no episodes; give them in every chunk or in none.")
    episodes, places = np.unique(np.concatenate(tables), return_inverse=True)
    is_run = np.repeat([record.is_trajectories for record in records], list(map(len, tables)))
    if len(cut := np.flatnonzero(np.bincount(places[is_run]) > 1)):
        warn(
            f"{len(cut):,} episodes, such as {episodes[cut[0]].item()!r}, appear in several chunks. "
            "Steps are not joined across chunks, so each cut loses a transition unless the next "
            "chunk begins with the same step again. Separate runs need separate labels.",
            UserWarning,
        )
    return episodes, _recoded(places, tables, [record.steps.episode for record in records])


def _recoded(places: np.ndarray, tables: list[np.ndarray], codes: list[Any]) -> np.ndarray:
    """Convert each chunk's `codes` to the merged table, which has its labels at `places`."""
    merged = np.split(places, np.cumsum(list(map(len, tables)))[:-1])
    return np.concatenate([new[old] for new, old in zip(merged, codes, strict=True)])


def _fingerprint(log: Log) -> str:
    return digest({"steps": log.steps.to_tree(), "populations": log.store.fingerprint()})
