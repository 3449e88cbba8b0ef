"""Choosing the rank, lengthscales and ridge that the user left open.

Candidates are compared by Gaussian-process marginal likelihood on a bounded sample of the rows.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.vectors import Vectors
from mf_scale.errors import InputError
from mf_scale.kernels import Kernel
from mf_scale.learn.projection import Projection, principal_directions
from mf_scale.learn.regression import Space, parse_outer
from mf_scale.runtime.options import is_auto, one_of, positive_number, whole_number
from mf_scale.runtime.sampling import pick_rows
from mf_scale.solvers.kernel import Pairs

_ROWS_FOR_DIRECTIONS = 4096
_ROWS_FOR_LIKELIHOOD = 768
_OCTAVES = range(-4, 6)  # Lengthscales tried, in doublings of the median distance.
_RIDGE_FLOOR = 1e-6
_VARIANCE_KEPT = 0.999
_RESOLUTION = 1e-5  # Embeddings closer than this differ by rounding only.


@dataclass(frozen=True)
class ModelOptions:
    """The regression's options. A `ridge` of None and a `rank` of "auto" are left to the tuner."""

    paper: bool
    outer: Kernel
    rank: int | str | None
    ridge: float | None

    @classmethod
    def parse(cls, *, variant: Any, outer: Any, rank: Any, ridge: Any, **_: Any) -> "ModelOptions":
        paper = one_of("variant", variant, ("auto", "default", "paper")) == "paper"
        kernel = parse_outer(outer, paper)
        if is_auto(rank):
            # A given lengthscale refers to the embeddings as they are.
            rank = None if paper or kernel.lengthscale is not None else rank
        elif rank is not None:
            rank = whole_number("rank", rank)
            if paper:
                raise InputError("variant='paper' has no projection; leave rank out.")
        return cls(paper, kernel, rank, None if is_auto(ridge) else positive_number("ridge", ridge))


class Setting(NamedTuple):
    space: Space
    ridge: float


class _View(NamedTuple):
    """A projection, and lengthscales for its coordinates that put the median distance at one."""

    projection: Projection
    lengthscales: Tensor


class _Spectrum(NamedTuple):
    """The eigendecomposition of one space's kernel matrix, which serves every ridge and target."""

    space: Space
    values: Tensor
    vectors: Tensor


