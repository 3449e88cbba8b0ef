"""Files each row of a table under its episode and step."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mf_scale.errors import InputError
from mf_scale.tables.columns.encoders import Vocabulary
from mf_scale.tables.columns.retry import Hindsight
from mf_scale.tables.columns.times import Clock
from mf_scale.tables.formats.cells import Cells
from mf_scale.tables.formats.source import Source
from mf_scale.tables.guessing.labels import DAY_AND_MONTH, ISO_DATE, as_number
from mf_scale.tables.names import quoted
from mf_scale.tables.steps.values import Fact, padded

Block = dict[str, Cells]


class Ledger:
    """Numbers the steps as they turn up. Without key columns, all rows are of one step."""

    def __init__(
        self,
        episode: Sequence[str],
        step: str | None,
        sources: Sequence[Source],
        hindsight: Hindsight,
    ) -> None:
        self._episodes = {name: Vocabulary(name, hindsight) for name in episode}
        self.episode_names, self.step, self.clock = episode, step, Clock(step or "", sources)
        self.names = [*episode, *([] if step is None else [step])]
        self._numberings = [(_Numbering(), _Numbering()) for _ in self.names]
        self.keys = np.empty((0, len(self.names)))
        self.sizes = np.empty(0, np.int64)
        self.facts: list[Fact] = []

    def __len__(self) -> int:
        return len(self.keys)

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
        heads = block if len(starts) == rows else {name: block[name].take(starts) for name in names}
        keys = self.keys_of(heads, self.names) if self.names else np.empty((len(starts), 0))
        steps, lengths = self.add(keys), np.diff(starts, append=rows)
        totals = lengths.astype(np.float64) if weights is None else np.add.reduceat(weights, starts)
        for fact in facts:
            fact.record(heads[fact.name], origin, steps, totals)
        return steps, lengths

    def keys_of(self, block: Block, names: Sequence[str]) -> np.ndarray:
        """A number for each row and each of these key columns."""
        keys = np.empty((len(next(iter(block.values()))), len(names)), order="F")
        for place, name in enumerate(names):
            read = self.clock if name == self.step else self._episodes[name]
            keys[:, place] = _required(block[name], read(block[name]))
        return keys

    def add(self, keys: np.ndarray) -> np.ndarray:
        """The numbers of the steps with these keys, be they new or known."""
        steps = np.zeros(len(keys), np.int64)
        for place, (key, (alone, joined)) in enumerate(zip(keys.T, self._numberings, strict=True)):
            codes = alone(key.view(np.int64))
            steps = joined(steps << 32 | codes) if place else codes
        new = np.flatnonzero(steps >= len(self))
        self.keys = padded(self.keys, max(len(self), steps.max() + 1), 0)
        self.keys[steps[new]] = keys[new]
        self.sizes = padded(self.sizes, len(self), 0)
        for fact in self.facts:
            fact.grow(len(self))
        return steps

    @property
    def has_dated_episodes(self) -> bool:
        return any(
            all(ISO_DATE.match(label) or DAY_AND_MONTH.match(label) for label in each.labels)
            for each in self._episodes.values()
        )

    def require_dates_alike(self) -> None:
        """Otherwise one day would be two episodes."""
        for name, vocabulary in self._episodes.items():
            labels = vocabulary.labels
            forms = [[*filter(form.match, labels)] for form in (ISO_DATE, DAY_AND_MONTH)]
            if all(forms):
                raise InputError(
                    f"column {name!r} has dates like {quoted(min(forms[0]))} and like "
                    f"{quoted(min(forms[1]))}; write them all like 2024-03-01."
                )

    def order(self) -> np.ndarray:
        """The steps by episode, and then by time."""
        keys = [*self.keys.T] or [np.zeros(len(self))]
        for place, vocabulary in enumerate(self._episodes.values()):
            keys[place] = np.argsort(np.argsort(_values(vocabulary), kind="stable"))[
                keys[place].astype(int)
            ]
        return np.lexsort(keys[::-1])

    def times(self, steps: np.ndarray) -> np.ndarray:
        return self.keys[steps, -1]

    def episodes(self, steps: np.ndarray) -> np.ndarray:
        """0, 1, ... for steps that are in order."""
        keys = self.keys[steps, : len(self._episodes)]
        return np.concatenate([[0], np.cumsum((keys[1:] != keys[:-1]).any(axis=1))])

    def key_columns(self, steps: np.ndarray) -> dict[str, list[object]]:
        """As users would write them."""
        columns: dict[str, list[object]] = {
            name: _as_written(vocabulary)[codes.astype(int)].tolist()
            for (name, vocabulary), codes in zip(
                self._episodes.items(), self.keys[steps].T, strict=False
            )
        }
        if self.step is not None:
            shown = map(self.clock.show, self.times(steps))
            columns[self.step] = [
                text if self.clock.tells_time else as_number(text) for text in shown
            ]
        return columns

    def describe(self, step: int | np.integer) -> str:
        columns = self.key_columns(np.array([step]))
        return ", ".join(f"{name} {quoted(key)}" for name, (key,) in columns.items()) or "the table"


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
        complaint = "does not say where the row belongs; fill it in or remove the row."
        if cells.is_text and (
            cell := (cells.values[int(is_missing.argmax())].as_py() or "").strip()
        ):
            complaint += f" {cell!r} counts as missing, so rename an episode of that name."
        raise cells.error(is_missing.argmax(), complaint)
    return keys


def _as_written(vocabulary: Vocabulary) -> np.ndarray:
    """As numbers only if that keeps their form, which it would not for 007."""
    values, labels = _values(vocabulary), vocabulary.labels
    return values if [*map(str, values)] == labels else np.array(labels, dtype=object)


def _values(vocabulary: Vocabulary) -> np.ndarray:
    """Episodes' labels, as numbers if they all are and stay distinct."""
    numbers = list(map(as_number, vocabulary.labels))
    is_numeric = None not in numbers and len(set(numbers)) == len(numbers)
    return np.array(numbers if is_numeric else vocabulary.labels, dtype=object)
