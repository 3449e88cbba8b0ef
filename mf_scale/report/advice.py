"""What to do with a learned policy, and why, from its gains over simpler ones."""

import math
from typing import NamedTuple

from mf_scale.evaluation.results import Evaluation

DEPLOY, DO_NOT_DEPLOY, LOG_MORE = "deploy", "do not deploy", "log more"
_FOR_POWER = 2  # An interval must shrink by the root of this to exclude zero four times in five.
_MOST_GROWTH = 20


class Advice(NamedTuple):
    decision: str
    text: str


def advise(comparisons: list[Evaluation], transitions: int, noise_share: float) -> Advice:
    """`noise_share` is the part of the first gain's variance that more transitions would leave."""
    gain, *constants = comparisons
    if gain.doubts:
        return Advice(
            LOG_MORE,
            "Log more before you decide. Let the learned policy act in some new episodes, mixed with "
            "random actions, and assess it on those.",
        )
    if gain.high < 0:
        return Advice(DO_NOT_DEPLOY, "Do not deploy the learned policy. Keep the present one.")
    if winners := [each for each in constants if each.trusted and each.high < 0]:
        name = _name(_best(winners))
        return Advice(DO_NOT_DEPLOY, f"Do not deploy the learned policy: {name} does better.")
    if gain.low > 0:
        return Advice(DEPLOY, "Deploy the learned policy.")
    return Advice(
        LOG_MORE, f"Log more before you decide. {_remedy(gain, transitions, noise_share)}"
    )


def _remedy(gain: Evaluation, transitions: int, noise_share: float) -> str:
    growth = _FOR_POWER * (1 - gain.low / gain.value) ** 2 if gain.value > 0 else math.inf
    if growth > _MOST_GROWTH:
        return "No gain is in sight, so log more episodes with some random actions, and fit again."
    if noise_share * growth >= 1:
        return "Observe more agents in each population, as their sampling noise hides any gain."
    needed = int(float(f"{growth * transitions:.2g}"))
    return f"If the gain is as estimated, about {needed:,} transitions in all would show it."


def verdict(comparisons: list[Evaluation], actions: int) -> str:
    gain, *constants = comparisons
    if gain.doubts:
        return " ".join(["The log cannot tell what the learned policy is worth.", *gain.doubts])
    if gain.low > 0:
        said = f"beats the logging policy, by {gain.figures()}"
    elif gain.high < 0:
        said = f"is worse than the logging policy: it gains {gain.figures()}"
    else:
        said = f"is not clearly better or worse than the logging policy: it gains {gain.figures()}"
    return f"The learned policy {said}. {_about_constants(constants, actions)}"


def _about_constants(constants: list[Evaluation], actions: int) -> str:
    if not (judged := [each for each in constants if each.trusted]):
        return "The log cannot judge any constant action."
    best, top = _best(judged), _best(constants)
    losses = [each for each in judged if each.high < 0]
    rivals = [each for each in judged if each.low <= 0]
    if losses:
        said = f"It loses to a simpler policy: {_name(_best(losses))}."
    elif best.low <= 0:
        said = f"It is not clearly better than a simpler policy: {_name(best)}."
    else:
        said = f"It gains {best.figures()} over {_name(best)}"
        if rivals:
            said += f", but is not clearly better than {_name(_best(rivals))}."
        else:
            which = "" if len(judged) == actions else " that could be judged"
            said = f"It beats every constant action{which}. {said}, the best of them."
    if top.doubts:
        said += f" The highest estimate for a constant action, {_name(top)}, cannot be trusted."
    return said


def _best(gains: list[Evaluation]) -> Evaluation:
    """The comparison whose baseline is worth most."""
    return min(gains, key=lambda each: each.value)


def _name(gain: Evaluation) -> str:
    assert gain.baseline is not None
    return gain.baseline.name
