"""Safe improvement: the policy leaves the operator's habits only as far as the evidence carries."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mf_scale.coverage.softmax import log_odds
from mf_scale.dynamics.algebra import residuals
from mf_scale.dynamics.anchors import AnchorProblem
from mf_scale.dynamics.behaviour import LoggingPolicy
from mf_scale.dynamics.observed import Observed
from mf_scale.embedding.views.polynomials import squashed_polynomial

# Per unit of pessimism: the lean in deviations of the gap between actions, and the further lean
# outside the log in deviations of the reward.
_LEAN, _LEAN_OUTSIDE = 1 / 3, 0.1
_LEAVING_COST, _LEAVING_DELIBERATE = 0.1, 0.15  # Likewise, in deviations of the reward.
_MOST_DOUBT = 3  # In typical gaps between actions.
_TRUST_POWER = 3  # An operator who is sometimes clearly wrong is probably wrong in close calls too.
_STANDARD_ERRORS, _MUCH, _BISECTIONS = 3, 0.1, 5
_KEPT_SHARE, _SLACK = 0.75, 0.02
_SAVED = 0.1  # A saving is harmless if it makes up no more than this share of the gain.
_PULLS, _BOOST = (0.01, 0.033, 0.1, 0.33, 0.33), 2.5  # Pulls are in typical gaps between actions.


@dataclass(frozen=True, eq=False)
class Habits:
    """The logging policy, at the anchors. `sample` has logged states."""

    problem: AnchorProblem
    operator: LoggingPolicy
    sample: Observed

    @cached_property
    def chances(self) -> Tensor:
        """(M, regions)."""
        return self.operator.chances(self.problem.anchors)

    def trust(self, q: Tensor, errors: Tensor) -> float:
        """How often the operator knows the best action, judged by (M, A, draws) `errors` in Q."""
        is_best = torch.stack([self.problem.greedy(q + each) for each in errors.unbind(2)]).mean(0)
        agreement = (self.chances * (is_best @ self.sample.design.regions)).sum(1)
        shares = q.new_tensor(range(101))[:, None] / 100
        likelihoods = (shares * agreement + (1 - shares) / self.chances.shape[1]).log()
        # The operator must hold up both where the log is dense and over its whole range.
        likeliest = min((likelihoods @ self._logged).argmax(), likelihoods.sum(1).argmax())
        return (int(likeliest) / 100) ** _TRUST_POWER

    def lean(self, trust: float, q: Tensor, errors: Tensor, outside: Tensor) -> Tensor:
        """(M, A) a cost for unusual actions, where the gaps are in doubt and `outside` the log."""
        deviations = (2 * errors.square().mean(2).sum(1) / max(errors.shape[1] - 1, 1)).sqrt()
        # Far from the log they grow without limit, and such a cliff in Q would spoil it everywhere.
        deviations = deviations.clamp_max(_MOST_DOUBT * self._gap(q))
        mixed = trust * self.chances + (1 - trust) / self.chances.shape[1]
        in_doubt = _LEAN * deviations[:, None] * self._log_odds(mixed)
        unknown = _LEAN_OUTSIDE * self._deliberation * outside[:, None]
        return in_doubt + unknown * self._log_odds(self.chances)

    @property
    def wariness(self) -> float:
        """The cost of leaving the log. A deliberate operator may have had reason to stay there."""
        return _LEAVING_COST + _LEAVING_DELIBERATE * self._deliberation

    def upheld(self, rewards: Tensor, q: Tensor, pessimism: float) -> tuple[Tensor, Tensor]:
        """Rewards whose policy keeps up most of what a deliberate operator paid for, and their Q.

        A model that misses a slow benefit, or a harm that the operator always headed off, sees only
        the cost of an action. The log cannot tell it from the true model until the action is stopped.
        """
        problem, regions = self.problem, self.sample.design.regions
        usual, deliberation = self._habits()
        best = problem.rewards.amax(1, keepdim=True)
        costs = self._logged @ (best - problem.rewards) @ (regions / regions.sum(0))
        wanted = _KEPT_SHARE * deliberation * usual - _SLACK
        gap, chances, pulled = self._gap(q), self.chances, rewards
        q = problem.optimal_q(rewards, q)
        habit = regions[:, self.chances.argmax(1)].T
        gain = self._logged @ (q.amax(1) - q.masked_fill(habit == 0, -torch.inf).amax(1))
        enough = max(_SLACK * (usual @ costs), _SAVED * gain)
        for pull in _PULLS if pessimism and (wanted > 0).any() else ():
            missing = (wanted - self._shares(problem.greedy(q))).relu()
            if missing @ costs <= enough:
                break
            chances = chances * _BOOST ** (missing > 0) if pulled is not rewards else chances
            pulled = rewards + pessimism * pull * gap * self._log_odds(chances)
            q = problem.optimal_q(pulled, q)
        return self._eased(pulled, q)

    def _eased(self, rewards: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
        """Caution that the model holds to be worse than the operator is eased, until it is not."""
        problem, regions = self.problem, self.sample.design.regions

        def worth(policy: Tensor) -> Tensor:
            own = problem.policy_q(policy, problem.rewards[:, :, None])[:, :, 0]
            return self._logged @ (policy * own).sum(1)

        least = worth(self.chances @ (regions / regions.sum(0)).T)
        if worth(problem.greedy(q)) >= least:
            return rewards, q
        share = 0.0
        for step in range(1, 1 + _BISECTIONS):
            q = problem.optimal_q(problem.rewards.lerp(rewards, share + 0.5**step), q)
            share += 0.5**step if worth(problem.greedy(q)) >= least else 0.0
        eased = problem.rewards.lerp(rewards, share)
        return eased, problem.optimal_q(eased, q)

    def _habits(self) -> tuple[Tensor, float]:
        """Each region's share of the actions that were meant, and how surely any were."""
        shares, deliberation = self.sample.region.mean(0), self._deliberation
        exploration = self.operator.softmax.exploration
        by_chance = _STANDARD_ERRORS * (2 * shares.median() / len(self.sample)).sqrt()
        has_several = ((shares - shares.min()) > by_chance).sum() > 1
        # Such an operator is neither constant nor random, and may see the cause that the log hides.
        if has_several and deliberation < 1 and self._hides_much:
            exploration, deliberation = float(shares.min()) * len(shares), 1.0
        return (shares - exploration / len(shares)).relu() / (1 - exploration), deliberation

    @property
    def _hides_much(self) -> bool:
        """Whether a cause is hidden, and what is visible says little about the reward."""
        rows, rewards = self.sample, self.sample.rewards[:, None]
        if not rows.layout.hidden:
            return False
        visible = squashed_polynomial(rows.layout.visible(rows.before), 2)
        left = residuals(torch.cat([visible, rows.taken], dim=1), rewards).var()
        return bool(left > _MUCH * rewards.var())

    @cached_property
    def _logged(self) -> Tensor:
        return self.problem.shares(self.sample.before)

    @cached_property
    def _deliberation(self) -> float:
        return self.operator.deliberation(self.sample)

    def _gap(self, q: Tensor) -> Tensor:
        return self._logged @ (q.amax(1) - q.mean(1))

    def _log_odds(self, chances: Tensor) -> Tensor:
        """(M, A) against the likeliest action."""
        return log_odds(chances) @ self.sample.design.regions.T

    def _shares(self, policy: Tensor) -> Tensor:
        """Of the time that a policy spends in each region, from the logged states on."""
        counts = self.problem.policy_q(
            policy, self.sample.design.regions.expand(len(policy), -1, -1)
        )
        counts = self._logged @ (policy[:, :, None] * counts).sum(1)
        return counts / counts.sum()
