"""What to do with a learned policy, and why, from its gains over simpler ones."""

from mf_scale.evaluation.results import Evaluation
from mf_scale.report.experiment import Experiment

DEPLOY, DO_NOT_DEPLOY, LOG_MORE = "deploy", "do not deploy", "log more"
_LEARNED = "the learned policy"


def decide(comparisons: list[Evaluation], least_gain: float = 0.0) -> str:
    """An unproven gain that is clearly under `least_gain` is not worth more logging."""
    gain = comparisons[0]
    if gain.doubts:
        return LOG_MORE
    if gain.high < 0 or _winners(comparisons):
        return DO_NOT_DEPLOY
    if gain.low > 0:
        return DEPLOY
    return DO_NOT_DEPLOY if gain.high < least_gain else LOG_MORE


def advise_logging(gain: Evaluation, experiment: Experiment) -> str:
    said = f"Log more before you decide. {experiment}"
    if gain.doubts and not experiment.is_trial:
        return f"{said} More rows alone may not lift the doubts, so do what they ask too."
    return said


def advise(comparisons: list[Evaluation], name: str = _LEARNED) -> str:
    """For a decision that is settled."""
    if comparisons[0].high < 0:
        return f"Do not deploy {name}. Keep the present one."
    if winners := _winners(comparisons):
        return f"Do not deploy {name}: {_name(_best(winners))} does better."
    if (gain := comparisons[0]).low <= 0:
        return f"Do not deploy {name}. It gains {gain.high:.2g} at most, so keep the present one."
    return f"Deploy {name}."


def _winners(comparisons: list[Evaluation]) -> list[Evaluation]:
    """The constant actions that clearly beat the model."""
    return [each for each in comparisons[1:] if each.trusted and each.high < 0]


def verdict(
    comparisons: list[Evaluation], actions: int, name: str = _LEARNED, kind: str = "constant action"
) -> str:
    """The first gain is over the present policy, and the rest over some of `actions` rivals."""
    gain, *constants = comparisons
    if gain.doubts:
        return " ".join([f"The log cannot tell what {name} is worth.", *gain.doubts])
    return (
        f"{capitalised(name)} {against_the_log(gain)}. {_about_constants(constants, actions, kind)}"
    )


def against_the_log(gain: Evaluation) -> str:
    """What a policy with this gain does, in words."""
    if gain.low > 0:
        return f"beats {_name(gain)}, by {gain.figures()}"
    said = "is worse" if gain.high < 0 else "is not clearly better or worse"
    return f"{said} than {_name(gain)}: it gains {gain.figures()}"


def capitalised(name: str) -> str:
    return name[0].upper() + name[1:]


def _about_constants(constants: list[Evaluation], actions: int, kind: str) -> str:
    if not (judged := [each for each in constants if each.trusted]):
        return f"The log cannot judge any {kind}."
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
            said = f"It beats every {kind}{which}. {said}, the best of them."
    if top.doubts:
        said += f" The highest estimate for a {kind}, {_name(top)}, cannot be trusted."
    return said


def _best(gains: list[Evaluation]) -> Evaluation:
    """The comparison whose baseline is worth most."""
    return min(gains, key=lambda each: each.value)


def _name(gain: Evaluation) -> str:
    assert gain.baseline is not None
    return gain.baseline.name
