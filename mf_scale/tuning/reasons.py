"""Why each tuned setting is what it is, in plain words."""

import torch

from mf_scale.data.schema import Schema
from mf_scale.runtime.options import is_auto
from mf_scale.tuning.search import Search
from mf_scale.tuning.tuner import Tuner

_OVERRULED = "it predicts left-out rows clearly better than the likeliest setting"


def reasons(tuner: Tuner) -> dict[str, str]:
    options, best = tuner.options, tuner.best
    tuned = f"the best marginal likelihood on {len(tuner.rows):,} rows"
    if not tuner.scores:
        tuned = "a first guess, as the targets are constant"

    rank = "the directions that hold 99.9% of the variance that the kernel sees"
    if not is_auto(options.rank) or best.name == "moments":
        rank = "given" if isinstance(options.rank, int) else "nothing is projected away"
    if options.is_gated:
        rank = "the length of each action's vector, and the number of outer gates"
    outer = f"lengthscales with {tuned}"
    if options.outer.lengthscale is not None:
        outer = "given"
    elif options.outer.name == "linear":
        outer = "lengthscales from the median distance"
    elif best.name == "moments" and tuner.scores:
        outer += f"; it leans on {_weightiest_moments(best, tuner.schema)}"
    ridge = "at its floor, as the targets show little noise" if best.is_at_ridge_floor else tuned
    if tuner.was_overruled:
        ridge = _OVERRULED
    return {
        "view": _why_this_view(tuner),
        "rank": rank,
        "outer": outer,
        "ridge": ridge if options.ridge is None else "given",
    }


def why_this_pessimism(given: object, paper: bool) -> str:
    if not is_auto(given):
        return "given"
    return "the paper has none" if paper else "keeps the policy to actions that the log covers"


def _why_this_view(tuner: Tuner) -> str:
    if len(tuner.searches) == 1:
        return "set by the options"
    if not tuner.scores:
        return "any would do, as the targets are constant"
    if tuner.was_overruled:
        return _OVERRULED
    rivals = {name: score for name, score in tuner.scores.items() if name != tuner.best.name}
    listed = ", ".join(f"{name} {score:+.0f}" for name, score in rivals.items())
    verdict = "the plainest, and no rival is clearly better"
    if max(rivals.values()) <= 0:
        verdict = "it explains the targets best"
    return f"{verdict} (log likelihood beside it: {listed})"


def _weightiest_moments(search: Search, schema: Schema | None) -> str:
    space, _ = search.setting
    columns, context = space.projection.summary_width // 2, len(space.projection.context_centre)
    state = schema.state_features if schema else [f"column {k}" for k in range(columns)]
    names = [f"the {kind} of {name}" for kind in ("mean", "spread") for name in state]
    names += schema.context_features if schema else [f"context {k}" for k in range(context)]
    weights = space.points(search.sample.points).std(0, correction=0)
    order = torch.argsort(weights, descending=True, stable=True)[:4].tolist()
    return ", ".join(names[k] for k in order if weights[k] >= weights.max() / 4)
