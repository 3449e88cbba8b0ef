"""The ways of seeing a population that the tuner chooses among."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.maps.gated import GatedEmbedder
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.base import Projection
from mf_scale.embedding.views.directions import clearest_directions, leading, principal_directions
from mf_scale.runtime.sampling import pick_rows

MOST_SAMPLED = 4096  # No stage samples the embeddings of more transitions.
_FEWEST_ROWS, _MOST_NUMBERS = 64, 2**23  # In the sample that sets the directions.
_ROWS_FOR_DISTANCES = 512
_MOST_DENOISED = 32
_MOST_RAW_NUMBERS = 2**23  # In a whole batch's coordinates, once they are wider than that.
_RESOLUTION = 1e-5  # Summaries closer than this differ by rounding only.
# Of a moment that looks like noise. It may be a small population's true state.
_LEAST_WEIGHT = 0.03
_IGNORED = 1e-9  # The weight of a moment that never varied.


@dataclass(frozen=True, eq=False)
class View:
    """A projection, and first lengthscales for its coordinates that put the median distance at one.

    Coordinates with the same number in `groups` keep the ratio of their lengthscales.
    """

    projection: Projection
    lengthscales: Tensor
    groups: Tensor

    def tied(self, together: Tensor) -> "View":
        """With the coordinates flagged in `together` in one group."""
        groups = torch.where(together, -1, self.groups).unique(return_inverse=True)[1]
        return replace(self, groups=groups)


def widest(name: str, rank: int | str | None, rows: int, features: int, columns: int) -> int:
    """The most coordinates that a view can have, known before any agent is read."""
    if name == "moments":
        return 2 * columns
    if rank is None or isinstance(rank, int):
        return min(rank or features, features)
    return min(_MOST_DENOISED if name == "denoised" else _most_raw(rows), features, rows)


def _most_raw(rows: int) -> int:
    return max(_MOST_DENOISED, _MOST_RAW_NUMBERS // rows)


def build_view(
    name: str,
    vectors: Summaries,
    states: np.ndarray,
    rank: int | str | None,
    centred: bool,
    device: torch.device,
    gated_actions: int = 0,
) -> View:
    """The view `name` of the populations numbered `states`. It depends on no target."""
    most = min(max(_MOST_NUMBERS // vectors.embedder.features, _FEWEST_ROWS), MOST_SAMPLED)
    # This follows the embedding's seed, so that the one seed in `settings_` repeats both.
    picked = states[pick_rows(len(states), most, vectors.embedder.seed)]
    stored, context = vectors.read(picked, device, moments=name == "moments")
    projection = Projection.fit(name, stored, context, centred)
    weights = torch.ones_like(projection.mean)
    if name == "moments":
        variances = projection(stored, context)[:, : len(weights)].var(0, correction=0)
        weights = _moment_weights(variances, vectors.noise.moments.to(variances))
    elif name == "denoised":
        variances, directions, weights = clearest_directions(
            stored - projection.mean, vectors.noise.factor.to(stored), vectors.noise.draws
        )
        if not isinstance(rank, int):
            rank = min(leading(weights.square() * variances), _MOST_DENOISED)
        projection, weights = _keep(projection, directions, weights, rank)
    elif gated_actions:
        assert isinstance(vectors.embedder, GatedEmbedder)
        assert isinstance(rank, int)
        projection = _gated(projection, stored, vectors.embedder, gated_actions, rank)
        weights = weights.new_ones(projection.summary_width)
    elif rank is not None:
        variances, directions = principal_directions(stored - projection.mean)
        if not isinstance(rank, int):
            rank = min(leading(variances), _most_raw(len(states)))
        projection, weights = _keep(projection, directions, weights, rank)

    sample = projection(stored[:_ROWS_FOR_DISTANCES], context[:_ROWS_FOR_DISTANCES])
    summary, context = sample.tensor_split([len(weights)], dim=1)
    weights = weights / weights.max()
    # The summary and the context count equally.
    lengthscales = [
        _median_distance(summary * weights) / weights,
        context.new_ones(context.shape[1]) * _median_distance(context),
    ]
    places = torch.arange(projection.width, device=device)
    view = View(projection, torch.cat(lengthscales), places)
    return view.tied(places < len(weights)) if name == "raw" else view


def steered(before: Tensor, actions: Tensor, after: Tensor) -> Tensor:
    """Flags the coordinates whose change is mostly set by the action and the other coordinates."""
    before, after = before - before.mean(0), after - after.mean(0)
    causes = before.shape[1] + int(actions.max()) + 1
    if len(before) < 4 * causes:  # So few rows would fit anything.
        return torch.ones_like(before[0], dtype=torch.bool)
    slopes = (before * after).sum(0) / before.square().sum(0).clamp_min(1e-300)
    left_by_its_past = (after - slopes * before).square().sum(0)
    left_by_all = unforeseen(before, actions, after).square().sum(0)
    return left_by_all + len(after) * _RESOLUTION**2 < left_by_its_past / 2


def unforeseen(before: Tensor, actions: Tensor, after: Tensor) -> Tensor:
    """What is left of `after` by a linear fit on `before` and the action."""
    causes = torch.cat([before, torch.nn.functional.one_hot(actions).to(before)], dim=1)
    return after - causes @ (torch.linalg.pinv(causes, rtol=1e-6) @ after)


def _moment_weights(variances: Tensor, noise: Tensor) -> Tensor:
    """Standardise each moment, and shrink it by the share of its variance that is noise."""
    varies = variances > (10 * _RESOLUTION) ** 2
    weights = (1 - noise / variances).clamp_min(_LEAST_WEIGHT) * variances.rsqrt()
    return torch.where(varies, weights, _IGNORED)


def _gated(
    projection: Projection, stored: Tensor, embedder: GatedEmbedder, actions: int, rank: int
) -> Projection:
    """One fixed matrix for every action's block: the directions that hold most of their length."""
    length = embedder.block_length
    blocks = stored[:, : actions * length].reshape(-1, length)
    directions = principal_directions(blocks)[1][:, :rank]
    # The gates would see an eigenvector's arbitrary sign.
    largest = directions.take_along_dim(directions.abs().argmax(0, keepdim=True), dim=0)
    matrix = torch.nn.functional.pad(directions * largest.sign(), (0, rank - directions.shape[1]))
    basis = torch.block_diag(*[matrix] * actions)
    basis = torch.nn.functional.pad(basis, (0, 0, 0, embedder.features - len(basis)))
    shape = rank + len(projection.context_centre), rank
    gates = np.random.default_rng([embedder.seed, 10]).standard_normal(shape)
    return replace(projection.onto(basis), gates=basis.new_tensor(gates))


def _keep(
    projection: Projection, directions: Tensor, weights: Tensor, rank: int
) -> tuple[Projection, Tensor]:
    """The first `rank` directions. Zeros fill in where there were too few rows to give so many."""
    rank = min(rank, len(directions))
    missing = (0, max(rank - directions.shape[1], 0))
    basis = torch.nn.functional.pad(directions[:, :rank], missing)
    weights = torch.nn.functional.pad(weights, missing, value=float(weights.min()))
    return projection.onto(basis), weights[:rank]


def _median_distance(points: Tensor) -> float:
    """Between points that differ at all; 1 if none do."""
    if points.shape[1] == 0:
        return 1.0
    distances = torch.pdist(points)
    distances = distances[distances > _RESOLUTION]
    return float(distances.median()) if len(distances) else 1.0
