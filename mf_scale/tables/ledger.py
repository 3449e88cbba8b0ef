"""Files each row of a table under its episode and step."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mf_scale.errors import InputError
from mf_scale.tables.cells import Cells, as_number
from mf_scale.tables.clock import Clock
from mf_scale.tables.columns import Vocabulary
from mf_scale.tables.facts import Fact, padded
from mf_scale.tables.names import quoted
from mf_scale.tables.source import Source

Block = dict[str, Cells]


class Ledger:
    """Numbers the steps as they turn up. Without key columns, all rows are of one step."""

    def __init__(self, episode: Sequence[str], step: str | None, sources: Sequence[Source]) -> None:
        self._episodes = {name: Vocabulary() for name in episode}
        self._step, self.clock = step, Clock(step or "", sources)
        self.names = [*episode, *([] if step is None else [step])]
        self._numberings = [(_Numbering(), _Numbering()) for _ in self.names]
        self._keys = np.empty((0, len(self.names)))
        self.sizes = np.empty(0, np.int64)
        self.facts: list[Fact] = []

    def __len__(self) -> int:
        return len(self._keys)

    def facts_in(self, source: Source) -> list[Fact]:
        return [fact for fact in self.facts if fact.source is source]

    def enter(
        self, source: Source, origin: int, block: Block, weights: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Record the block's facts. Returns the step and length of each run of like rows."""
        facts, rows = self.facts_in(source), len(next(iter(block.values())))
        names = dict.fromkeys([*self.names, *(fact.name for fact in facts)])
        # A log mostly repeats these columns, so only the first row of each run is parsed.
        is_start = np.arange(rows) == 0
        for name in names:
            is_start[1:] |= block[name].changes()
        starts = np.flatnonzero(is_start)
        heads = {name: block[name].take(starts) for name in names}
        steps, lengths = self._number(heads, len(starts)), np.diff(starts, append=rows)
        totals = lengths.astype(np.float64) if weights is None else np.add.reduceat(weights, starts)
        for fact in facts:
            fact.record(heads[fact.name], origin, steps, totals)
        return steps, lengths

    def enter_in_order(self, source: Source, blocks: list[tuple[int, Block]]) -> None:
        """For a table without a step column, whose rows follow the known steps of each episode."""
        assert self._step is not None
        logged = [self._episode_keys(block) for _, block in blocks]
        rows = np.concatenate(logged) if logged else self._keys[:0, :-1]
        order, known = (
            np.lexsort([np.arange(len(rows)), *rows.T[::-1]]),
            np.lexsort(self._keys.T[::-1]),
        )
        if not np.array_equal(rows[order], self._keys[known, :-1]):
            raise InputError(
                f"{source.name} has no column {self._step!r}, and its {len(rows):,} rows do not pair "
                f"off with the agents' {len(self):,} steps; add a model reporter for the step."
            )
        steps, first = known[np.argsort(order)], 0
        for (origin, block), keys in zip(blocks, logged, strict=True):
            own = steps[first : (first := first + len(keys))]
            for fact in self.facts_in(source):
                fact.record(block[fact.name], origin, own, np.ones(len(own)))

    def order(self) -> np.ndarray:
        """The steps by episode, and then by time."""
        keys = [*self._keys.T] or [np.zeros(len(self))]
        for place, vocabulary in enumerate(self._episodes.values()):
            keys[place] = np.argsort(np.argsort(_values(vocabulary), kind="stable"))[
                keys[place].astype(int)
            ]
        return np.lexsort(keys[::-1])

    def times(self, steps: np.ndarray) -> np.ndarray:
        return self._keys[steps, -1]

    def episodes(self, steps: np.ndarray) -> np.ndarray:
        """0, 1, ... for steps that are in order."""
        keys = self._keys[steps, : len(self._episodes)]
        return np.concatenate([[0], np.cumsum((keys[1:] != keys[:-1]).any(axis=1))])

    def key_columns(self, steps: np.ndarray) -> dict[str, list[object]]:
        """As users would write them."""
        columns: dict[str, list[object]] = {
            name: _values(vocabulary)[codes.astype(int)].tolist()
            for (name, vocabulary), codes in zip(
                self._episodes.items(), self._keys[steps].T, strict=False
            )
        }
        if self._step is not None:
            shown = map(self.clock.show, self.times(steps))
            columns[self._step] = [
                text if self.clock.tells_time else as_number(text) for text in shown
            ]
        return columns

    def describe(self, step: int | np.integer) -> str:
        columns = self.key_columns(np.array([step]))
        return ", ".join(f"{name} {quoted(key)}" for name, (key,) in columns.items()) or "the table"

    def _episode_keys(self, block: Block) -> np.ndarray:
        keys = [_required(block[name], read(block[name])) for name, read in self._episodes.items()]
        return np.column_stack(keys) if keys else np.empty((len(next(iter(block.values()))), 0))

    def _number(self, heads: Block, count: int) -> np.ndarray:
        keys = [_required(heads[name], read(heads[name])) for name, read in self._episodes.items()]
        if self._step is not None:
            keys.append(_required(heads[self._step], self.clock(heads[self._step])))
        steps = np.zeros(count, np.int64)
        for place, (key, (alone, joined)) in enumerate(zip(keys, self._numberings, strict=True)):
            codes = alone(key.view(np.int64))
            steps = joined(steps << 32 | codes) if place else codes
        new = np.flatnonzero(steps >= len(self))
        self._keys = padded(self._keys, max(len(self), steps.max() + 1), 0)
        for place, key in enumerate(keys):
            self._keys[steps[new], place] = key[new]
        self.sizes = padded(self.sizes, len(self), 0)
        for fact in self.facts:
            fact.grow(len(self))
        return steps


class _Numbering:
    """Gives each distinct integer the next free number."""

    def __init__(self) -> None:
        # An index hashes all its keys anew when it grows, so new ones wait in a small one.
        self._settled = self._recent = pd.Index([], np.int64)

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        numbers = self._settled.get_indexer(keys)
        if len(unsettled := np.flatnonzero(numbers < 0)):
            places, recent = pd.factorize(np.concatenate([self._recent, keys[unsettled]]))
            numbers[unsettled] = len(self._settled) + places[len(self._recent) :]
            self._recent = pd.Index(recent)
            if len(recent) > len(self._settled) / 8:
                self._settled, self._recent = self._settled.append(self._recent), self._recent[:0]
        return numbers


def _required(cells: Cells, keys: np.ndarray) -> np.ndarray:
    if (is_missing := np.isnan(keys)).any():
        raise cells.error(
            is_missing.argmax(), "does not say where the row belongs; fill it in or remove the row."
        )
    return keys


def _values(vocabulary: Vocabulary) -> np.ndarray:
    """Episodes' labels, as numbers if they all are and stay distinct."""
    numbers = list(map(as_number, vocabulary.labels))
    is_numeric = None not in numbers and len(set(numbers)) == len(numbers)
    return np.array(numbers if is_numeric else vocabulary.labels, dtype=object)
