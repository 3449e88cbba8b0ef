"""The state-space model, and its linearisation around the states of a log."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mf_scale.coverage.softmax import is_uneven
from mf_scale.dynamics.model.behaviour import LoggingPolicy
from mf_scale.dynamics.model.chains import Chains
from mf_scale.dynamics.model.features import factors
from mf_scale.dynamics.model.local_noise import LocalNoise
from mf_scale.dynamics.model.observed import SHIFT, Observed
from mf_scale.dynamics.model.regressions import Dynamics
from mf_scale.embedding.views.bumps import with_bumps
from mf_scale.ridge.algebra import identity

_LEAST_REWARD_NOISE = 0.1  # Of the variance that sampling noise gives it. Slopes are never exact.


@dataclass(frozen=True, eq=False)
class StateSpace:
    """Dynamics, and the three looks at their state.

    Attributes:
        start: the mean and the covariance of the moving columns where a chain begins.
        on_sample: the shares of a reward that follow the agents logged before and after the step,
            and not the true state.
        has_runs: whether the log has successive steps. Only those can tell the shocks from the noise.
    """

    dynamics: Dynamics
    noise: LocalNoise
    start: tuple[Tensor, Tensor]
    on_sample: Tensor
    has_runs: bool
    operator: LoggingPolicy | None = None

    @property
    def has_narrow_log(self) -> bool:
        """Whether the operator's actions were far from random."""
        assert self.operator is not None
        return is_uneven(self.operator.chances(self.dynamics.sample.before))


class Linearised(NamedTuple):
    """The model around some states. Each row's errors are those of its steps, reward and ending.

    Attributes:
        causes: the states as the agents show them, on which the variances depend.
        raws: the raw features there, and after a small shift in each of the d moving columns.
        errors, variances: (n, targets).
        weights: (n, targets) one over the variances. A step that ends its episode has none.
        transitions: (n, d, d) how the next state changes with this one.
        slopes: (n, d) how the reward does.
        surprises: (n, 2) what the agents before and after the step would add to the reward.
        loadings: (n, d) how the reward changes with the state, while the agents stay as logged.
        deviations: (nodes, k) those of the sampling noise, over the typical ones.
    """

    rows: Observed
    causes: Tensor
    raws: list[Tensor]
    errors: Tensor
    variances: Tensor
    weights: Tensor
    transitions: Tensor
    slopes: Tensor
    surprises: Tensor
    loadings: Tensor
    deviations: Tensor

    @classmethod
    def of(cls, model: StateSpace, chains: Chains, means: Tensor) -> "Linearised":
        dynamics, surface = model.dynamics, model.dynamics.surface
        rows, k, d = chains.states(dynamics.layout, means), dynamics.layout.seen, means.shape[1]
        states, taken, at = rows.before, rows.taken, chains.at
        shifts = SHIFT * identity(states)[:d]
        raws = [with_bumps(states + each, surface.quadratics) for each in (0.0, *shifts)]
        own = factors(states, taken, surface.quadratics)
        values, *moved = (surface.of(each, own) for each in raws)
        slopes = (torch.stack(moved, dim=2) - values[:, :, None]) / SHIFT
        errors, of_reward = dynamics.targets(rows) - values, slopes[:, d]

        off = chains.seen - means[:, :k]
        shown = off[at], (off[at + 1] + errors[:, :k]) * rows.continues[:, None]
        surprises = (torch.stack(shown, dim=1) * of_reward[:, None, :k]).sum(2)
        errors[:, d] -= surprises @ model.on_sample
        loadings = torch.zeros_like(of_reward) if chains.are_short else of_reward.clone()
        loadings[:, :k] *= 1 - model.on_sample.sum()

        # A weight that had seen the error it weighs would bias the fit, so none looks ahead.
        causes = torch.cat([chains.seen[at], states[:, k:]], dim=1)
        expected = chains.seen.index_copy(0, at + 1, causes[:, :k] + values[:, :k])
        deviations = model.noise.deviations(expected, chains.at_nodes(*chains.sizes.T))
        variances = dynamics.variance.at(causes, taken)
        scaled = deviations[at] * of_reward[:, :k]
        blur = ((scaled @ model.noise.covariance) * scaled).sum(1)
        variances[:, d].clamp_min_(_LEAST_REWARD_NOISE * blur)
        weights = 1 / variances
        weights[:, :d] *= rows.continues[:, None]
        return cls(
            rows=rows,
            causes=causes,
            raws=raws,
            errors=errors,
            variances=variances,
            weights=weights,
            transitions=slopes[:, :d] + identity(means),
            slopes=of_reward,
            surprises=surprises,
            loadings=loadings,
            deviations=deviations,
        )
