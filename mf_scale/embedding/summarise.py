"""The one pass over the agents, which turns each population into its summaries."""

from functools import partial
from pathlib import Path

import numpy as np

from mf_scale.data.store import Store
from mf_scale.embedding.averages import averages
from mf_scale.embedding.buffer import RowBuffer
from mf_scale.embedding.maps import Embedder
from mf_scale.embedding.maps.moments import Moments
from mf_scale.embedding.noise import SamplingNoise
from mf_scale.embedding.options import EmbeddingOptions, FeatureMaps, fit_embedder
from mf_scale.embedding.pilot import Pilot
from mf_scale.embedding.sharding import ShardedPass
from mf_scale.embedding.summaries import Summaries
from mf_scale.parallel.job import Job


def summarise(
    store: Store,
    states: np.ndarray,
    options: EmbeddingOptions,
    job: Job,
    scratch: Path | None = None,
    given: tuple[Embedder, Moments] | None = None,
) -> Summaries:
    """Summarise every population of `store`. Each rank keeps only the embeddings that it made.

    Args:
        states: the numbers of the populations that the maps are scaled for.
        scratch: a folder for the results to be mapped from, if they do not fit in memory.
        given: a fitted model's maps, to use in place of new ones.
    """
    device = options.budget.device

    def fit_maps(pilot: Pilot) -> FeatureMaps:
        maps = given or (fit_embedder(pilot, store, options), Moments.fit(pilot, options.dtype))
        return FeatureMaps(*maps, SamplingNoise.measure(pilot, *maps, device))

    draw_pilot = partial(Pilot.draw, store, states, options.seed)
    sharded = None if job.is_plain else ShardedPass(store, options, job)
    sizes = store.sizes[sharded.held] if sharded else store.sizes
    with job.stage("embed", int(sizes.sum())) as advance:
        if sharded:
            maps = sharded.agree_on_maps(draw_pilot, fit_maps)
            blocks = sharded.averages(maps, advance)
        else:
            maps = fit_maps(draw_pilot())
            blocks = averages(maps[:2], store.parts, options.budget, advance)
        shapes = (len(sizes), 1, options.features), (len(sizes), 2 * store.width)
        buffers = [RowBuffer(shape, options.dtype, device, scratch) for shape in shapes]
        for means in blocks:
            for buffer, block in zip(buffers, means, strict=True):
                buffer.append(block)
        embeddings, moments = (buffer.finish() for buffer in buffers)
        described = store.context, store.sizes, store.allowed, store.schema, store.names
        summaries = Summaries(
            maps.embedder, maps.moment_map, maps.noise, embeddings, moments, *described
        )
        return sharded.exchange(summaries) if sharded else summaries
