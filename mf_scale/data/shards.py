"""Cutting a store into shards of whole populations, which are embedded and saved one by one."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mf_scale.data.store import Part, Store, checksum
from mf_scale.parallel.ranks import Ranks
from mf_scale.runtime.blocks import balance, spans

_SHARDS, _FEWEST_AGENTS, _MOST_AGENTS = 512, 2**20, 2**28
_MOST_NUMBERS = 2**22  # This limits a shard's embeddings, and each block of a checksum.


class Shard(NamedTuple):
    """Consecutive `rows` of the store's part number `place`, and their `numbers` in the store."""

    place: int
    rows: range
    numbers: range
    agents: int

    @property
    def name(self) -> str:
        return f"populations-{self.numbers.start}-{self.numbers.stop}"

    def rows_of(self, numbers: np.ndarray) -> np.ndarray:
        """The part's rows for those of the sorted `numbers` that are in this shard."""
        first, stop = np.searchsorted(numbers, [self.numbers.start, self.numbers.stop])
        return numbers[first:stop] - self.numbers.start + self.rows.start

    def checksum(self, part: Part) -> int:
        """A checksum of all the shard's agents."""
        populations, crc = part[1], 0
        first = int(populations.offsets[self.rows.start])
        for run in spans(first + self.agents, max(_MOST_NUMBERS // populations.width, 1), first):
            crc = checksum(populations, run, crc)
        return crc


def own_shards(store: Store, features: int, ranks: Ranks) -> list[Shard]:
    shards, readers = _cut(store, features), store.readers(ranks.size)
    if readers is None:
        owners = balance([shard.agents for shard in shards], ranks.size)
    else:
        owners = [readers[shard.place] for shard in shards]
    return [shard for shard, owner in zip(shards, owners, strict=True) if owner == ranks.rank]


def largest_share(store: Store, ranks: int) -> float:
    """The approximate share of the populations that the busiest rank embeds."""
    if (readers := store.readers(ranks)) is None:
        return 1 / ranks
    return float(np.bincount(readers, np.diff(store.firsts)).max()) / len(store)


def _cut(store: Store, features: int) -> list[Shard]:
    """Cut by the data alone, so that a checkpoint can be resumed with any number of ranks."""
    most = int(np.clip(store.sizes.sum() // _SHARDS, _FEWEST_AGENTS, _MOST_AGENTS))
    tallest, shards = max(_MOST_NUMBERS // features, 1), []
    for place, (outline, first) in enumerate(zip(store.outlines, store.firsts, strict=False)):
        offsets, ends = np.r_[0, outline.sizes.cumsum()], [0]
        while ends[-1] < len(outline.sizes):
            reach = int(np.searchsorted(offsets, offsets[ends[-1]] + most))
            ends.append(min(reach, ends[-1] + tallest, len(outline.sizes)))
        shards += [
            Shard(place, range(a, b), range(first + a, first + b), int(offsets[b] - offsets[a]))
            for a, b in pairwise(ends)
        ]
    return shards
