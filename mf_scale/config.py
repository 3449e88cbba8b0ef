"""The one parser of options. It turns what the user gave into the options of each stage."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, cast, get_args

import numpy as np
import torch

from mf_scale.backends.products.choose import BACKEND_NAMES
from mf_scale.data.arrays import as_numbers, to_numpy
from mf_scale.data.labels import plain_action
from mf_scale.data.outliers import keeps_outliers
from mf_scale.data.spaces import describe_space, ranges_of, rebuild_space
from mf_scale.embedding.options import EmbeddingOptions
from mf_scale.embedding.views.base import Rank, View
from mf_scale.embedding.views.denoised import PRUNED, DenoisedView
from mf_scale.embedding.views.latent import LatentView
from mf_scale.embedding.views.moments import MomentsView
from mf_scale.embedding.views.raw import GatedView, RawView
from mf_scale.errors import InputError
from mf_scale.fqi.bellman import Horizon
from mf_scale.fqi.problem import IterationOptions
from mf_scale.kernels.base import Kernel, Linear, ReLU
from mf_scale.kernels.description import describe, rebuild
from mf_scale.kernels.general import is_gpytorch
from mf_scale.kernels.parse import INNER_KERNELS, OUTER_KERNELS, parse_kernel
from mf_scale.kernels.stationary import RBF, Matern32, Multiscale, Radial
from mf_scale.ridge.plan import Method, SolverOptions
from mf_scale.runtime.devices import dtype_name, resolve_device, resolve_dtype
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
from mf_scale.storage import Tree
from mf_scale.tuning.options import Backup, LatentOptions, ModelOptions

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
_BY_LABEL = "costs", "class_weight"
_MOST_FEATURES, _MOST_CENTRES = 2**20, 2**15


class Variant(NamedTuple):
    """A preset of options. A literal one follows the paper: no centring, acceleration or pessimism."""

    name: str
    inner: type[Kernel]
    outer: type[Kernel]
    views: tuple[type[View], ...]
    rank: Rank
    is_literal: bool = True
    why_pessimism: str = "the paper has none"


_VIEWS = MomentsView, DenoisedView, RawView
_VIEW_NAMES = *(view.name for view in _VIEWS), PRUNED
_WHY = "keeps the policy to actions that the log covers"
DEFAULT = Variant("default", Multiscale, Matern32, _VIEWS, "auto", False, _WHY)
PAPER = Variant("paper", Multiscale, RBF, (RawView,), rank=None)
DEEP_SETS = Variant("deep_sets", ReLU, Linear, (GatedView,), rank=16)
_VARIANTS = {"auto": DEFAULT} | {each.name: each for each in (DEFAULT, PAPER, DEEP_SETS)}


@dataclass(frozen=True, eq=False)
class Config:
    """All options, checked before any agent is read. `given` holds them as the user wrote them."""

    given: dict[str, Any]
    variant: Variant
    embedding: EmbeddingOptions
    model: ModelOptions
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
        options = DEFAULTS | dict(given)

        def parsed(name: str, parse: Any, auto: Any = None, **limits: Any) -> Any:
            return auto if is_auto(options[name]) else parse(name, options[name], **limits)

        variant, inner, outer = _kernels(options)
        budget = Budget.parse(options["memory"], resolve_device(options["device"]))
        dtype, tol = resolve_dtype(options["dtype"]), parsed("tol", positive_number)
        backend = one_of("backend", options["backend"], BACKEND_NAMES)
        is_exact, seed = is_word(options["features"], "exact"), checked_seed(options["seed"])
        if is_exact and not isinstance(inner, Radial):
            raise InputError(
                f"features='exact' has no formula for inner={inner.name!r}; use 'rbf' or a Matern."
            )
        if variant is DEEP_SETS and not isinstance(inner, ReLU):
            raise InputError("variant='deep_sets' has inner='relu'; leave inner out.")
        features = 0 if is_exact else parsed("features", _features, 512)
        embedding = EmbeddingOptions(
            features, is_exact, inner, seed, dtype or torch.float32, budget, backend
        )

        pessimism = parsed("pessimism", _pessimism, 0.0 if variant.is_literal else 3.0)
        if variant.is_literal and pessimism:
            raise InputError(
                "the paper has no pessimism; leave it out, or use the default variant."
            )
        rank = None if options["rank"] is None else parsed("rank", whole_number, "auto")
        ridge, initial_q = parsed("ridge", positive_number), parsed("initial_q", _initial_q)
        backup, why_log = _backup(options, variant, outer, initial_q, "gamma" in given)
        names_latent = variant is DEFAULT and "gamma" in given and _names_latent(options)
        limit = rank if isinstance(rank, int) else None
        latent = LatentOptions(outer, limit, ridge, names_latent)
        if names_latent or backup == "dynamics":  # Their values mean nothing on another view.
            outer = outer.unscaled() if isinstance(outer, Linear) else variant.outer()
            views, rank, ridge = variant.views, variant.rank, None
        else:
            views, rank = _views_and_rank(options, variant, outer, rank)
        model = ModelOptions(
            views,
            outer,
            rank,
            ridge,
            is_centred=not variant.is_literal,
            pessimism=pessimism,
            backup=backup,
            latent=latent,
            why_log=why_log,
            prunes=options["view"] != DenoisedView.name,
            uses_size=parsed("use_size", checked_flag),
        )

        name = one_of("solver", options["solver"], ("auto", *map(str, Method)))
        method = None if name == "auto" else Method(name)
        centres = parsed("centers", whole_number, most=_MOST_CENTRES)
        solver = SolverOptions(budget, method, centres, backend, dtype, tolerance=tol or 1e-6)

        iterations = parsed("iterations", whole_number)
        gamma, horizon = _discounting(options)
        iteration = IterationOptions(
            gamma,
            iterations,
            tol or 1e-3,
            initial_q,
            parsed("q_bounds", _bounds),
            is_plain=variant.is_literal or iterations is not None,
            has_floor=not variant.is_literal,
            guards_survival=is_auto(options["pessimism"]) and variant is DEFAULT and not iterations,
            horizon=horizon,
            ranges=None if options["action_space"] is None else ranges_of(options["action_space"]),
        )
        if "gamma" in given:  # Then `tol` is the error in Q, from which the solver's goal follows.
            solver = iteration.for_solver(solver)
        flags = options["progress"], keeps_outliers(options["outliers"])
        return cls(dict(given), variant, embedding, model, solver, iteration, *flags)


def options_to_tree(given: Mapping[str, Any]) -> Tree:
    """Options as JSON values and tensors that mean the same."""

    def plain(name: str, value: Any) -> Any:
        if value is None or isinstance(value, str):
            return value
        if name in ("inner", "outer"):
            _, inner, outer = _kernels(DEFAULTS | dict(given))
            return (inner if name == "inner" else outer).to_tree()
        if name == "kernel":
            return (
                describe(value)
                if is_gpytorch(value)
                else parse_kernel(name, value, OUTER_KERNELS, RBF).to_tree()
            )
        if name == "action_space":
            return describe_space(value)
        if name in _BY_LABEL:  # JSON's keys are text, and labels need not be.
            return [[np.asarray(plain_action(k)).item(), float(each)] for k, each in value.items()]
        if name == "dtype":
            return dtype_name(value)
        if name == "device":
            return str(torch.device(value))
        if name == "q_bounds":
            return [None if end is None or np.isinf(end) else float(end) for end in value]
        array = to_numpy(as_numbers(name, value))
        return array.item() if array.ndim == 0 else torch.from_numpy(array.astype(np.float64))

    return {name: plain(name, value) for name, value in given.items()}


def options_from_tree(tree: Tree) -> dict[str, Any]:
    options = {k: v.numpy() if isinstance(v, torch.Tensor) else v for k, v in tree.items()}
    if isinstance(options.get("q_bounds"), list):
        options["q_bounds"] = tuple(options["q_bounds"])
    if isinstance(kernel := options.get("kernel"), dict) and "class" in kernel:
        options["kernel"] = rebuild(kernel)
    options |= {name: dict(tree[name]) for name in _BY_LABEL if isinstance(tree.get(name), list)}
    if tree.get("action_space") is not None:
        options["action_space"] = rebuild_space(tree["action_space"])
    return options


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


def _kernels(options: dict[str, Any]) -> tuple[Variant, Kernel, Kernel]:
    variant = _VARIANTS[one_of("variant", options["variant"], _VARIANTS)]
    # The multiscale kernel has no formula for the exact sum to use.
    needs_formula = is_word(options["features"], "exact") and variant.inner is Multiscale
    default = RBF if needs_formula else variant.inner
    inner = parse_kernel("inner", options["inner"], INNER_KERNELS, default)
    return variant, inner, parse_kernel("outer", options["outer"], OUTER_KERNELS, variant.outer)


def _names_latent(options: dict[str, Any]) -> bool:
    return is_word(options["view"], LatentView.name)


def _backup(
    options: dict[str, Any],
    variant: Variant,
    outer: Kernel,
    initial_q: np.ndarray | None,
    has_backup: bool,
) -> tuple[Backup, str]:
    """The backup as far as the options settle it, and the reason if that is the log."""
    if not has_backup:
        return "log", "a regression has no dynamics"
    backup = cast(Backup, one_of("backup", options["backup"], get_args(Backup)))
    view = one_of("view", options["view"], ("auto", LatentView.name, *_VIEW_NAMES))
    is_latent = view == LatentView.name
    if backup == "log":
        if is_latent:
            raise InputError(
                "view='latent' is found by fitting the dynamics, which backup='log' does not do; "
                "leave view out, or use backup='dynamics'."
            )
        return backup, "backup='log' was given"
    # With view="latent", the rank and the lengthscales refer to that view's own coordinates.
    only_for_the_log = {
        f"variant={variant.name!r}": variant.is_literal,
        f"view={view!r}": view in _VIEW_NAMES,
        f"outer={outer.name!r}": not isinstance(outer, Radial),
        "rank=None": options["rank"] is None and not is_latent,
        "an outer lengthscale for each direction": (
            len(outer.lengthscale or ()) > 1 and not is_latent
        ),
        "an initial_q for each row": initial_q is not None and initial_q.ndim == 2,
    }
    option = next((option for option, is_given in only_for_the_log.items() if is_given), None)
    if option is None:
        return backup, ""
    if backup == "dynamics":
        raise InputError(
            f"{option} cannot apply in fitted dynamics, where Q is fitted on anchors in the latent "
            "view with a stationary kernel; leave it out, or use backup='log'."
        )
    return "log", f"{option} cannot apply in fitted dynamics"


def _views_and_rank(
    options: dict[str, Any], variant: Variant, outer: Kernel, rank: Rank
) -> tuple[tuple[type[View], ...], Rank]:
    """The views that suit the other options. If there are several, tuning picks one."""
    name = one_of("view", options["view"], ("auto", *_VIEW_NAMES))
    name = DenoisedView.name if name == PRUNED else name
    views = tuple(view for view in variant.views if name in ("auto", view.name))
    if variant is DEEP_SETS and not (views and isinstance(outer, Linear) and rank is not None):
        raise InputError(
            "variant='deep_sets' is linear in its gated features; leave outer and view out, and "
            "give rank as a number or not at all."
        )
    if variant is PAPER and (not views or isinstance(rank, int)):
        raise InputError("variant='paper' has no projection; leave rank and view out.")
    if name == "moments" and isinstance(rank, int):
        raise InputError("view='moments' keeps every column's mean and spread; leave rank out.")
    if name == "denoised" and rank is None:
        raise InputError("view='denoised' needs a rank; leave rank out, or give a number.")
    if len(views) > 1:
        is_exact = is_word(options["features"], "exact")
        if rank != "auto" or outer.lengthscale is not None:
            views = (RawView,)  # A given rank or lengthscale refers to the embedding as it is.
        elif is_exact or not is_auto(options["inner"]) or isinstance(outer, Linear):
            views = DenoisedView, RawView  # These options would mean nothing to the moments.
    if rank == "auto":
        rank = None if views == (RawView,) and outer.lengthscale is not None else variant.rank
    return views, rank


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
