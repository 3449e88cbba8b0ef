"""The pass over the agents in shards, which ranks share out and a checkpoint keeps."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from mf_scale.data.shards import Shard, own_shards
from mf_scale.data.store import Part
from mf_scale.data.transitions import Transitions
from mf_scale.embedding.averages import averages
from mf_scale.embedding.buffer import Table
from mf_scale.embedding.maps.moments import Moments
from mf_scale.embedding.noise import SamplingNoise
from mf_scale.embedding.options import (
    EmbeddingOptions,
    embedder_from_tree,
)
from mf_scale.embedding.pilot import Pilot
from mf_scale.embedding.summaries import Summaries
from mf_scale.parallel.ranks import Ranks
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.progress import Advance, Progress
from mf_scale.storage.archive import Tree, digest
from mf_scale.storage.checkpoint import Checkpoint
from mf_scale.storage.files import PathLike

_NUMBERS_PER_EXCHANGE = 2**22


class EmbeddingJob:
    """Both attributes are over all ranks, once it has run.

    Attributes:
        counts: how many shards were embedded, and how many resumed.
        checksum: of every agent, if there is a checkpoint.
    """

    def __init__(
        self, data: Transitions, options: EmbeddingOptions, ranks: Ranks, folder: PathLike | None
    ) -> None:
        self._store, self._candidates = data._store, data._steps.state
        self._options, self._ranks = options, ranks
        self._is_plain = ranks.size == 1 and folder is None
        identity = {} if self._is_plain else data._identity() | options.identity()
        ranks.require_same(identity | {"having a checkpoint": folder is not None})
        self._checkpoint = Checkpoint(folder, "embedding", identity, ranks)
        self.counts, self.checksum = {"embedded": 0, "resumed": 0}, 0

    def run(self, progress: Progress, scratch: Path | None) -> Summaries:
        """All populations, but only this rank's embeddings."""
        store, options, ranks = self._store, self._options, self._ranks
        if self._is_plain:
            return Summaries.compute(store, self._candidates, options, progress, scratch)
        shards = own_shards(store, options.features, ranks)
        held = np.concatenate([np.arange(0), *(np.array(shard.numbers) for shard in shards)])
        with progress.stage("embed", sum(shard.agents for shard in shards)) as advance:
            tree = self._agree_on_maps(held)
            self._maps_digest = digest(tree)
            embedder = embedder_from_tree(tree["embedder"])
            moment_map = Moments.from_tree(tree["moment_map"])
            self._maps = embedder, moment_map
            shape, dtype = (len(held), 1, embedder.features), embedder.dtype
            table = Table(shape, dtype, options.budget.device, scratch)
            moments = torch.zeros(len(store), 2 * store.width, dtype=dtype, device=CPU)
            for shard, means in self._means(shards, advance):
                table.append(means["embeddings"])
                moments[shard.numbers.start : shard.numbers.stop] = means["moments"]
                self.checksum += means.get("agents", 0)
            embeddings, moments = table.finish(), ranks.reduce(moments)
            own = torch.tensor([self.checksum, *self.counts.values()], device=CPU)
            self.checksum, *counts = ranks.reduce(own).tolist()
            self.counts = dict(zip(self.counts, counts, strict=True))
        described = store.context, store.sizes, store.allowed, SamplingNoise(**tree["noise"])
        vectors = Summaries(embedder, moment_map, embeddings, moments, *described, store.schema)
        return vectors if ranks.size == 1 else replace(vectors, held=held)

    def _agree_on_maps(self, held: np.ndarray) -> Tree:
        if saved := self._ranks.broadcast(lambda: self._checkpoint.load("maps") or {}):
            return saved
        options = self._options
        own = Pilot.draw(self._store, self._candidates, options.seed, held)
        parts = map(torch.from_numpy, (own.agents, own.sizes))
        pilot = Pilot(*(self._ranks.reduce(part).numpy() for part in parts))

        def fit() -> Tree:
            embedder = options.fit_embedder(pilot, self._store)
            moment_map = Moments.fit(pilot, embedder.dtype)
            noise = SamplingNoise.measure(pilot, embedder, moment_map, options.budget.device)
            maps = {"embedder": embedder.to_tree(), "moment_map": moment_map.to_tree()}
            self._checkpoint.save("maps", tree := maps | {"noise": noise.to_tree()})
            return tree

        return self._ranks.broadcast(fit)

    def _means(self, shards: list[Shard], advance: Advance) -> Iterator[tuple[Shard, Tree]]:
        """A part is opened only if a shard of it is unfinished, or may have changed."""
        by_place = defaultdict(list)
        for shard in shards:
            by_place[shard.place].append(shard)
        wanted = {place for place, own in by_place.items() if not all(map(self._is_trusted, own))}
        parts = self._store.select(wanted)
        for place, own in by_place.items():
            part = next(parts)[1] if place in wanted else None
            for shard in own:
                saved = self._resumed(shard, part, advance)
                yield shard, saved or self._embed(shard, part, advance)
        next(parts, None)  # Ends the pass, which checks that no chunk has been added.

    def _is_trusted(self, shard: Shard) -> bool:
        stamp = self._store.outlines[shard.place].stamp
        saved = None if stamp is None else self._saved(shard)
        return saved is not None and saved["stamp"] == stamp

    def _saved(self, shard: Shard) -> Tree | None:
        saved = self._checkpoint.load(shard.name)
        return saved if saved is not None and saved["maps"] == self._maps_digest else None

    def _resumed(self, shard: Shard, part: Part | None, advance: Advance) -> Tree | None:
        if (saved := self._saved(shard)) is None:
            return None
        if part is not None and saved["agents"] != shard.checksum(part):
            raise self._checkpoint.refusal(f"its data (the agents in {part[0]})")
        self.counts["resumed"] += 1
        advance(shard.agents)
        return saved

    def _embed(self, shard: Shard, part: Part | None, advance: Advance) -> Tree:
        if part is None:
            raise OSError(
                f"{shard.name} vanished from {self._checkpoint.folder}; run the job again."
            )
        blocks = averages(self._maps, [part], self._options.budget, advance, shard.rows)
        embeddings, moments = map(torch.cat, zip(*blocks, strict=True))
        means: Tree = {"embeddings": embeddings, "moments": moments.cpu()}
        if self._checkpoint.folder is not None:
            stamp = self._store.outlines[shard.place].stamp
            origin = {"maps": self._maps_digest, "stamp": stamp, "agents": shard.checksum(part)}
            self._checkpoint.save(shard.name, means := means | origin)
        self.counts["embedded"] += 1
        return means


def collected(
    vectors: Summaries, numbers: np.ndarray, ranks: Ranks, scratch: Path | None, keeps: bool = True
) -> Summaries:
    """With the embeddings of the rising `numbers`, from whichever rank has each."""
    if vectors.held is None:
        return vectors
    features, dtype = vectors.embedder.features, vectors.embedder.dtype
    table = Table((len(numbers) * keeps, 1, features), dtype, CPU, scratch)
    is_own = np.isin(numbers, vectors.held)
    for rows in spans(len(numbers), max(_NUMBERS_PER_EXCHANGE // features, 1)):
        block = torch.zeros(rows.stop - rows.start, features, dtype=dtype, device=CPU)
        block.numpy()[is_own[rows]] = vectors.read(numbers[rows][is_own[rows]], CPU)[0].numpy()
        block = ranks.reduce(block)
        if keeps:
            table.append(block)
    held = None if len(numbers) == len(vectors.sizes) else numbers
    return replace(vectors, embeddings=table.finish(), held=held)
