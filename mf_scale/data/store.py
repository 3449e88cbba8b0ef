"""All the populations of a batch under one numbering."""

import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mf_scale.data.arrays import to_numpy
from mf_scale.data.names import ColumnNames, first_names
from mf_scale.data.populations import Populations, read_agents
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
        names, context, allowed = self.names.arranged(wanted, self.name, self.context, self.allowed)
        return self._replace(names=names, context=context, allowed=allowed)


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
        tables_first = [each.names for each in sorted(outlines, key=lambda o: o.schema is None)]
        self.names = ColumnNames(*map(first_names, zip(*tables_first, strict=True)))
        if labels is not None and self.names.allowed:
            self.names = self.names.with_actions(labels)
        if isinstance(parts, list):
            parts = [(name, part.aligned(self.names, name)) for name, part in parts]
            outlines = [Outline.of(*part) for part in parts]
        else:
            outlines = [each.aligned(self.names) for each in outlines]
        self.parts, self.outlines = parts, outlines
        self.firsts = np.cumsum([0] + [len(each.sizes) for each in outlines])
        self.sizes = np.concatenate([each.sizes for each in outlines])
        self.width = _common("columns", [(each.name, each.width) for each in outlines])
        self.context, self.allowed = _joined_context(outlines), _joined_masks(outlines)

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
        if len(pieces) == 1:
            return pieces[0]
        whole = _joined_agents(pieces)
        if (np.diff(places) < 0).any():
            whole = whole[places.argsort(kind="stable").argsort()]
        whole.schema, whole.names = self.schema, self.names
        whole.context = self.context[numbers] if self.context.size else None
        whole.allowed = None if self.allowed is None else self.allowed[numbers]
        return whole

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


def _joined_agents(parts: list[Populations]) -> Populations:
    values = np.concatenate([to_numpy(each.values[:]) for each in parts])
    offsets = np.r_[0, np.concatenate([each.sizes for each in parts]).cumsum()]
    if all(each.weights is None for each in parts):
        return Populations(values, offsets)
    weights = [np.ones(len(p.values)) if p.weights is None else p.weights for p in parts]
    return Populations(values, offsets, weights=np.concatenate(weights))


def _joined_context(outlines: list[Outline]) -> np.ndarray:
    tables = [np.empty((len(o.sizes), 0)) if o.context is None else o.context for o in outlines]
    widths = [(each.name, table.shape[1]) for each, table in zip(outlines, tables, strict=True)]
    _common("context columns", widths)
    return np.concatenate(tables)


def _joined_masks(outlines: list[Outline]) -> np.ndarray | None:
    """A part without masks allows every action."""
    if not (widths := [(o.name, o.allowed.shape[1]) for o in outlines if o.allowed is not None]):
        return None
    count = _common("allowed columns", widths)
    return np.concatenate(
        [np.ones((len(o.sizes), count), bool) if o.allowed is None else o.allowed for o in outlines]
    )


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
