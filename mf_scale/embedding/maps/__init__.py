"""Feature maps: the functions of an agent that are averaged over a population."""

from mf_scale.embedding.maps.exact import ExactEmbedder
from mf_scale.embedding.maps.fourier import FourierEmbedder
from mf_scale.embedding.maps.gated import GatedEmbedder

# A feature map whose inner products approximate the inner kernel.
Embedder = FourierEmbedder | GatedEmbedder | ExactEmbedder


def features_option(embedder: Embedder) -> int | str:
    """The value of the option `features` that asks for this embedder."""
    return "exact" if isinstance(embedder, ExactEmbedder) else embedder.features
