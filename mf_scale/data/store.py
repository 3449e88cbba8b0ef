"""All the populations of a batch under one numbering."""

from collections.abc import Iterable, Iterator

import numpy as np

from mf_scale.data.populations import Populations
from mf_scale.data.schema import Schema
from mf_scale.errors import InputError

Part = tuple[str, Populations]


class Store:
    """Named parts, numbered on from one to the next, so that none has to be copied.

    `parts` is gone through once for each pass, and need hold only one part at a time.
    """

    def __init__(self, parts: Iterable[Part]) -> None:
        self.parts = parts
        names, widths, sizes, contexts, masks, schemas = zip(
            *((name, p.width, p.sizes, p.context, p.allowed, p._schema) for name, p in parts),
            strict=True,
        )
        self.schema = _common_schema(zip(names, schemas, strict=True))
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
            self.allowed = np.concatenate(
                [
                    np.ones((len(each), actions), dtype=bool) if mask is None else mask
                    for each, mask in zip(sizes, masks, strict=True)
                ]
            )

    def __len__(self) -> int:
        return len(self.sizes)

    def find(self, numbers: np.ndarray) -> Iterator[tuple[int, Part, int]]:
        """In one pass, each population's place in `numbers`, its part, and its row there."""
        first = 0
        for name, part in self.parts:
            for place in np.flatnonzero((first <= numbers) & (numbers < first + len(part))):
                yield int(place), (name, part), int(numbers[place]) - first
            first += len(part)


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
