"""What a sample of the steps shows about the agents' effects on each other."""

from typing import NamedTuple

from torch import Tensor

from mf_scale.control.calibration import Calibration
from mf_scale.control.coupling import Coupling
from mf_scale.control.crowding import Quadratic, fit_crowding
from mf_scale.control.features import AgentFeatures
from mf_scale.control.model import FlowModel, fit_step_reward, flow_equations, outcome_noise
from mf_scale.control.sums import StepSums
from mf_scale.storage.records import stored

_LEAST_BESIDE_CROWDING = 0.1  # Of the strongest index.


@stored()
class Effects(NamedTuple):
    """`has_rewards` says that each agent has its own. `noise` is the deviation of each outcome."""

    calibration: Calibration
    coupling: Coupling
    quadratic: Quadratic
    has_rewards: bool
    noise: Tensor

    @classmethod
    def fit(
        cls, sums: StepSums, features: AgentFeatures, kernels: Tensor, has_rewards: bool
    ) -> "Effects":
        calibration, noise = Calibration.fit(sums), outcome_noise(sums)
        calibrated = calibration(sums)
        coupling = Coupling.fit(calibrated, features, has_rewards)
        if not has_rewards:
            return cls(
                calibration,
                coupling,
                fit_step_reward(sums, features, coupling, kernels),
                False,
                noise,
            )
        crowding = fit_crowding(calibrated, kernels, coupling(calibrated.joint)[0][:, 1:3])
        if crowding.matrix.any():
            # What crowding misses would pass for more factors, which mislead outside the log.
            # So another must be strong, and either change how agents move or be the actions' shares.
            least = _LEAST_BESIDE_CROWDING * float(coupling.strengths[:1].sum())
            rest = crowding.removed(calibrated)
            by_share = rest._replace(joint=rest.joint * (features.blocks == 0))
            of_moves = Coupling.fit(rest, features, False, least)
            coupling = of_moves.joined(Coupling.fit(by_share, features, True, least))
        return cls(calibration, coupling, crowding, True, noise)

    def equations(self, sums: StepSums) -> Tensor:
        """Those steps' part of the flow model's normal equations."""
        sums = self.calibration(sums)
        return flow_equations(
            self.quadratic.removed(sums) if self.has_rewards else sums, self.coupling
        )

    def model(self, equations: Tensor, features: AgentFeatures) -> FlowModel:
        return FlowModel.solve(self.coupling, self.quadratic, equations, self.noise, features)
