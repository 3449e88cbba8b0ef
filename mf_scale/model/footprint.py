"""What a fit holds in memory besides its solver."""

from mf_scale.coverage.coverage import coverage_bytes
from mf_scale.data.store import Store
from mf_scale.embedding.embedded import Source
from mf_scale.embedding.options import EmbeddingOptions
from mf_scale.embedding.views.base import sample_bytes
from mf_scale.ridge.footprint import Size


def fit_size(size: Size, width: int, source: Source, embedding: EmbeddingOptions) -> Size:
    """`size` with its width and bytes filled in, for a view of so many coordinates."""
    shape = size.rows, embedding.features, source.width
    for_the_maps = embedding.setup_bytes(source) if isinstance(source, Store) else 0
    return size._replace(
        width=width + source.context.shape[1],
        setup=max(sample_bytes(*shape), for_the_maps),
        besides=coverage_bytes(*shape) if size.has_queries else 0,
    )
