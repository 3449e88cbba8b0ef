"""Signs, in the order of a log's rows, that a model's state is not the whole state."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.model.behaviour import LoggingPolicy
from mf_scale.dynamics.model.chains import MOST_LAGS, Chains, earlier_rows
from mf_scale.dynamics.model.observed import Observed
from mf_scale.embedding.views.polynomials import squashed_polynomial
from mf_scale.ridge.algebra import by_action, residuals

_FADING = 0.3, 0.9  # Of the earlier actions' weights, with each step.
_STANDARD_ERRORS = 3.5
_HARMLESS, _BLINDING = 0.05, 0.2  # Shares of the reward's variance within an action.


class Clues(NamedTuple):
    """An operator who relieves a need has no cause to do so again at once, which betrays the need.

    Attributes:
        is_deliberate: whether the operator's actions follow the coordinates or its earlier actions.
        knows_more: whether they follow its earlier actions even where the state is given.
        blindness: from 0 to 1, how much of the reward follows something lasting that is not seen.
        operator: fitted to the state alone. The model's own leans on earlier steps too.
    """

    is_deliberate: bool
    knows_more: bool
    blindness: float
    operator: LoggingPolicy

    @classmethod
    def of(cls, chains: Chains, states: Observed) -> "Clues":
        """`states` are the model's, for the same rows."""
        operator, is_logged = LoggingPolicy.fit(states), states.region.any(0)
        region, chances = states.region[:, is_logged], operator.chances(states.before)[:, is_logged]
        shares, seen = region.mean(0), chains.log.before
        unusual, unexpected = ((region - each) / each.sqrt() for each in (shares, chances))
        earlier, freedom = _traces(chains, unusual), len(shares) - 1
        repeats = (earlier * unusual.repeat(1, len(_FADING))).sum(0)
        if (repeats > 0).all():  # As in a trial that holds each action for a while.
            is_deliberate = _follows(residuals(earlier, unusual), residuals(earlier, seen), freedom)
            return cls(is_deliberate, False, _blindness(chains), operator)
        follows = _follows(unusual, torch.cat([seen, earlier], dim=1), freedom)
        knows_more = follows and _follows(unexpected, _traces(chains, region - chances), freedom)
        is_deliberate = follows or operator.deliberation(states) > 0.5  # It may follow a curve.
        return cls(is_deliberate, knows_more, _blindness(chains), operator)


def _traces(chains: Chains, table: Tensor) -> Tensor:
    """For each row, fading sums of the entries of the rows before it in its chain."""
    lags = chains.at.new_tensor(range(MOST_LAGS))
    past = pad(table, (0, 0, 0, 1))[earlier_rows(chains.is_first)]
    return torch.cat([(past * each ** lags[:, None]).sum(1) for each in _FADING], dim=1)


def _follows(errors: Tensor, causes: Tensor, freedom: int) -> bool:
    """A score test of whether the causes predict errors that have `freedom` units of variance."""
    causes = causes - causes.mean(0)
    explained = errors.square().sum() - residuals(causes, errors).square().sum()
    freedom *= int(torch.linalg.matrix_rank(causes))
    return bool(explained - freedom > _STANDARD_ERRORS * (2 * freedom) ** 0.5)


def _blindness(chains: Chains) -> float:
    log, rewards = chains.log, chains.log.rewards[:, None]
    seen = squashed_polynomial(log.before, 3), by_action(log.before, log.taken), log.taken
    errors = residuals(torch.cat(seen, dim=1), rewards)[:, 0]
    return blindness(errors, log.rewards, log.taken, ~chains.is_first)


def blindness(errors: Tensor, rewards: Tensor, actions: Tensor, follows: Tensor) -> float:
    """That of `Clues`, from the `errors` that all which is seen leaves in the rewards."""
    lasting = (errors[1:] * errors[:-1])[follows[1:]].sum() / len(errors)
    share = lasting / (residuals(actions, rewards[:, None]).var() + 1e-6)
    return float(((share - _HARMLESS) / (_BLINDING - _HARMLESS)).clamp(0, 1))
