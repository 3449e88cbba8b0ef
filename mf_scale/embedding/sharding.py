"""The pass over the agents in shards, so that ranks can share it and a checkpoint can keep it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.arrays import to_numpy
from mf_scale.data.shards import Shard, own_shards
from mf_scale.data.store import Part, Store
from mf_scale.embedding.averages import averages
from mf_scale.embedding.buffer import RowBuffer
from mf_scale.embedding.options import EmbeddingOptions, FeatureMaps
from mf_scale.embedding.pilot import Pilot
from mf_scale.embedding.summaries import Summaries
from mf_scale.parallel.job import Job
from mf_scale.parallel.ranks import Ranks
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.progress import Advance
from mf_scale.storage import Tree
from mf_scale.storage.archive import digest
from mf_scale.storage.records import to_tree

_NUMBERS_PER_EXCHANGE = 2**22


class ShardedPass:
    """`held` has the numbers of the populations in this rank's shards."""

    def __init__(self, store: Store, options: EmbeddingOptions, job: Job) -> None:
        self._store, self._budget, self._job = store, options.budget, job
        self._checkpoint = job.checkpoint("embedding", options.identity())
        self._shards = own_shards(store, options.features, job.ranks)
        self.held = np.concatenate([np.arange(0), *(shard.numbers for shard in self._shards)])
        self._totals = Counter({"embedded": 0, "resumed": 0, "checksum": 0})

    def agree_on_maps(
        self, draw_pilot: Callable[[np.ndarray], Pilot], fit_maps: Callable[[Pilot], FeatureMaps]
    ) -> FeatureMaps:
        """The saved maps, or else those that the leader fits to all ranks' parts of the pilot."""
        job = self._job
        if saved := job.recall(self._checkpoint, "maps", FeatureMaps):
            return saved
        own = draw_pilot(self.held)
        parts = map(torch.from_numpy, (own.agents, own.sizes))
        pilot = Pilot(*(job.ranks.reduce(part).numpy() for part in parts))
        return job.share(self._checkpoint, "maps", FeatureMaps, lambda: fit_maps(pilot))

    def averages(self, maps: FeatureMaps, advance: Advance) -> Iterator[list[Tensor]]:
        """Each shard's embeddings and moments. Files whose shards are all saved are not opened."""
        by_place, maps_digest = defaultdict(list), digest(to_tree(maps))
        for shard in self._shards:
            by_place[shard.place].append(shard)
        wanted = {each.place for each in self._shards if not self._is_current(each, maps_digest)}
        parts = self._store.select(wanted)
        for place, shards in by_place.items():
            part = next(parts)[1] if place in wanted else None
            for shard in shards:
                means = self._resume(shard, part, maps_digest, advance)
                means = means or self._embed(shard, part, maps, maps_digest, advance)
                self._totals["checksum"] += means.get("agents", 0)
                yield [means["embeddings"], means["moments"]]
        next(parts, None)  # This ends the pass, which checks that no chunk has been added.

    def exchange(self, own: Summaries) -> Summaries:
        """Give every rank all the moments, and tell the job what the ranks did between them."""
        ranks, totals = self._job.ranks, torch.tensor([*self._totals.values()], device=CPU)
        embedded, resumed, checksum = ranks.reduce(totals).tolist()
        self._job.shards = {"embedded": embedded, "resumed": resumed}
        self._job.identify({"the data's agents": checksum})
        if ranks.size == 1:
            return own
        moments = torch.zeros(len(own.sizes), 2 * own.width, dtype=own.embedder.dtype, device=CPU)
        moments.numpy()[self.held] = to_numpy(own.moments)
        return replace(own, moments=ranks.reduce(moments), held=self.held)

    def _is_current(self, shard: Shard, maps_digest: str) -> bool:
        """Whether the shard was saved with these maps, from a file that has not changed since."""
        stamp = self._store.outlines[shard.place].stamp
        saved = {} if stamp is None else self._checkpoint.peek(shard.name)
        return (saved.get("maps"), saved.get("stamp")) == (maps_digest, stamp)

    def _resume(
        self, shard: Shard, part: Part | None, maps_digest: str, advance: Advance
    ) -> Tree | None:
        saved = self._checkpoint.load(shard.name)
        if saved is None or saved["maps"] != maps_digest:
            return None
        if part is not None and saved["agents"] != shard.checksum(part):
            raise self._checkpoint.refusal(f"its data (the agents in {part[0]})")
        self._totals["resumed"] += 1
        advance(shard.agents)
        return saved

    def _embed(
        self, shard: Shard, part: Part | None, maps: FeatureMaps, maps_digest: str, advance: Advance
    ) -> Tree:
        if part is None:  # The saved shard looked current, but turned out to be damaged.
            _, part = next(self._store.select({shard.place}))
        blocks = averages(maps[:2], [part], self._budget, advance, shard.rows)
        embeddings, moments = map(torch.cat, zip(*blocks, strict=True))
        means: Tree = {"embeddings": embeddings, "moments": moments}
        if self._checkpoint.folder is not None:
            stamp = self._store.outlines[shard.place].stamp
            means |= {"maps": maps_digest, "stamp": stamp, "agents": shard.checksum(part)}
            self._checkpoint.save(shard.name, means)
        self._totals["embedded"] += 1
        return means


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
