"""Signs, in the order of a log's rows, that its coordinates are not the whole state."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mf_scale.dynamics.algebra import by_action, residuals
from mf_scale.dynamics.chains import MOST_LAGS, Chains
from mf_scale.embedding.views.polynomials import squashed_polynomial

_FADING = 0.3, 0.9  # Of the earlier actions' weights, with each step.
_STANDARD_ERRORS = 3.5
_HARMLESS, _BLINDING = 0.05, 0.2  # Shares of the reward's variance within an action.


class Clues(NamedTuple):
    """Both need no fitted dynamics, so they hold where those are wrong.

    Attributes:
        is_deliberate: whether the operator's actions follow the state or its own earlier ones.
        blindness: from 0 to 1, how much of the reward follows something lasting that is not seen.
    """

    is_deliberate: bool
    blindness: float

    @classmethod
    def of(cls, chains: Chains) -> "Clues":
        return cls(_is_deliberate(chains), _blindness(chains))


def _is_deliberate(chains: Chains) -> bool:
    """A score test. One who relieves an unseen need has no cause to do so again at once."""
    log, lags = chains.log, chains.log.rewards.new_tensor(range(MOST_LAGS))[:, None]
    past = pad(log.design.lasting, (0, 0, 0, 1))[chains.past]
    causes = torch.cat([log.before, *((past * each**lags).sum(1) for each in _FADING)], dim=1)
    shares = log.region.mean(0)
    choices: Tensor = ((log.region - shares) / shares.sqrt())[:, shares > 0]
    explained = choices.square().sum() - residuals(causes - causes.mean(0), choices).square().sum()
    freedom = torch.linalg.matrix_rank(causes - causes.mean(0)) * (choices.shape[1] - 1)
    return bool(explained - freedom > _STANDARD_ERRORS * (2 * freedom).sqrt())


def _blindness(chains: Chains) -> float:
    log, rewards = chains.log, chains.log.rewards[:, None]
    seen = squashed_polynomial(log.before, 3), by_action(log.before, log.taken), log.taken
    errors = residuals(torch.cat(seen, dim=1), rewards)[:, 0]
    lasting = (errors[1:] * errors[:-1])[~chains.is_first[1:]].sum() / len(log)
    share = lasting / (residuals(log.taken, rewards).var() + 1e-6)
    return float(((share - _HARMLESS) / (_BLINDING - _HARMLESS)).clamp(0, 1))
