"""The result of tuning, with the reason for each choice in plain words."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.targets import Targets
from mf_scale.embedding.repeats import find_originals
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.raw import GatedView
from mf_scale.kernels.base import Linear
from mf_scale.model.spec import Hyperparameters, ModelSpec
from mf_scale.runtime.memory import Budget
from mf_scale.storage.records import stored
from mf_scale.tuning.options import ModelOptions
from mf_scale.tuning.search import Search, standardised
from mf_scale.tuning.specimens import group_means
from mf_scale.tuning.tuner import Tuner

_OVERRULED = "it predicts left-out rows best"
_CLEARLY_BETTER = 0.9
_LEAST_SHARE, _BY_CHANCE = 0.05, 10  # Of the errors' variance. The latter is over the rows.


@stored()
@dataclass(frozen=True, eq=False)
class Tuned:
    """`why` has a reason for each option, and `doubt` is a warning. For `explained`, see `Tuner`."""

    spec: ModelSpec
    ridge: float
    why: dict[str, str]
    explained: float | None
    doubt: str | None = None

    @property
    def hyperparameters(self) -> Hyperparameters:
        return Hyperparameters(self.spec, self.ridge)

    @classmethod
    def of(cls, tuner: Tuner) -> "Tuned":
        return cls(*tuner.hyperparameters, _reasons(tuner), tuner.explained)


def tune_regression(
    summaries: Summaries,
    targets: Targets,
    specimens: np.ndarray | None,
    options: ModelOptions,
    budget: Budget,
    seed: int,
) -> Tuned:
    """Tune for fixed targets. Each specimen counts once, with its mean targets."""
    if specimens is None:
        originals = find_originals(summaries, [targets.rows], targets.values[:, 0])
    else:
        originals, groups = specimens, np.unique(specimens, return_inverse=True)[1]
        means = group_means(targets.values, groups, targets.weights)
        targets = targets._replace(values=means[groups])
    (values, weights), numbers = targets.on(budget.device), targets.rows
    one_action = torch.zeros_like(values[:, 0], dtype=torch.int64)

    def tuned(options: ModelOptions, weights: Tensor | None) -> Tuner:
        tuner = Tuner(
            options, summaries, numbers, one_action, originals, budget, seed, None, weights
        )
        for _ in range(tuner.rounds):
            tuner.improve(values[tuner.rows])
        tuner.validate(values[tuner.rows])
        return tuner

    def weighed(options: ModelOptions) -> Tuner:
        """A heavy row may be more precise, as the likelihood takes it, or only matter more."""
        tuner = tuned(options, weights)
        if weights is None or not tuner.scores or (weights == weights[0]).all():
            return tuner
        plain, own = tuned(options, None), values[tuner.rows]
        errors = [each.reweigh(weights[each.rows], own) for each in (tuner, plain)]
        return tuner if errors[0] < _CLEARLY_BETTER * errors[1] else plain

    tuner = weighed(options)
    is_open = options.uses_size is None and options.outer.lengthscale is None and tuner.scores
    if is_open:
        own = standardised(values[tuner.rows], options.is_centred)
        if _errs_by_size(tuner.best, own, summaries.sizes[numbers[tuner.rows]]):
            sized = weighed(replace(options, uses_size=True))
            if sized.best.left_out_error(own) < _CLEARLY_BETTER * tuner.best.left_out_error(own):
                tuner = sized
    return Tuned.of(tuner)


def _errs_by_size(search: Search, targets: Tensor, sizes: np.ndarray) -> bool:
    """Whether the populations' sizes explain a part of the left-out errors, as for a total."""
    if not np.ptp(sizes):
        return False
    errors, logs = search.left_out_errors(targets).numpy(force=True), np.log(sizes / sizes.mean())
    for error, target in zip(errors.T, targets.numpy(force=True).T, strict=True):
        design = np.column_stack([np.ones(len(logs)), logs, logs**2, logs * (target - error)])
        rest = error - design @ np.linalg.lstsq(design, error)[0]
        if rest.var() < (1 - max(_LEAST_SHARE, _BY_CHANCE / len(error))) * error.var():
            return True
    return False


def _reasons(tuner: Tuner) -> dict[str, str]:
    options, best = tuner.options, tuner.best
    tuned = f"the best marginal likelihood on {len(tuner.rows):,} rows"
    if not tuner.scores:
        tuned = "a first guess, as the targets are constant"

    rank = "the directions that hold 99.9% of the variance that the kernel sees"
    if options.rank != "auto" or best.view.uses_moments:
        rank = "given" if isinstance(options.rank, int) else "nothing is projected away"
    if isinstance(best.view, GatedView):
        rank = "the length of each action's vector, and the number of outer gates"
    outer = f"lengthscales with {tuned}"
    if options.outer.lengthscale is not None:
        outer = "given"
    elif isinstance(options.outer, Linear):
        outer = "lengthscales from the median distance"
    elif best.view.uses_moments and tuner.scores:
        outer += f"; it leans on {_weightiest_moments(best, tuner.summaries)}"
    ridge = "at its floor, as the targets show little noise" if best.is_at_ridge_floor else tuned
    if tuner.was_overruled:
        ridge = _OVERRULED
    return {
        "view": _why_this_view(tuner),
        "rank": rank,
        "outer": outer,
        "ridge": ridge if options.ridge is None else "given",
    }


def _why_this_view(tuner: Tuner) -> str:
    if len(tuner.searches) == 1:
        return "set by the options"
    if not tuner.scores:
        return "any would do, as the targets are constant"
    if tuner.was_overruled:
        return _OVERRULED
    rivals = {name: score for name, score in tuner.scores.items() if name != tuner.best.view.name}
    listed = ", ".join(f"{name} {score:+.0f}" for name, score in rivals.items())
    verdict = "the plainest, and no rival is clearly better"
    if max(rivals.values()) <= 0:
        verdict = "it explains the targets best"
    return f"{verdict} (log likelihood beside it: {listed})"


def _weightiest_moments(search: Search, summaries: Summaries) -> str:
    view, spec = search.view, search.hyperparameters.spec
    names = [*summaries.moment_names(), "the size"]
    names[: view.summary_width] = [f"the {name}" for name in names[: view.summary_width]]
    weights = spec.points(search.sample.points).std(0, correction=0)
    order = torch.argsort(weights, descending=True, stable=True)[:4].tolist()
    return ", ".join(names[k] for k in order if weights[k] >= weights.max() / 4)
