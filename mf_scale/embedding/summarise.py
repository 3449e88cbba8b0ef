"""The passes over the agents, which turn each population into its summaries."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.populations import take_rows
from mf_scale.data.shards import Shard
from mf_scale.data.store import Part, Store
from mf_scale.embedding.agent_sample import AgentSample
from mf_scale.embedding.averages import averages
from mf_scale.embedding.buffer import RowBuffer
from mf_scale.embedding.maps import Embedder
from mf_scale.embedding.maps.moments import Moments
from mf_scale.embedding.noise import SamplingNoise
from mf_scale.embedding.options import EmbeddingOptions, FeatureMaps, fit_embedder
from mf_scale.embedding.sharding import SAMPLED, WHOLE, ShardedPass
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.base import View, with_sizes
from mf_scale.parallel.job import Job
from mf_scale.runtime.blocks import joined, spans
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.progress import Advance
from mf_scale.runtime.transfers import send
from mf_scale.storage import Tree


def summarise(
    store: Store,
    states: np.ndarray,
    targets: np.ndarray,
    options: EmbeddingOptions,
    job: Job,
    scratch: Path | None = None,
    given: tuple[Embedder, Moments] | None = None,
    only: np.ndarray | None = None,
) -> Summaries:
    """Summarise every population of `store`. Each rank keeps only the embeddings that it made.

    Args:
        states: the numbers of the populations that the maps are scaled for.
        targets: one for each of those. The embedding may focus on the columns that explain them.
        scratch: a folder for the results to be mapped from, if they do not fit in memory.
        given: a fitted model's maps, to use in place of new ones.
        only: the sorted numbers of the only populations to embed. The others get just moments.
    """
    budget = options.budget

    def fit_maps(sample: AgentSample) -> FeatureMaps:
        maps = given or (
            fit_embedder(sample, store, options, targets),
            Moments.fit(sample, options.dtype),
        )
        return FeatureMaps(*maps, SamplingNoise.measure(sample, *maps, budget.device))

    def means(part: Part, shard: Shard, advance: Advance) -> Tree:
        if only is None:
            embeddings, moments = _joined(averages(maps[:2], [part], budget, advance, shard.rows))
            return {"embeddings": embeddings, "moments": moments}
        (moments,) = _joined(averages(maps[1:2], [part], budget, advance, shard.rows))
        blocks = averages(maps[:1], _taken(part, shard.rows_of(only), budget), budget)
        (embeddings,) = _joined(blocks) or [moments.new_empty(0, options.features)]
        return {"embeddings": embeddings, "moments": moments}

    sharded = ShardedPass(store, options, job, WHOLE if only is None else SAMPLED)
    held = sharded.own(only)
    with job.stage("embed", sharded.agents) as advance:
        draw_sample = partial(AgentSample.draw, store, states, options.seed)
        maps, checksum, _ = sharded.agree_on_maps(draw_sample, fit_maps)
        count = sharded.populations
        shapes = (
            (count if held is None else len(held), 1, options.features),
            (count, 2 * store.width),
        )
        embeddings, moments = (RowBuffer(s, options.dtype, budget.device, scratch) for s in shapes)
        for found in sharded.run(means, checksum, advance):
            embeddings.append(found["embeddings"])
            moments.append(found["moments"])
        return Summaries(
            *maps,
            embeddings=embeddings.finish(),
            moments=sharded.everyones(moments.finish()),
            context=store.context,
            sizes=store.sizes,
            allowed=store.allowed,
            schema=store.schema,
            names=store.names,
            held=held,
        )


def projected(
    store: Store,
    summaries: Summaries,
    view: View,
    options: EmbeddingOptions,
    job: Job,
    scratch: Path | None,
) -> Summaries:
    """The view's coordinates for this rank's populations, from only the features that it needs."""
    budget, feature_map = options.budget, view.feature_map(summaries)

    def coordinates(part: Part, shard: Shard, advance: Advance) -> Tree:
        (means,) = _joined(averages([feature_map], [part], budget, advance, shard.rows))
        own = slice(shard.numbers.start, shard.numbers.stop)
        context = with_sizes(
            send(store.context[own], budget.device), store.sizes[own], view.uses_size
        )
        return {"coordinates": view(means.double(), context)}

    sharded = ShardedPass(store, options, job, "coordinates")
    with job.stage("project", sharded.agents) as advance:
        table = RowBuffer(
            (sharded.populations, 1, view.width), torch.float64, budget.device, scratch
        )
        for found in sharded.run(coordinates, sharded.checksum([feature_map, view]), advance):
            table.append(found["coordinates"])
    return replace(summaries, embeddings=table.finish(), held=sharded.own(), is_projected=True)


def _joined(blocks: Iterable[list[Tensor]]) -> list[Tensor]:
    return [joined(each) for each in zip(*blocks, strict=True)]


def _taken(part: Part, rows: np.ndarray, budget: Budget) -> Iterator[Part]:
    """Copies of those populations, a few at a time."""
    name, populations = part
    largest = int((populations.offsets[rows + 1] - populations.offsets[rows]).max(initial=1))
    for span in spans(len(rows), budget.block_rows(8 * largest * (populations.width + 2))):
        yield name, take_rows(populations, rows[span])
