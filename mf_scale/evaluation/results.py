"""An estimate with its interval."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

_RESAMPLES, _MOST_GROUPS = 4000, 1000
_TAIL = 0.025
_BY_CHANCE = 2  # In standard deviations.
# The names of the allowances for two causes that more transitions hardly lessen begin so.
NOISE, MODEL = "sampling noise", "the model"


def exceeds(figure: float, limit: float) -> bool:
    """By more than rounding. In a regular log, a figure can land exactly on a round limit."""
    return figure > limit + 1e-6 * abs(limit)


@dataclass(frozen=True)
class Evaluation:
    """An expected discounted return, or after a comparison the difference of two.

    Attributes:
        value: the estimate.
        low: the lower end of its 95% interval.
        high: the upper end.
        trusted: whether there are no `doubts`.
        doubts: why the result cannot be trusted, in plain words.
        horizon: which rewards the value counts, in plain words.
        method: how it was estimated.
        policy: after a comparison, the policy's own evaluation.
        baseline: likewise, the baseline's.
    """

    name: str
    value: float
    low: float
    high: float
    method: str
    doubts: list[str] = field(default_factory=list)
    policy: "Evaluation | None" = None
    baseline: "Evaluation | None" = None
    horizon: str = ""

    @property
    def trusted(self) -> bool:
        return not self.doubts

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        sides = {name: getattr(self, name) for name in ("policy", "baseline")}
        own = {name: value for name, value in asdict(self).items() if name not in sides}
        return own | {"trusted": self.trusted} | {k: v.to_dict() for k, v in sides.items() if v}

    def figures(self) -> str:
        """The value and its interval, to the digits that the interval's width makes meaningful."""
        if self.high - self.low <= 1e-13 * abs(self.value):
            return f"{self.value:z,.6g} (no spread)"
        digits = int(np.clip(1 - np.floor(np.log10(self.high - self.low)), 0, 300))
        form = f"z,.{digits}f" if digits < 8 and abs(self.value) < 1e15 else "z.3g"
        return f"{self.value:{form}} ({self.low:{form}} to {self.high:{form}})"

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.figures()}"]
        if self.doubts:
            lines += ["This cannot be trusted.", *self.doubts]
        return "\n".join(filter(None, [*lines, self.horizon]))


class Terms(NamedTuple):
    """What a method finds for one policy on a log.

    Attributes:
        parts: one for each transition. They add up to the value.
        allowances, harms, widening: as in `Estimate`.
        visits: how often the policy would reach each transition's next state, up to a factor.
        outside: the share of its steps that leave the log, if that is too many. None if not known.
    """

    parts: np.ndarray
    allowances: dict[str, np.ndarray]
    visits: np.ndarray
    outside: float | None = None
    harms: np.ndarray = np.zeros(1)
    widening: float = 1.0


class Estimate(NamedTuple):
    """A value, and what its interval is made from.

    Attributes:
        shares: each run's part of the error.
        allowances: errors that resampling the runs would not show. The norm of each is a standard
            deviation. Those with the same name have the same cause, and partly cancel in a difference.
        bounds: what the rewards allow.
        rounding: a smaller difference is a tie.
        check: what a second method finds, less this value.
        harms: for each region of actions, what taking it less may cost beyond the estimate. In a
            difference they can be negative.
        widening: a factor on all other errors.
    """

    name: str
    value: float
    shares: np.ndarray
    allowances: dict[str, np.ndarray]
    method: str
    doubts: list[str]
    horizon: str
    bounds: tuple[float, float] = (-math.inf, math.inf)
    rounding: float = 0.0
    check: "Estimate | None" = None
    harms: np.ndarray = np.zeros(1)
    widening: float = 1.0

    @property
    def allowance(self) -> float:
        return math.hypot(*map(np.linalg.norm, self.allowances.values()), self._disagreement)

    @property
    def _disagreement(self) -> float:
        """As far as chance does not explain it."""
        if self.check is None:
            return 0.0
        return math.sqrt(max(self.check.value**2 - (_BY_CHANCE * self.check.deviation) ** 2, 0))

    @property
    def deviation(self) -> float:
        return math.hypot(np.linalg.norm(self.shares - self.shares.mean()), self.allowance)

    def share_of(self, cause: str) -> float:
        """The part of the variance that is due to the allowances whose names begin so."""
        own = sum(v @ v for name, v in self.allowances.items() if name.startswith(cause))
        return float(own / (self.deviation**2 or 1))

    def evaluation(self, seed: int) -> Evaluation:
        usual = self.widening * np.array(_interval(self.shares, self.allowance, seed))
        below, above = np.hypot(usual, np.maximum([self.harms, -self.harms], 0).sum(1))
        low, high = np.clip([self.value - below, self.value + above], *self.bounds).tolist()
        return Evaluation(
            self.name, self.value, low, high, self.method, self.doubts, horizon=self.horizon
        )

    def less(self, other: "Estimate") -> "Estimate":
        """The paired difference. Both sides are resampled with the same runs."""
        ours, theirs, gain = self.allowances, other.allowances, self.value - other.value
        return Estimate(
            f"{self.name} less {other.name}",
            gain if abs(gain) > self.rounding + other.rounding else 0.0,
            self.shares - other.shares,
            {name: np.subtract(ours.get(name, 0), theirs.get(name, 0)) for name in ours | theirs},
            self.method,
            list(dict.fromkeys(self.doubts + other.doubts)),
            self.horizon,
            (self.bounds[0] - other.bounds[1], self.bounds[1] - other.bounds[0]),
            check=self.check.less(other.check)
            if self.check and other.check
            else self.check or other.check,
            harms=self.harms - other.harms,
            widening=max(self.widening, other.widening),
        )

    def against(self, baseline: "Estimate", seed: int) -> Evaluation:
        difference = self.less(baseline).evaluation(seed)
        return replace(difference, policy=self.evaluation(seed), baseline=baseline.evaluation(seed))


def _interval(shares: np.ndarray, allowance: float, seed: int) -> tuple[float, float]:
    """How far it reaches below and above the estimate."""
    rng = np.random.default_rng([seed, 9])
    if len(shares) > _MOST_GROUPS:  # Sums of independent runs are independent too.
        shares = np.bincount(rng.permutation(len(shares)) % _MOST_GROUPS, shares)
    count = len(shares)
    errors = (shares - shares.mean())[rng.integers(count, size=(_RESAMPLES, count))].sum(axis=1)
    # The bootstrap is too narrow for few runs, so it is widened as Student's t widens a normal.
    errors *= np.sqrt(count / (count - 1)) * stats.t.ppf(_TAIL, count - 1) / stats.norm.ppf(_TAIL)
    low, high = np.quantile(
        errors + allowance * rng.standard_normal(_RESAMPLES), [_TAIL, 1 - _TAIL]
    )
    return max(-float(low), 0.0), max(float(high), 0.0)
