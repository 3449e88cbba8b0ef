"""The regression's options, checked."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from mf_scale.embedding.views.base import VIEWS
from mf_scale.embedding.views.raw import widest
from mf_scale.errors import InputError
from mf_scale.fqi.pessimism import DEFAULT_PESSIMISM
from mf_scale.kernels import Kernel
from mf_scale.ridge.prepare import parse_outer
from mf_scale.runtime.options import is_auto, one_of, positive_number, whole_number

_GATED_RANK = 16


@dataclass(frozen=True)
class ModelOptions:
    """The tuner picks one of `views`. A `ridge` of None and a `rank` of "auto" are left to it too."""

    paper: bool
    views: tuple[str, ...]
    outer: Kernel
    rank: int | str | None
    ridge: float | None
    pessimism: float
    is_gated: bool

    @classmethod
    def parse(
        cls,
        *,
        variant: Any,
        view: Any,
        outer: Any,
        rank: Any,
        ridge: Any,
        inner: Any,
        features: Any,
        pessimism: Any = 0,
        **_: Any,
    ) -> "ModelOptions":
        variant = one_of("variant", variant, ("auto", "default", "paper", "deep_sets"))
        paper, is_gated = variant in ("paper", "deep_sets"), variant == "deep_sets"
        kernel, view = parse_outer(outer, variant), one_of("view", view, ("auto", *VIEWS))
        if rank is not None and not is_auto(rank):
            rank = whole_number("rank", rank)
        if is_gated:
            if kernel.name != "linear" or view not in ("auto", "raw") or rank is None:
                raise InputError(
                    "variant='deep_sets' is linear in its gated features; leave outer and view "
                    "out, and give rank as a number or not at all."
                )
            rank = rank if isinstance(rank, int) else _GATED_RANK
        elif paper and (isinstance(rank, int) or view not in ("auto", "raw")):
            raise InputError("variant='paper' has no projection; leave rank and view out.")
        if view == "moments" and isinstance(rank, int):
            raise InputError("view='moments' keeps every column's mean and spread; leave rank out.")
        if view == "denoised" and rank is None:
            raise InputError("view='denoised' needs a rank; leave rank out, or give a number.")

        views: tuple[str, ...] = (view,)
        if view == "auto":
            # A given rank or lengthscale refers to the embeddings as they are.
            is_raw = paper or not is_auto(rank) or kernel.lengthscale is not None
            # A given inner kernel, or a linear outer one, is a statement about the embedding.
            is_exact = isinstance(features, str) and features == "exact"
            needs_embedding = is_exact or not is_auto(inner) or kernel.name == "linear"
            views = ("raw",) if is_raw else VIEWS[needs_embedding:]
        if is_auto(rank) and views == ("raw",) and (paper or kernel.lengthscale is not None):
            rank = None
        ridge = None if is_auto(ridge) else positive_number("ridge", ridge)
        return cls(paper, views, kernel, rank, ridge, _parse_pessimism(pessimism, paper), is_gated)

    def widest(self, rows: int, features: int, columns: int, actions: int = 1) -> int:
        """The most coordinates that tuning can leave a population, apart from its context."""
        if self.is_gated and isinstance(self.rank, int):
            return actions * self.rank**2  # Products expand the coordinates to these features.
        return max(widest(view, self.rank, rows, features, columns) for view in self.views)


def _parse_pessimism(given: Any, paper: bool) -> float:
    if is_auto(given):
        return 0.0 if paper else DEFAULT_PESSIMISM
    if isinstance(given, bool) or not isinstance(given, Real) or not 0 <= float(given) < math.inf:
        raise InputError(f"pessimism is {given!r}; give a finite number, or 0 for none.")
    if paper and given:
        raise InputError("the paper has no pessimism; leave it out, or use the default variant.")
    return float(given)