class Tuner:
    """Finds the best `Setting` for targets on the sample `rows`."""

    def __init__(
        self,
        options: ModelOptions,
        vectors: Vectors,
        states: np.ndarray,
        actions: Tensor,
        seed: int,
    ) -> None:
        self._options, self._count = options, len(states)
        self._action_count = int(actions.max()) + 1
        # The directions follow the embedding's seed, so that one seed in `settings_` repeats both.
        picked = pick_rows(len(states), _ROWS_FOR_DIRECTIONS, vectors.embedder.seed)
        embeddings, context = vectors.read(states[picked], actions.device)
        self.rows = pick_rows(len(states), _ROWS_FOR_LIKELIHOOD, seed)
        self._sample = vectors.read(states[self.rows], actions.device)
        self._actions = actions[self.rows]
        whole = Projection.fit(embeddings, context, centred=not options.paper)
        self._views = self._offer_views(whole, embeddings, vectors.noise.to(embeddings))
        self._spectra: dict[tuple[int, int], _Spectrum] = {}

    def fixed(self) -> Setting | None:
        """The setting, if the options leave nothing to choose."""
        if self._options.outer.lengthscale is None or self._options.ridge is None:
            return None
        return Setting(self._space(0, 0), self._options.ridge)

    def best(self, targets: Tensor) -> Setting:
        centred = targets if self._options.paper else targets - targets.mean()
        scaled = centred / (float(centred.abs().max()) or 1.0)
        found = [self._climb(view, scaled) for view in range(len(self._views))]
        return max(found, key=lambda scored: scored[0])[1]

    def _offer_views(self, whole: Projection, embeddings: Tensor, noise: Tensor) -> list[_View]:
        rank = self._options.rank
        if rank is None:
            return [self._view(whole)]
        variances, directions = principal_directions(embeddings - whole.mean)
        if isinstance(rank, int):
            return [self._view(whole.onto(directions[:, :rank]))]
        # The share of each direction's variance that is not sampling noise.
        signal = 1 - (noise @ directions).square().mean(0) / variances.clamp_min(_RESOLUTION**4)
        shrinkage = signal.clamp_min(1e-3)
        denoised = _leading(shrinkage.square() * variances)
        plain = self._view(whole.onto(directions[:, : _leading(variances)]))
        if shrinkage[: plain.projection.rank].min() > 0.9:
            return [plain]
        # Small populations that were observed whole have no noise, so the plain view competes.
        return [self._view(whole.onto(directions[:, :denoised]), shrinkage[:denoised]), plain]

    def _view(self, projection: Projection, shrinkage: Tensor | None = None) -> _View:
        """Weigh the embedding and the context equally."""
        split = projection.width - len(projection.context_centre)
        embedded, context = projection(*self._sample).tensor_split([split], dim=1)
        shrinkage = embedded.new_ones(split) if shrinkage is None else shrinkage / shrinkage.max()
        lengthscales = [
            _median_distance(embedded * shrinkage) / shrinkage,
            context.new_ones(context.shape[1]) * _median_distance(context),
        ]
        return _View(projection, torch.cat(lengthscales))

    def _space(self, view: int, octave: int) -> Space:
        projection, lengthscales = self._views[view]
        outer = self._options.outer
        if outer.lengthscale is None:
            if (lengthscales == lengthscales[0]).all():
                lengthscales = lengthscales[:1]
            outer = outer.with_lengthscale((2.0**octave * lengthscales).tolist())
        return Space(projection, outer, self._action_count, self._options.paper)

    def _climb(self, view: int, targets: Tensor) -> tuple[float, Setting]:
        """Double or halve the lengthscale for as long as the likelihood rises."""
        outer = self._options.outer
        if outer.lengthscale is not None or outer.name == "linear":
            return self._score(view, 0, targets)
        octave, best = 1, self._score(view, 1, targets)
        for step in (1, -1):
            while octave + step in _OCTAVES:
                neighbour = self._score(view, octave + step, targets)
                if neighbour[0] <= best[0]:
                    break
                octave, best = octave + step, neighbour
        return best

    def _score(self, view: int, octave: int, targets: Tensor) -> tuple[float, Setting]:
        """The log marginal likelihood at the best ridge, with the kernel's amplitude profiled out."""
        space, values, vectors = self._spectrum(view, octave)
        ridges = values.new_tensor([self._options.ridge or 0.0])
        if self._options.ridge is None:
            top = math.log10(10 * len(values) / self._count)
            exponents = np.arange(math.log10(_RIDGE_FLOOR), max(top, -5), 0.25)
            ridges = values.new_tensor(10**exponents) * (float(values.mean()) or 1.0)
        # n * ridge is the noise variance, which a sample shares with the whole batch.
        shifted = values + self._count * ridges[:, None]
        misfit = ((targets @ vectors).square() / shifted).mean(1).clamp_min(1e-300)
        likelihoods = -(len(values) * misfit.log() + shifted.log().sum(1)) / 2
        return float(likelihoods.max()), Setting(space, float(ridges[likelihoods.argmax()]))

    def _spectrum(self, view: int, octave: int) -> _Spectrum:
        if (view, octave) not in self._spectra:
            space = self._space(view, octave)
            pairs = Pairs(space.points(space.projection(*self._sample)), self._actions)
            values, vectors = torch.linalg.eigh(space.kernel.matrix(pairs, pairs))
            self._spectra[view, octave] = _Spectrum(space, values.clamp_min(0), vectors)
        return self._spectra[view, octave]


def _leading(variances: Tensor) -> int:
    """How many leading directions hold nearly all the variance."""
    cumulative = variances.cumsum(0)
    return int((cumulative < _VARIANCE_KEPT * cumulative[-1]).sum()) + 1


def _median_distance(points: Tensor) -> float:
    """Between points that differ at all; 1 if none do."""
    if points.shape[1] == 0:
        return 1.0
    distances = torch.cdist(points, points)
    distances = distances[distances > _RESOLUTION]
    return float(distances.median()) if len(distances) else 1.0
