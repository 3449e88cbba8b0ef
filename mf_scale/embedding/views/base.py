"""What all views share: centring, projection, the context, and first lengthscales."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.agent_sample import column_scales
from mf_scale.embedding.maps import Embedder
from mf_scale.embedding.maps.fourier import FourierEmbedder
from mf_scale.embedding.maps.joint import Joint
from mf_scale.embedding.maps.moments import Moments
from mf_scale.embedding.noise import SamplingNoise, draw_count, is_joint
from mf_scale.embedding.summaries import Summaries
from mf_scale.kernels.base import Kernel
from mf_scale.ridge.pairs import PairKernel
from mf_scale.runtime.devices import moved_to
from mf_scale.runtime.memory import Budget, large_empty
from mf_scale.runtime.sampling import pick_rows
from mf_scale.runtime.shrinking import Blocks
from mf_scale.runtime.transfers import send

# How many directions to keep. None keeps the summary whole.
Rank = int | Literal["auto"] | None

MOST_SAMPLED = 4096  # No stage reads the embeddings of more rows than this.
RESOLUTION = 1e-5  # Summaries that are closer than this differ by rounding only.
_FEWEST_ROWS, _MOST_NUMBERS = 64, 2**23  # Limits on the sample that a view is fitted to.
_ROWS_FOR_DISTANCES = 512
_FAR_CONTEXT = 20.0  # In robust standard deviations.


class Request(NamedTuple):
    """What a view is fitted for: the populations numbered `states`, in a log with so many actions."""

    summaries: Summaries
    states: np.ndarray
    actions: int
    rank: Rank
    is_centred: bool
    uses_size: bool = False


@dataclass(frozen=True, eq=False)
class View:
    """Maps a population to [(summary - mean) @ basis, standardised context].

    Without a basis, the summary is kept whole. A pruned or focused view sees only the embedding's features
    numbered `kept`. With `uses_size`, the context ends with the log of the number of agents.
    """

    name: ClassVar[str]
    uses_moments: ClassVar[bool] = False
    shares_lengthscale: ClassVar[bool] = False  # Whether the summary has only one lengthscale.
    removes_noise: ClassVar[bool] = False
    may_be_pruned: ClassVar[bool] = False

    mean: Tensor
    basis: Tensor | None
    context_centre: Tensor
    context_scale: Tensor
    kept: Tensor | None = field(default=None, kw_only=True)
    uses_size: bool = field(default=False, kw_only=True)

    @classmethod
    def widest(cls, rank: Rank, rows: int, features: int, columns: int, actions: int) -> int:
        """The most coordinates that the view can have. It is known before any agent is read."""
        if rank == "auto":
            return min(cls.most_directions(rows), features, rows)
        return min(rank or features, features)

    @staticmethod
    def most_directions(rows: int) -> int:
        """The limit on a rank that is left to the view."""
        return 32

    @staticmethod
    def summary(averages: Tensor) -> Tensor:
        return averages

    @staticmethod
    def features_of(embedder: Embedder) -> Tensor | None:
        """Those that the view is fitted to, unless it is all."""
        return None

    def reduce(self, centred: Tensor, request: Request) -> tuple[Self, Tensor]:
        """The view with its basis, and each coordinate's weight, from a sample of the summaries."""
        raise NotImplementedError

    @classmethod
    def fit(cls, request: Request, device: torch.device) -> "ScaledView":
        summaries, states = request.summaries, request.states
        most = _sample_rows(summaries.embedder.features)
        # This uses the embedding's seed, so that the one seed in `settings_` repeats both.
        picked = states[pick_rows(len(states), most, summaries.embedder.seed)]
        averages, context = summaries.read(picked, device, cls.uses_moments)
        context = with_sizes(context, summaries.sizes[picked], request.uses_size)
        if (kept := cls.features_of(summaries.embedder)) is not None:
            averages = averages[:, (kept := kept.to(device))]
        summary = cls.summary(averages)
        mean = summary.mean(0) if request.is_centred else summary.new_zeros(summary.shape[1])
        whole = cls(mean, None, *context_scaling(context), kept=kept, uses_size=request.uses_size)
        view, weights = whole.reduce(summary - mean, request)

        sample = view(averages[:_ROWS_FOR_DISTANCES], context[:_ROWS_FOR_DISTANCES])
        summary, context = sample.tensor_split([len(weights)], dim=1)
        weights = weights / weights.max()
        # The weights go into the lengthscales, so `settings_` can repeat a fit exactly.
        # The summary and the context each get a median distance of one, so they count equally.
        lengthscales = [
            _median_distance(summary * weights) / weights,
            context.new_ones(context.shape[1]) * _median_distance(context),
        ]
        places = torch.arange(view.width, device=device)
        scaled = ScaledView(view, torch.cat(lengthscales), places)
        return scaled.tied(places < len(weights)) if cls.shares_lengthscale else scaled

    @property
    def option(self) -> str:
        """The value of the option `view` that asks for this one."""
        return self.name

    @property
    def uses_embedding(self) -> bool:
        return not self.uses_moments

    @property
    def rank(self) -> int | None:
        return None if self.basis is None else self.basis.shape[1]

    @property
    def summary_width(self) -> int:
        return len(self.mean) if self.basis is None else self.basis.shape[1]

    @property
    def width(self) -> int:
        return self.summary_width + len(self.context_centre)

    def onto(self, directions: Tensor, rank: int) -> Self:
        """Keep the first `rank` directions. Zeros fill in if a small sample gave too few."""
        missing = max(min(rank, len(directions)) - directions.shape[1], 0)
        basis = torch.nn.functional.pad(directions[:, :rank], (0, missing))
        return replace(self, basis=basis.contiguous())

    def to(self, device: torch.device) -> Self:
        return moved_to(self, device)

    def pair_kernel(self, outer: Kernel, actions: int, share: float | None) -> PairKernel:
        return PairKernel(outer.unscaled(), actions, share, outer.variance)

    def __call__(self, averages: Tensor, context: Tensor) -> Tensor:
        coordinates = self.centred(averages, context)
        if self.basis is not None:
            coordinates = coordinates @ self.basis
        return self.with_context(coordinates, context)

    def centred(self, averages: Tensor, context: Tensor) -> Tensor:
        """What the basis is applied to."""
        return self.summary(averages) - self.mean

    def with_context(self, table: Tensor, context: Tensor) -> Tensor:
        if not self.context_centre.numel():
            return table
        standard = (context - self.context_centre) / self.context_scale
        return torch.cat([table, _compressed(standard)], dim=1)

    def feature_map(self, summaries: Summaries) -> Embedder | Moments | Joint:
        """The map whose averages the view takes."""
        embedder = summaries.embedder
        if self.kept is not None:
            assert isinstance(embedder, FourierEmbedder)
            embedder = embedder.only(self.kept.cpu())
        if self.uses_moments and self.uses_embedding:
            return Joint(summaries.moment_map, embedder)
        return summaries.moment_map if self.uses_moments else embedder

    def select(self, embeddings: Tensor, moments: Tensor) -> Tensor:
        """That map's averages."""
        if not self.uses_embedding:
            return moments
        own = self._own(embeddings)
        return torch.cat([moments, own], dim=1) if self.uses_moments else own

    def averages(
        self, summaries: Summaries, numbers: np.ndarray, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """The same for some logged populations, with their context."""
        averages, context = summaries.read(numbers, device, self.uses_moments)
        context = with_sizes(context, summaries.sizes[numbers], self.uses_size)
        if self.uses_moments and self.uses_embedding:
            averages = self.select(summaries.read(numbers, device)[0], averages)
        return averages if self.uses_moments else self._own(averages), context

    def _own(self, features: Tensor) -> Tensor:
        return features if self.kept is None else features[:, self.kept]

    def read(
        self,
        summaries: Summaries,
        numbers: np.ndarray,
        budget: Budget,
        then: Callable[[Tensor], Tensor] = lambda coordinates: coordinates,
    ) -> Tensor:
        """The coordinates of some populations, passed through `then` a block at a time."""
        device, width = self.mean.device, then(self.mean.new_empty(0, self.width)).shape[1]
        result = large_empty((len(numbers), width), self.mean.dtype, device)

        def project(rows: slice) -> Tensor:
            if summaries.is_projected:
                return then(summaries.read(numbers[rows], device)[0])
            return then(self(*self.averages(summaries, numbers[rows], device)))

        read = len(self.mean) if self.kept is None else summaries.embeddings.shape[2]
        blocks = Blocks(budget.block_rows(4 * 8 * read))  # Four float64 copies are made.
        for rows, block in blocks.map(project, len(numbers)):
            result[rows] = block
        return result

    def draw_errors(self, noise: SamplingNoise, count: int, seed: int) -> Tensor:
        """(count, width) Gaussian draws of the coordinates' sampling error."""
        rng = np.random.default_rng([seed, 5])
        errors = self.summary_errors(noise, lambda width: rng.standard_normal((count, width)))
        return torch.nn.functional.pad(errors, (0, len(self.context_centre)))

    def summary_errors(self, noise: SamplingNoise, draw: Callable[[int], np.ndarray]) -> Tensor:
        """`draw` gives standard Gaussian rows of any width."""
        factor = self._own(noise.factor.to(self.mean))
        factor = factor if self.basis is None else factor @ self.basis
        return factor.new_tensor(draw(len(factor))) @ factor


@dataclass(frozen=True, eq=False)
class ScaledView:
    """A view, and the lengthscales that tuning starts from.

    Coordinates with the same number in `groups` keep the ratio of their lengthscales.
    """

    view: View
    lengthscales: Tensor
    groups: Tensor

    def tied(self, together: Tensor) -> "ScaledView":
        """With the coordinates that are flagged in `together` in one group."""
        groups = torch.where(together, -1, self.groups).unique(return_inverse=True)[1]
        return replace(self, groups=groups)


def with_sizes(context: Tensor, sizes: np.ndarray, is_wanted: bool) -> Tensor:
    if not is_wanted:
        return context
    return torch.column_stack([context, send(np.log(sizes, dtype=np.float64), context.device)])


def context_scaling(context: Tensor) -> tuple[Tensor, Tensor]:
    table = context.numpy(force=True)
    return context.new_tensor(np.median(table, axis=0)), context.new_tensor(column_scales(table))


def sample_bytes(rows: int, features: int, columns: int) -> int:
    """The memory for fitting a view: three float64 copies of its sample and of the noise's factor."""
    sampled, draws = min(rows, _sample_rows(features)), min(draw_count(rows, features), features)
    # The latent view adds the moments to a dozen covariances of the embedding.
    joint = 12 * 8 * 4 * columns * (columns + features) * is_joint(features, columns)
    return joint + 3 * 8 * max((sampled + draws) * features, 4 * sampled * columns)


def _sample_rows(features: int) -> int:
    return min(max(_MOST_NUMBERS // features, _FEWEST_ROWS), MOST_SAMPLED)


def _compressed(context: Tensor) -> Tensor:
    """Logarithmic far from zero. Next to one huge value, other distances would be lost to rounding."""
    near = context.clamp(-_FAR_CONTEXT, _FAR_CONTEXT)
    return near + (context - near).abs().nan_to_num().log1p() * context.sign()


def _median_distance(points: Tensor) -> float:
    """Between points that differ at all; 1 if none do."""
    if points.shape[1] == 0:
        return 1.0
    distances = torch.pdist(points)
    distances = distances[distances > RESOLUTION]
    return float(distances.median()) if len(distances) else 1.0
