"""All the populations of a batch under one numbering."""

import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mf_scale.data.arrays import to_numpy
from mf_scale.data.names import ColumnNames
from mf_scale.data.populations import Populations, joined_populations, read_agents
from mf_scale.data.schema import Schema
from mf_scale.errors import InputError
from mf_scale.storage.records import stored, to_tree
from mf_scale.storage.trees import digest

Part = tuple[str, Populations]

_FINGERPRINTED_AGENTS = 16


@stored()
class Outline(NamedTuple):
    """A description of a part, without its agents."""

    name: str
    width: int
    sizes: np.ndarray
    context: np.ndarray | None
    allowed: np.ndarray | None
    schema: Schema | None
    names: ColumnNames

    @classmethod
    def of(cls, name: str, part: Populations) -> "Outline":
        return cls(
            name, part.width, part.sizes, part.context, part.allowed, part.schema, part.names
        )

    def aligned(self, wanted: ColumnNames) -> "Outline":
        context, allowed = self.names.arranged(wanted, self.name, self.context, self.allowed)
        return self._replace(context=context, allowed=allowed)


class Store:
    """Numbers the populations of several named parts consecutively, without copying them.

    Each pass iterates over `parts` once, so it may load one part at a time.

    Attributes:
        firsts: the number of each part's first population, followed by the total number.
        names: the order of all parts' named columns. Parts that are not a list must see to it.
    """

    def __init__(
        self,
        parts: Iterable[Part],
        outlines: list[Outline] | None = None,
        labels: np.ndarray | None = None,
    ) -> None:
        """Named masks are put in the order of the actions' `labels`."""
        outlines = outlines or [Outline.of(*part) for part in parts]
        self.schema = _common_schema((each.name, each.schema) for each in outlines)
        tables_first = sorted(outlines, key=lambda each: each.schema is None)
        self.names = ColumnNames.first_of(each.names for each in tables_first)
        if labels is not None and self.names.allowed:
            self.names = self.names.with_actions(labels)
        if isinstance(parts, list):
            parts = [(name, part.aligned(self.names, name)) for name, part in parts]
            outlines = [Outline.of(*part) for part in parts]
        else:
            outlines = [each.aligned(self.names) for each in outlines]
        self.parts, self.outlines = parts, outlines
        names, widths, sizes, contexts, masks, *_ = zip(*self.outlines, strict=True)
        self.firsts = np.cumsum([0, *map(len, sizes)])
        self.width = _common("columns", zip(names, widths, strict=True))
        self.sizes = np.concatenate(sizes)
        tables = [
            np.empty((len(each), 0)) if table is None else table
            for each, table in zip(sizes, contexts, strict=True)
        ]
        _common("context columns", zip(names, (table.shape[1] for table in tables), strict=True))
        self.context = np.concatenate(tables)
        self.allowed = None
        given = [(name, m.shape[1]) for name, m in zip(names, masks, strict=True) if m is not None]
        if given:
            actions = _common("allowed columns", given)
            self.allowed = np.ones((len(self), actions), dtype=bool)
            for first, mask in zip(self.firsts, masks, strict=False):
                if mask is not None:
                    self.allowed[first : first + len(mask)] = mask

    def __len__(self) -> int:
        return len(self.sizes)

    def select(self, places: Collection[int]) -> Iterator[tuple[int, Part]]:
        """Yield the parts with those indices, in one pass."""
        return ((place, part) for place, part in enumerate(self.parts) if place in places)

    def readers(self, ranks: int) -> list[int] | None:
        """The rank that reads each part, or None if every rank can read every part."""
        return None

    def find(self, numbers: np.ndarray) -> Iterator[tuple[int, Part, int]]:
        """In one pass, yield each population's index in `numbers`, its part, and its row there."""
        parts = np.searchsorted(self.firsts, numbers, side="right") - 1
        for index, part in self.select(set(parts.tolist())):
            for place in np.flatnonzero(parts == index):
                yield int(place), part, int(numbers[place] - self.firsts[index])

    def take(self, numbers: np.ndarray) -> Populations:
        """A copy of those populations, or the part itself if they are just one whole part."""
        places = np.searchsorted(self.firsts, numbers, side="right") - 1
        pieces = []
        for place, (_, part) in self.select(set(places.tolist())):
            rows = numbers[places == place] - self.firsts[place]
            pieces.append(part if np.array_equal(rows, np.arange(len(part))) else part[rows])
        whole = joined_populations(pieces)
        return (
            whole
            if (np.diff(places) >= 0).all()
            else whole[places.argsort(kind="stable").argsort()]
        )

    def fingerprint(self) -> str:
        """A hash of the sizes, context, masks and schema. For speed, it reads only a few agents."""
        crc = 0
        for _, part in self.parts:
            for agent in np.linspace(0, len(part.values) - 1, _FINGERPRINTED_AGENTS).astype(int):
                crc = checksum(part, slice(agent, agent + 1), crc)
        described = self.sizes, self.context, self.allowed, to_tree(self.schema)
        return digest({"described": described, "agents": crc})


def checksum(part: Populations, agents: slice, crc: int = 0) -> int:
    """Continue the checksum `crc` over some consecutive agents."""
    for array in read_agents(part, agents):
        if array is not None:
            crc = zlib.crc32(np.ascontiguousarray(to_numpy(array)).data, crc)
    return crc


def _common(what: str, counts: Iterable[tuple[str, int]]) -> int:
    (first, count), *others = counts
    for name, other in others:
        if other != count:
            raise InputError(
                f"the number of {what} differs: {first} has {count} and {name} has {other}; "
                "give them the same width."
            )
    return count


def _common_schema(schemas: Iterable[tuple[str, Schema | None]]) -> Schema | None:
    known = [(name, schema) for name, schema in schemas if schema is not None]
    for name, schema in known[1:]:
        if schema.encoding != known[0][1].encoding:
            raise InputError(
                f"{known[0][0]} and {name} come from tables with other columns, categories or "
                "missing cells; read them together, by giving read_table a list or a folder."
            )
    return known[0][1] if known else None
