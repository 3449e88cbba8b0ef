"""The one parser of options. It turns what the user gave into the options of each stage."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from mf_scale.backends.products.choose import BACKEND_NAMES
from mf_scale.data.arrays import as_numbers, to_numpy
from mf_scale.data.outliers import keeps_outliers
from mf_scale.data.spaces import ranges_of
from mf_scale.embedding.options import EmbeddingOptions
from mf_scale.embedding.views.base import Rank, View
from mf_scale.embedding.views.denoised import PRUNED, DenoisedView, FocusedView
from mf_scale.embedding.views.latent import LatentView
from mf_scale.embedding.views.moments import MomentsView
from mf_scale.embedding.views.raw import GatedView, RawView
from mf_scale.errors import InputError
from mf_scale.fqi.bellman import Horizon
from mf_scale.fqi.problem import IterationOptions
from mf_scale.kernels.base import Kernel, Linear, ReLU
from mf_scale.kernels.parse import INNER_KERNELS, OUTER_KERNELS, parse_kernel
from mf_scale.kernels.stationary import RBF, Matern32, Multiscale, Radial
from mf_scale.ridge.plan import SolverOptions
from mf_scale.ridge.solvers.base import Method
from mf_scale.runtime.devices import resolve_device, resolve_dtype
from mf_scale.runtime.memory import Budget
from mf_scale.runtime.options import (
    checked_flag,
    checked_gamma,
    checked_horizon,
    checked_seed,
    is_auto,
    is_word,
    one_of,
    positive_number,
    whole_number,
)

# Every option.
DEFAULTS: dict[str, Any] = {
    **{"gamma": 0.95, "variant": "default", "seed": 0, "progress": False},
    **dict.fromkeys(["features", "inner", "view", "outer", "rank", "ridge", "pessimism"], "auto"),
    **dict.fromkeys(["iterations", "tol", "initial_q", "q_bounds", "solver", "centers"], "auto"),
    **dict.fromkeys(["backend", "device", "dtype", "memory"], "auto"),
    **{"horizon": None, "action_space": None, "backup": "auto"},
    **{"kernel": None, "fit_intercept": True, "calibrate": "auto", "by": None},
    **{"outliers": "refuse", "class_weight": None, "use_size": False},
}
_MOST_FEATURES, _MOST_CENTRES = 2**20, 2**15


class Variant(NamedTuple):
    """A preset of options. A literal one follows the paper: no centring, acceleration or pessimism.

    The last of its `views` is the embedding as it is.
    """

    name: str
    inner: type[Kernel]
    outer: type[Kernel]
    views: tuple[type[View], ...]
    rank: Rank
    is_literal: bool = True


_VIEWS = MomentsView, DenoisedView, FocusedView, RawView
DEFAULT = Variant("default", Multiscale, Matern32, _VIEWS, "auto", is_literal=False)
PAPER = Variant("paper", Multiscale, RBF, (RawView,), rank=None)
DEEP_SETS = Variant("deep_sets", ReLU, Linear, (GatedView,), rank=16)
_VARIANTS = {"auto": DEFAULT} | {each.name: each for each in (DEFAULT, PAPER, DEEP_SETS)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Config:
    """All options, checked before any agent is read. `given` holds them as the user wrote them.

    A `ridge` or `uses_size` of None is left to tuning.
    """

    given: dict[str, Any]
    variant: Variant
    embedding: EmbeddingOptions
    backup: str
    view: str
    outer: Kernel
    rank: Rank
    ridge: float | None
    pessimism: float
    uses_size: bool | None
    solver: SolverOptions
    iteration: IterationOptions
    progress: bool
    keeps_outliers: bool

    @property
    def seed(self) -> int:
        return self.embedding.seed

    @property
    def budget(self) -> Budget:
        return self.solver.budget

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Config":
        options, is_for_q = DEFAULTS | dict(given), "gamma" in given

        def parsed(name: str, parse: Any, auto: Any = None, **limits: Any) -> Any:
            return auto if is_auto(options[name]) else parse(name, options[name], **limits)

        variant, inner, outer = parse_kernels(options)
        budget = Budget.parse(options["memory"], resolve_device(options["device"]))
        dtype, tol = resolve_dtype(options["dtype"]), parsed("tol", positive_number)
        backend = one_of("backend", options["backend"], BACKEND_NAMES)
        is_exact = is_word(options["features"], "exact")
        embedding = EmbeddingOptions(
            features=0 if is_exact else parsed("features", _features, 512),
            is_exact=is_exact,
            inner=inner,
            seed=checked_seed(options["seed"]),
            dtype=dtype or torch.float32,
            budget=budget,
            backend=backend,
            may_focus=inner == Multiscale() and not variant.is_literal,
        )

        gamma, horizon = _discounting(options)
        iterations = parsed("iterations", whole_number)
        iteration = IterationOptions(
            gamma=gamma,
            iterations=iterations,
            tol=tol or 1e-3,
            initial_q=parsed("initial_q", _initial_q),
            q_bounds=parsed("q_bounds", _bounds),
            is_plain=variant.is_literal or iterations is not None,
            has_floor=not variant.is_literal,
            horizon=horizon,
            ranges=None if options["action_space"] is None else ranges_of(options["action_space"]),
        )

        name = one_of("solver", options["solver"], ("auto", *map(str, Method)))
        method = None if name == "auto" else Method(name)
        centres = parsed("centers", whole_number, most=_MOST_CENTRES)
        solver = SolverOptions(budget, method, centres, backend, dtype, tolerance=tol or 1e-6)

        config = cls(
            given=dict(given),
            variant=variant,
            embedding=embedding,
            backup=one_of("backup", options["backup"], ("auto", "dynamics", "log")),
            view=_view(options["view"], has_dynamics=is_for_q),
            outer=outer,
            rank=None if options["rank"] is None else parsed("rank", whole_number, "auto"),
            ridge=parsed("ridge", positive_number),
            pessimism=parsed("pessimism", _pessimism, 0.0 if variant.is_literal else 3.0),
            uses_size=parsed("use_size", checked_flag),
            # For Q, `tol` is the error in the answer, from which the solver's goal follows.
            solver=iteration.for_solver(solver) if is_for_q else solver,
            iteration=iteration,
            progress=options["progress"],
            keeps_outliers=keeps_outliers(options["outliers"]),
        )
        _refuse_clashes(config)
        return config


def _discounting(options: dict[str, Any]) -> tuple[float, Horizon | None]:
    steps = checked_horizon(options["horizon"])
    gamma = checked_gamma(options["gamma"], steps)
    if steps is None:
        return gamma, None
    if not (is_auto(options["iterations"]) and is_auto(options["initial_q"])):
        raise InputError(
            "a horizon is that many steps from Q = 0; leave iterations and initial_q out."
        )
    return (horizon := Horizon(steps, gamma)).endless_gamma, horizon


def parse_kernels(given: Mapping[str, Any]) -> tuple[Variant, Kernel, Kernel]:
    """The variant, and the inner and outer kernels."""
    options = DEFAULTS | dict(given)
    variant = _VARIANTS[one_of("variant", options["variant"], _VARIANTS)]
    # The multiscale kernel has no formula for the exact sum to use.
    needs_formula = is_word(options["features"], "exact") and variant.inner is Multiscale
    default = RBF if needs_formula else variant.inner
    inner = parse_kernel("inner", options["inner"], INNER_KERNELS, default)
    return variant, inner, parse_kernel("outer", options["outer"], OUTER_KERNELS, variant.outer)


def _view(given: Any, has_dynamics: bool) -> str:
    names = "auto", *(view.name for view in DEFAULT.views), PRUNED
    name = one_of("view", given, (*names, LatentView.name) if has_dynamics else names)
    return DenoisedView.name if name == PRUNED else name


def _refuse_clashes(config: Config) -> None:
    variant, embedding, view, rank = config.variant, config.embedding, config.view, config.rank
    inner, has_rank = embedding.inner, isinstance(rank, int)
    is_gated = isinstance(config.outer, Linear) and view in ("auto", "raw") and rank is not None
    clashes = {
        f"features='exact' has no formula for inner={inner.name!r}; use 'rbf' or a Matern.": (
            embedding.is_exact and not isinstance(inner, Radial)
        ),
        "inner's focus needs Fourier features; leave it out, or features='exact' and 'relu'.": (
            bool(inner.focus) and (isinstance(inner, ReLU) or embedding.is_exact)
        ),
        "variant='deep_sets' has inner='relu'; leave inner out.": (
            variant is DEEP_SETS and not isinstance(inner, ReLU)
        ),
        "variant='deep_sets' is linear in its gated features; leave outer and view out, and give "
        "rank as a number or not at all.": variant is DEEP_SETS and not is_gated,
        "variant='paper' has no projection; leave rank and view out.": (
            variant is PAPER and (view not in ("auto", "raw") or has_rank)
        ),
        "the paper has no pessimism; leave it out, or use the default variant.": (
            variant.is_literal and config.pessimism > 0
        ),
        "view='moments' keeps every column's mean and spread; leave rank out.": (
            view == "moments" and has_rank
        ),
        f"view={view!r} needs a rank; leave rank out, or give a number.": (
            view in ("denoised", "focused") and rank is None
        ),
        "view='latent' is found by fitting the dynamics, which backup='log' does not do; leave "
        "view out, or use backup='dynamics'.": view == "latent" and config.backup == "log",
    }
    for message, holds in clashes.items():
        if holds:
            raise InputError(message)


def _features(name: str, given: Any) -> int:
    count = whole_number(name, given, least=2, most=_MOST_FEATURES)
    if count % 2:
        raise InputError(f"{name} is {count}; give an even number, as sines pair with cosines.")
    return count


def _pessimism(name: str, given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, Real) or not 0 <= float(given) < math.inf:
        raise InputError(f"{name} is {given!r}; give a finite number, or 0 for none.")
    return float(given)


def _initial_q(name: str, given: Any) -> np.ndarray:
    if given is None or callable(given):
        raise InputError(f"{name} is {given!r}; give 'auto', a number or an array of numbers.")
    return to_numpy(as_numbers(name, given)).astype(np.float64, order="C")


def _bounds(name: str, given: Any) -> tuple[float, float]:
    ends = (None, None) if given is None else given
    if isinstance(ends, Sequence | np.ndarray) and len(ends) == 2:
        low = -math.inf if ends[0] is None else ends[0]
        high = math.inf if ends[1] is None else ends[1]
        if isinstance(low, Real) and isinstance(high, Real) and float(low) < float(high):
            return float(low), float(high)
    raise InputError(
        f"{name} is {given!r}; give (low, high) with low < high, and None for no bound."
    )
