"""Lets gradients flow from populations' embeddings back to their agents."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mf_scale.data.populations import Populations
from mf_scale.data.weights import total_weights
from mf_scale.embedding.maps import Embedder
from mf_scale.embedding.maps.fourier import FourierEmbedder
from mf_scale.errors import InputError
from mf_scale.runtime.blocks import spans, tile_entries


def with_gradients(embeddings: Tensor, embedder: Embedder, populations: Populations) -> Tensor:
    """The same embeddings, as a function of the tensor that the `populations` were given as."""
    offsets, weights = populations.offsets, populations.weights
    weights = np.ones(offsets[-1]) if weights is None else weights
    shares = weights / total_weights(weights, offsets).repeat(populations.sizes)
    owners = np.arange(len(populations)).repeat(populations.sizes)
    return _MeanFeatures.apply(populations.tracked, embeddings, embedder, shares, owners)


class _MeanFeatures(torch.autograd.Function):
    """The features are computed again a tile at a time, so no table of them is ever kept."""

    @staticmethod
    def forward(ctx: Any, agents: Tensor, embeddings: Tensor, *details: Any) -> Tensor:
        ctx.save_for_backward(agents)
        ctx.details = details
        return embeddings.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_embedding: Tensor) -> tuple[Tensor | None, ...]:
        (agents,), (embedder, shares, owners) = ctx.saved_tensors, ctx.details
        if not isinstance(embedder, FourierEmbedder):
            raise InputError(
                "gradients flow only through Fourier features; detach the populations, or leave out "
                "features='exact' and inner='relu'."
            )
        centre = embedder.centre.to(agents.device)
        angular = 2 * math.pi * embedder.frequencies.to(agents.device)
        length = math.sqrt(2 * embedder.kernel.variance / embedder.features)
        result = torch.empty_like(agents)
        for rows in spans(len(agents), max(tile_entries(agents.device) // embedder.features, 1)):
            angles = (agents[rows] - centre) @ angular
            by_cosine, by_sine = by_embedding[owners[rows]].chunk(2, dim=1)
            by_angle = by_sine * angles.cos() - by_cosine * angles.sin()
            result[rows] = by_angle @ angular.T * centre.new_tensor(length * shares[rows, None])
        return result, None, None, None, None
