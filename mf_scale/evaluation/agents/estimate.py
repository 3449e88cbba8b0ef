"""A per-agent value with its interval and doubts."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import stats

from mf_scale.evaluation.agents.interference import Interference
from mf_scale.evaluation.agents.log import AgentLog
from mf_scale.evaluation.agents.policies import Plan
from mf_scale.evaluation.agents.returns import OwnReturns, Return
from mf_scale.evaluation.results import Evaluation
from mf_scale.evaluation.returns import horizon_of

_BY_CHANCE, _MOST_MISSED, _FEWEST_PARTS = 2.5, 0.1, 5
# Regret falls as 1 / rows. So a model beats its refits on two thirds of them by this share of the gap
# between their held-out value and its own value in the sample.
_LEARNING = 0.2
_FAR, _MUCH = 8, 0.1  # A change in an action's share: in the log's spreads, and in itself.
_UNSEEN = 1 / 3  # Effects on others that a log cannot show are allowed this share of the own ones.
_ROUNDS, _LEAST_WEIGHT = 3, 0.05

_AFFECTED = (
    "Agents affect each other: how one fares depends on the others' states or actions. The log vouches "
    "only for each agent's own part of a value, so confirm it on whole populations, in a trial or a "
    "simulator."
)


class AgentEstimate(NamedTuple):
    """A value, and what its interval is made from.

    Attributes:
        errors: each row's part of the error.
        weights: how much each row's reward counts.
        gaps: each row's part of what the model itself seems to gain over its refits.
        risks: errors that may be hidden, by what to say of them. One that matters is a doubt.
        own: the agents' own part of the gain over the logging policy.
        unseen: how large an effect on others the log would not show.
        modelled: the part of the value that is a model's own estimate.
    """

    name: str
    value: float
    errors: np.ndarray
    weights: np.ndarray
    gaps: np.ndarray
    risks: dict[str, float]
    method: str
    own: float = 0.0
    unseen: float = 0.0
    modelled: float = 0.0

    def less(self, other: "AgentEstimate") -> "AgentEstimate":
        ours, theirs = self.risks, other.risks
        return AgentEstimate(
            f"{self.name} less {other.name}",
            self.value - other.value,
            self.errors - other.errors,
            self.weights - other.weights,
            self.gaps - other.gaps,
            {text: max(ours.get(text, 0), theirs.get(text, 0)) for text in ours | theirs},
            max(self.method, other.method, key=len),
            self.own - other.own,
            self.unseen + other.unseen,
            self.modelled - other.modelled,
        )


class Evaluator:
    """Estimates on one log. It suits the `plans` best, and any policy that looks at the same columns."""

    def __init__(self, log: AgentLog, plans: list[Plan]) -> None:
        self.log = log
        self._returns = returns = OwnReturns(
            log, [k.chances for k in plans if k.chances is not None]
        )
        self._signs = Interference.of(log, returns.columns, returns.logged.surprises)

    def estimate(self, plan: Plan) -> AgentEstimate:
        log, returns, signs = self.log, self._returns, self._signs
        risks, gaps = dict.fromkeys(plan.doubts, math.inf), np.zeros(len(log))
        found, chances = returns.logged, log.taken
        if plan.chances is not None and log.data.has_agent_rewards:
            found = returns.of(chances := plan.chances)
            if plan.whole is not None:
                gaps = returns.changes(found, plan.whole - chances)
            if plan.among and log.gamma:
                found, chances = self._settled(found, chances, plan.among)
            risks |= self._untried(plan.name, chances, found)
        shifts = signs.shifts(chances, found.visits)
        distance = signs.distance(shifts) / (1 - log.gamma)
        risks |= (
            {_AFFECTED: signs.found * distance} if signs.found else self._far(plan.name, shifts)
        )
        modelled = 0.0
        if plan.on_others and (signs.found or not log.data.has_agent_rewards):
            modelled = plan.on_others()
        return AgentEstimate(
            plan.name,
            found.value + modelled,
            found.errors,
            found.visits * found.ratios,
            gaps,
            risks,
            self._method + plan.note,
            own=found.value - returns.logged.value,
            unseen=0.0 if log.is_trial or not distance else signs.unseen * distance,
            modelled=modelled,
        )

    def evaluation(self, estimate: AgentEstimate) -> Evaluation:
        reach, parts = self._reach(estimate.errors)
        # Refits that share rows err together, by about as much as they differ from the model.
        reach = math.hypot(reach, self._reach(estimate.gaps)[0], self._unlucky(estimate.weights))
        doubts = [text for text, size in estimate.risks.items() if size > reach / 2]
        reach += sum(size for size in estimate.risks.values() if size <= reach / 2)
        if parts < _FEWEST_PARTS:
            doubts.append(
                f"The value of {estimate.name} rests on a few rows or clusters, so its interval is "
                "unreliable; log more agents who get the actions that it would give them."
            )
        if abs(estimate.modelled) > reach / 2 or not self.log.data.has_agent_rewards:
            doubts += self._of_model(estimate.modelled)
        reach += min(estimate.unseen, _UNSEEN * abs(estimate.own)) + abs(estimate.modelled) / 2
        value, learning = estimate.value, _LEARNING * float(estimate.gaps.sum())
        low, high = value - reach + min(learning, 0), value + reach + max(learning, 0)
        return Evaluation(
            estimate.name, value, low, high, estimate.method, doubts, horizon=self._said
        )

    def gain(self, first: AgentEstimate, second: AgentEstimate) -> Evaluation:
        gain, policy, baseline = map(self.evaluation, (first.less(second), first, second))
        return replace(gain, policy=policy, baseline=baseline)

    def _settled(
        self, found: Return, chances: np.ndarray, among: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[Return, np.ndarray]:
        """A budget or a ranking applies in the population to which the policy itself leads."""
        log, returns = self.log, self._returns
        for _ in range(_ROUNDS):
            weights = found.visits * (1 - log.gamma) / log.masses.clip(min=1e-300)
            new = among(weights.clip(min=_LEAST_WEIGHT))
            if abs(returns.changes(found, new - chances).sum()) < np.linalg.norm(found.errors) / 2:
                break
            found, chances = returns.of(new), new
        return found, chances

    def _reach(self, errors: np.ndarray) -> tuple[float, float]:
        """Half of the interval, and the effective number of independent parts behind it."""
        variance, parts = _spread(np.bincount(self.log.clusters, errors))
        reach, shared = _half_width(variance, parts), max(variance - errors @ errors, 0)
        for groups in self.log.periods:  # Their shocks add to those that the clusters share.
            variance = _spread(np.bincount(groups, errors))[0]
            reach = max(reach, _half_width(variance + shared, groups.max() + 1))
        return reach, parts

    def _unlucky(self, weights: np.ndarray) -> float:
        """The rows that count may have missed the rare large rewards that other rows show.

        This adds two of those, as Agresti and Coull's interval does, up to the variance of all rows.
        """
        weights, luck = np.square(weights), np.square(self._returns.logged.surprises)
        if (lacking := weights.sum() * luck.mean() - weights @ luck) <= 0:
            return 0.0
        typical = weights @ (weights / weights.sum()) * (luck @ (luck / luck.sum()))
        return _half_width(min(2 * typical, lacking), math.inf)

    def _untried(self, name: str, chances: np.ndarray, found: Return) -> dict[str, float]:
        """The weights of the rows with an action should add up to the policy's time with it."""
        log = self.log
        wanted = found.visits[:, None] * chances
        parts = wanted - (found.visits * found.ratios)[:, None] * log.taken
        noise = np.linalg.norm([np.bincount(log.clusters, each) for each in parts.T], axis=1)
        missed = parts.sum(0) - _BY_CHANCE * noise
        if not (missed := missed * (missed > _MOST_MISSED * np.abs(wanted).sum(0))).any():
            return {}
        text = (
            f"The log seldom or never gave {log.labels[missed.argmax()].item()!r} to some kinds of "
            f"agents who get it under {name}; log some "
            "actions at random."
        )
        return {text: float(missed.sum() * max(found.surprises.std(), found.q.std()))}

    def _far(self, name: str, shifts: np.ndarray) -> dict[str, float]:
        """A trial is taken at its word. Other logs vouch only for shares like those that they tried."""
        changes, usual, spreads = (
            k[0, 0, :-1] for k in (shifts, self._signs.usual, self._signs.spreads)
        )
        is_far = np.abs(changes) > np.maximum(_FAR * spreads, _MUCH)
        if self.log.is_trial or not is_far.any():
            return {}
        action = changes.argmax()
        text = (
            f"Under {name}, {usual[action] + changes[action]:z.0%} of the agents get "
            f"{self.log.labels[action].item()!r}, and in the log that stayed near {usual[action]:.0%}. "
            "So the interval holds only if agents do not affect each other, which this log cannot "
            "show; vary the shares between steps."
        )
        return {text: math.inf}

    def _of_model(self, part: float) -> list[str]:
        what = "the effect on others"
        if not self.log.data.has_agent_rewards:
            what = "the whole gain over the logging policy, as only steps have rewards"
        text = (
            f"Of this value, {part:.3g} is {what}. That is the estimate of the model that the policy "
            "was planned in, so it may flatter the policy."
        )
        return [text] if part else []

    @property
    def _method(self) -> str:
        log = self.log
        kind = "least-squares TD" if log.gamma else "scores"
        source = "logged" if log.data.has_propensities else "fitted"
        sample = f" for a sample of {len(log):,} rows" if len(log) < len(log.data.actions) else ""
        return f"doubly robust {kind} with {source} propensities{sample}"

    @property
    def _said(self) -> str:
        """What a value counts, and what it assumes."""
        log = self.log
        said = [
            "A value is the mean reward per agent." if log.is_trial else horizon_of(log.gamma, None)
        ]
        if log.gamma and not log.rows.stays.all():
            worth = (
                "fares like the rest" if log.leaving is None else f"earns {log.leaving:g} per step"
            )
            said.append(f"It assumes that an agent who leaves {worth}.")
        if not self._signs.found:
            little = "do not affect each other" if log.is_trial else "affect each other little"
            said.append(f"It assumes that agents {little}.")
        return " ".join(said)


def _spread(parts: np.ndarray) -> tuple[float, float]:
    """The variance of their sum, and how many of them effectively make it up."""
    squares = np.square(parts - parts.mean())
    if not (total := squares.sum()):
        return 0.0, math.inf
    return total * len(parts) / (len(parts) - 1), 1 / np.square(squares / total).sum()


def _half_width(variance: float, parts: float) -> float:
    return float(stats.t.isf(0.025, max(parts - 1, 2)) * variance**0.5)
