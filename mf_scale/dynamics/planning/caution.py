"""Safe improvement: the policy leaves the operator's habits only as far as the evidence carries."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mf_scale.coverage.softmax import log_odds
from mf_scale.dynamics.learning.clues import Clues
from mf_scale.dynamics.model.behaviour import LoggingPolicy
from mf_scale.dynamics.model.observed import Observed
from mf_scale.dynamics.planning.anchors import AnchorProblem
from mf_scale.dynamics.planning.quota import NEGLIGIBLE, Quota

# Per unit of pessimism: the lean in deviations of the gap between actions, and the further lean
# outside the log in deviations of the reward.
_LEAN, _LEAN_OUTSIDE = 1 / 3, 0.1
_LEAVING_COST, _LEAVING_DELIBERATE = 0.1, 0.15  # Likewise, in deviations of the reward.
_MOST_DOUBT = 3  # In typical gaps between actions.
_TRUST_POWER = 3  # An operator who is sometimes clearly wrong is probably wrong in close calls too.
_BISECTIONS = 5
_PRICE = 8 / 3  # Of a debt, per unit of pessimism and in typical gaps between actions.
_KEPT_SHARE = 0.75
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

    @property
    def policy(self) -> Tensor:
        """(M, A) with each region's chance spread evenly over its actions."""
        regions = self.sample.design.regions
        return self.chances @ (regions / regions.sum(0)).T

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

    def unseen(self, q: Tensor) -> Tensor:
        """(R,) 1 for a costly action that does nothing in the model, and 0 if it does its cost's worth."""
        now = self.by_region(self.problem.rewards)
        costs, later = now.max() - now, self.by_region(q) - now
        effects = (later - later[now.argmax()]).abs()
        return (1 - effects / costs).nan_to_num().relu()

    def quota(self, q: Tensor, clues: Clues, trust: float, urgency: float) -> Quota:
        """The less the model sees an action do, and the better the operator, the more is owed.

        `urgency` is the pessimism, times the scale of the rewards that the debts compete with.
        """
        regions, unseen = self.sample.design.regions, self.unseen(q)
        now = self.by_region(self.problem.rewards)
        least = 1.0 if clues.knows_more else max(trust ** (1 / _TRUST_POWER), clues.blindness)
        of_meant = unseen.clamp_min(least) if clues.is_deliberate else torch.zeros_like(unseen)
        shares = clues.blindness * unseen, of_meant * (now < now.max())
        return Quota(clues.operator, *shares, regions, urgency * _PRICE * float(self._gap(q)))

    def upheld(
        self, rewards: Tensor, q: Tensor, quota: Quota, pessimism: float
    ) -> tuple[Tensor, Tensor]:
        """Rewards whose policy meets most of the quota in the model without counting, and their Q."""
        problem, regions = self.problem, self.sample.design.regions
        usual = quota.owed(self.sample.before).mean(0)
        costs = self.by_region(problem.rewards.amax(1, keepdim=True) - problem.rewards)
        wanted = _KEPT_SHARE * usual - NEGLIGIBLE
        gap, chances, pulled = self._gap(q), self.chances, rewards
        q = problem.optimal_q(rewards, q)
        habit = regions[:, self.chances.argmax(1)].T
        gain = self._logged @ (q.amax(1) - q.masked_fill(habit == 0, -torch.inf).amax(1))
        enough = max(NEGLIGIBLE * (usual @ costs), _SAVED * gain)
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
        problem = self.problem

        def worth(policy: Tensor) -> Tensor:
            return problem.totals(policy, problem.rewards[:, :, None], self._logged)

        least = worth(self.policy)
        if worth(problem.greedy(q)) >= least:
            return rewards, q
        share = 0.0
        for step in range(1, 1 + _BISECTIONS):
            q = problem.optimal_q(problem.rewards.lerp(rewards, share + 0.5**step), q)
            share += 0.5**step if worth(problem.greedy(q)) >= least else 0.0
        eased = problem.rewards.lerp(rewards, share)
        return eased, problem.optimal_q(eased, q)

    def by_region(self, table: Tensor) -> Tensor:
        """(R,) the means of an (M, A) table over the logged states."""
        regions = self.sample.design.regions
        return self._logged @ table @ (regions / regions.sum(0))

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
        regions = self.sample.design.regions.expand(len(policy), -1, -1)
        counts = self.problem.totals(policy, regions, self._logged)
        return counts / counts.sum()
