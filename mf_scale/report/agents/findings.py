"""What an assessment of a per-agent policy found."""

from dataclasses import dataclass
from typing import Any

from mf_scale.evaluation.results import Evaluation
from mf_scale.report.advice import LOG_MORE, advise, decide, verdict
from mf_scale.report.experiment import growth_for
from mf_scale.report.findings import Comparison


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AgentFindings(Comparison):
    """`AgentAssessment` lists what is public.

    Attributes:
        decisive: the gains over the present policy, and then over each rival within the limits.
        actions: for each, its label, the times that it was logged, and the policy's share.
        warnings: those of the fit.
    """

    decisive: list[Evaluation]
    curve: Any
    budget: float
    actions: list[tuple[Any, int, float]]
    warnings: list[str]

    @property
    def decision(self) -> str:
        """One of "deploy", "do not deploy" and "log more"."""
        return decide(self.decisive)

    @property
    def advice(self) -> str:
        """The decision in words, with what to log next."""
        if self.decision != LOG_MORE:
            return advise(self.decisive, self.learned.name)
        if (gain := self.decisive[0]).doubts:
            return "Log more before you decide. More rows alone may not help, so do what the doubts ask."
        more = float(f"{(growth_for(gain) - 1) * self.agent_rows:.2g}")
        return f"Log more before you decide. Try about {more:,.0f} more agent rows, as before."

    @property
    def verdict(self) -> str:
        """The reasons for the decision."""
        return verdict(
            self.decisive, len(self.decisive) - 1, self.learned.name, "policy without targeting"
        )

    @property
    def agent_rows(self) -> int:
        return sum(logged for _, logged, _ in self.actions)

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        curve = None if self.curve is None else self.curve.to_dict("records")
        return super().to_dict() | {"curve": curve}
