"""The result of tuning, with the reason for each choice in plain words."""

from dataclasses import dataclass

import torch

from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.raw import GatedView
from mf_scale.kernels.base import Linear
from mf_scale.model.spec import Hyperparameters, ModelSpec
from mf_scale.storage.records import stored
from mf_scale.tuning.search import Search
from mf_scale.tuning.tuner import Tuner

_OVERRULED = "it predicts left-out rows best"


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
    ridge = tuned if best.position[0] else "at its floor, as the targets show little noise"
    if tuner.was_overruled:
        ridge = _OVERRULED
    return {
        "view": _why_this_view(tuner),
        "rank": rank,
        "outer": outer,
        "ridge": ridge if options.ridge is None else "given",
    }


def _why_this_view(tuner: Tuner) -> str:
    if len(tuner.options.views) == 1:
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
