"""A store cut into runs of whole populations, which are embedded and saved one at a time."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mf_scale.data.store import Part, Store, checksum
from mf_scale.parallel.ranks import Ranks
from mf_scale.runtime.blocks import balance, spans

_SHARDS, _FEWEST_AGENTS, _MOST_AGENTS = 512, 2**20, 2**28
_MOST_NUMBERS = 2**22  # In one shard's embeddings, or in one step of a checksum.


class Shard(NamedTuple):
    """Some `rows` of the part at `place`, and their `numbers` in the store."""

    place: int
    rows: range
    numbers: range
    agents: int

    @property
    def name(self) -> str:
        return f"populations-{self.numbers.start}-{self.numbers.stop}"

    def checksum(self, part: Part) -> int:
        """Of all its agents."""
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
    """About what share of the populations the busiest of so many ranks embeds."""
    if (readers := store.readers(ranks)) is None:
        return 1 / ranks
    return float(np.bincount(readers, np.diff(store.firsts)).max()) / len(store)


def _cut(store: Store, features: int) -> list[Shard]:
    """It depends on the data alone, so that any number of ranks can resume."""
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
