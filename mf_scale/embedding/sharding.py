"""The pass over the agents in shards, so that ranks can share it and a checkpoint can keep it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mf_scale.data.arrays import Array, to_numpy
from mf_scale.data.shards import Shard, own_shards
from mf_scale.data.store import Part, Store, checksum
from mf_scale.embedding.agent_sample import AgentSample
from mf_scale.embedding.buffer import RowBuffer
from mf_scale.embedding.options import EmbeddingOptions, FeatureMaps
from mf_scale.embedding.summaries import Summaries
from mf_scale.parallel.job import Job
from mf_scale.parallel.ranks import Ranks
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.progress import Advance
from mf_scale.storage import Tree
from mf_scale.storage.records import stored, to_tree
from mf_scale.storage.trees import digest

# The passes that embed every population, and only a sample.
WHOLE, SAMPLED = "embedding", "sample"
_MAPS = "maps"
_NUMBERS_PER_EXCHANGE = 2**22

# From a part and one of its shards to some named tables.
Work = Callable[[Part, Shard, Advance], Tree]


@stored()
class SavedMaps(NamedTuple):
    """Shards name their maps by the `checksum`. It is saved, as it depends on the file format.

    `source` is a checksum of the agents that the maps were fitted to.
    """

    maps: FeatureMaps
    checksum: str
    source: str | None = None


class ShardedPass:
    """This rank's shards, whose results go to the checkpoint's folder `name`.

    Attributes:
        populations, agents: how many there are in those shards.
    """

    def __init__(self, store: Store, options: EmbeddingOptions, job: Job, name: str) -> None:
        self._store, self._job = store, job
        self._is_exact, self._are_maps_stale = options.is_exact, False
        self._checkpoint = job.checkpoint(name, options.identity())
        self._shards = own_shards(store, options.features, job.ranks)
        self.populations = sum(len(shard.rows) for shard in self._shards)
        self.agents = sum(shard.agents for shard in self._shards)
        self._totals = Counter({"embedded": 0, "resumed": 0, "checksum": 0})

    def own(self, among: np.ndarray | None = None) -> np.ndarray | None:
        """The sorted numbers `among`, as far as they are this rank's. None stands for all."""
        if self._job.ranks.size == 1:
            return among
        ranges = (np.arange(each.numbers.start, each.numbers.stop) for each in self._shards)
        numbers = np.concatenate([np.arange(0), *ranges])
        return numbers if among is None else among[np.isin(among, numbers, kind="table")]

    def agree_on_maps(
        self,
        draw_sample: Callable[[np.ndarray | None], AgentSample],
        fit_maps: Callable[[AgentSample], FeatureMaps],
    ) -> SavedMaps:
        """The saved maps, or else those that the leader fits to all ranks' parts of the sample."""
        job = self._job
        own = draw_sample(self.own())
        parts = map(torch.from_numpy, (own.agents, own.sizes))
        sample = AgentSample(*(job.ranks.reduce(part).numpy() for part in parts))
        source = None if job.is_plain else self._source_checksum(sample)
        if saved := job.recall(self._checkpoint, _MAPS, SavedMaps):
            self._are_maps_stale = saved.source not in (None, source)
            return saved

        def fit() -> SavedMaps:
            return SavedMaps(maps := fit_maps(sample), self.checksum(maps), source)

        return job.share(self._checkpoint, _MAPS, SavedMaps, fit)

    def checksum(self, maps: object) -> str:
        return "" if self._job.is_plain else digest({"maps": to_tree(maps)})

    def run(self, work: Work, maps_digest: str, advance: Advance) -> Iterator[Tree]:
        """Each shard's tables, from the maps with that checksum.

        Finished shards are read again too, since no time stamp shows every edit to a file.
        """
        by_place, job = defaultdict(list), self._job
        for shard in self._shards:
            by_place[shard.place].append(shard)
        for place, part in self._store.select(by_place.keys()):
            for shard in by_place[place]:
                tables = self._resume(shard, part, maps_digest, advance)
                tables = tables or self._compute(shard, part, work, maps_digest, advance)
                self._totals["checksum"] += tables.get("agents", 0)
                yield tables
        totals = job.ranks.reduce(torch.tensor([*self._totals.values()], device=CPU))
        embedded, resumed, agents = totals.tolist()
        job.shards.update(embedded=embedded, resumed=resumed)
        job.identify({"the data's agents": agents})

    def everyones(self, table: Array) -> Array:
        """All ranks' rows of a table that has one for each population."""
        if (own := self.own()) is None:
            return table
        rows = to_numpy(table)
        whole = np.zeros((len(self._store), rows.shape[1]), rows.dtype)
        whole[own] = rows
        return self._job.ranks.reduce(torch.from_numpy(whole))

    def _source_checksum(self, sample: AgentSample) -> str:
        parts = self._store.parts if self._is_exact else ()
        everyone = [checksum(part, slice(0, len(part.values))) for _, part in parts]
        return digest(
            {"pilot": sample.agents, "sizes": sample.sizes.astype(np.float32), "everyone": everyone}
        )

    def _resume(self, shard: Shard, part: Part, maps_digest: str, advance: Advance) -> Tree | None:
        saved = self._checkpoint.load(shard.name)
        if saved is None or saved["maps"] != maps_digest:
            return None
        if saved["agents"] != shard.checksum(part):
            raise self._checkpoint.refusal(f"its data (the agents in {part[0]})")
        self._totals["resumed"] += 1
        advance(shard.agents)
        return saved

    def _compute(
        self, shard: Shard, part: Part, work: Work, maps_digest: str, advance: Advance
    ) -> Tree:
        if self._are_maps_stale:  # A finished shard that has changed says more, so it goes first.
            raise self._checkpoint.refusal("its data (the agents that set the scales)")
        tables = work(part, shard, advance)
        if self._checkpoint.folder is not None:
            tables |= {"maps": maps_digest, "agents": shard.checksum(part)}
            self._checkpoint.save(shard.name, tables)
        self._totals["embedded"] += 1
        return tables


def has_begun(job: Job, name: str) -> bool:
    """Whether the job's checkpoint holds the start of that pass."""
    return job.has_saved(name, _MAPS)


def began_exactly(job: Job) -> bool:
    """Whether that start is with the exact kernel."""
    return job.saved_identity(WHOLE, _MAPS).get("features") == "exact"


def gather(
    own: Summaries, numbers: np.ndarray, ranks: Ranks, scratch: Path | None, keeps: bool = True
) -> Summaries:
    """Collect the embeddings of the sorted `numbers` from the ranks that hold them.

    A rank that does not need the result still has to take part, with `keeps` off.
    """
    if own.held is None:
        return own
    features, dtype = own.embedder.features, own.embedder.dtype
    buffer = RowBuffer((len(numbers) * keeps, 1, features), dtype, CPU, scratch)
    is_own = np.isin(numbers, own.held)
    for rows in spans(len(numbers), max(_NUMBERS_PER_EXCHANGE // features, 1)):
        block = torch.zeros(rows.stop - rows.start, features, dtype=dtype, device=CPU)
        block.numpy()[is_own[rows]] = own.read(numbers[rows][is_own[rows]], CPU)[0].numpy()
        block = ranks.reduce(block)
        if keeps:
            buffer.append(block)
    held = None if len(numbers) == len(own.sizes) else numbers
    return replace(own, embeddings=buffer.finish(), held=held)
