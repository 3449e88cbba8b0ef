"""How a fit went, with plain-word warnings about the log and the iteration."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.steps import Steps
from mf_scale.dynamics.backup import AnchorSystem
from mf_scale.dynamics.planning.loss import Forecast
from mf_scale.embedding.summaries import Summaries
from mf_scale.errors import ConvergenceWarning, DataWarning, InputError
from mf_scale.fqi.iteration import FittedQ, Stop
from mf_scale.model.function import KernelFunction
from mf_scale.policy.clocks import clock_warnings, deadline_doubts
from mf_scale.ridge.algebra import residuals
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.sampling import pick_rows
from mf_scale.storage import Tree
from mf_scale.tuning.result import Tuned

_ROUNDING_LEVEL = 1e-7  # A smaller error in Q says more about `tol` than about the problem.
_PROBES = 256
_ROWS_FOR_PERSISTENCE = 2048
_MOST_NOISE, _MOST_NOISE_OF_FEW = 0.2, 0.02
_FEW_AGENTS = 10
_LEAST_EXPLAINED = 0.05
_MOST_LOSS = 0.1


def diagnose(
    fitted: FittedQ,
    function: KernelFunction,
    summaries: Summaries,
    tuned: Tuned,
    seed: int,
) -> tuple[Tree, list[Warning]]:
    """A Q that overflowed is refused."""
    system, problem, error = fitted.system, fitted.system.problem, fitted.errors[-1]
    if fitted.stop is Stop.DIVERGED:
        raise InputError(
            f"Q overflowed after {len(fitted.errors)} steps; set q_bounds, raise ridge or rescale "
            "the rewards."
        )
    steps, options, schema = problem.steps, problem.options, summaries.schema
    logged, counts = system.logged.points, problem.actions.bincount().tolist()
    actions, noise = problem.action_set, _noise_share(function, logged, summaries, seed)
    names: Any = schema and {"state": schema.state_features, "context": schema.context_features}
    forecast, fresh_noise, sizes = None, noise, summaries.sizes[steps.state]
    if isinstance(system, AnchorSystem):
        forecast, fresh_noise = system.forecast, noise * system.fresh_noise
    data: Tree = {
        "transitions": len(steps),
        "agent_states": int(summaries.sizes[steps.used()].sum()),
        "columns": summaries.width,
        **(names or {}),
        "embeddings_on_disk": summaries.is_on_disk,
        "actions": actions.for_user(actions.labels).tolist(),
        "action_counts": counts,
        "sampling_noise": noise,
        "explained": tuned.explained,
    }
    if problem.next_allowed is not None:
        data["has_masks"] = True
    if steps.propensity is not None:
        data["uses_propensities"] = system.spec.is_centred
    if actions.levers:
        data["levers"] = actions.levers.names
    iteration: Tree = {
        "gamma": (options.horizon or options).gamma,
        "steps": len(fitted.errors),
        "stopped": fitted.stop.value,
        "converged": error <= options.tol and fitted.fit.solution.converged,
        "estimated_error": error,
        "q_bounds": [end if np.isfinite(end) else None for end in problem.bounds],
        "ran_to_bound": system.bellman.ran_to_bound(fitted.next_q),
    }
    if options.horizon:
        iteration["horizon"] = options.horizon.steps
    warnings = [
        *_iteration_warnings(fitted, iteration["ran_to_bound"] and options.q_bounds is None),
        *clock_warnings(summaries, steps, seed),
        *map(DataWarning, deadline_doubts(summaries, steps, options.horizon, seed)),
        *_signal_warnings(tuned.explained),
        *map(DataWarning, filter(None, [tuned.doubt])),
        *(_loss_warnings(forecast) or _agent_warnings(fresh_noise, sizes)),
        *_lone_agent_warnings(summaries, steps, seed),
        *_action_warnings(actions.region_labels, (counts @ actions.in_region).astype(int)),
    ]
    policy = forecast._asdict() if forecast else dict.fromkeys(Forecast._fields)
    return {"data": data, "iteration": iteration, "policy": policy}, warnings


def _noise_share(
    function: KernelFunction, logged: Tensor, summaries: Summaries, seed: int
) -> float:
    """The share of the fit's variance over the logged populations that sampling noise would cause."""
    points = logged[pick_rows(len(logged), _PROBES, seed)]
    shift = function.spec.draw_errors(summaries, len(points), seed)
    values = function.mean_at(points)
    variance = float(values.var(0, correction=0).mean())
    if variance <= (1e-14 * float(values.abs().max())) ** 2:
        return 0.0
    return min(float((function.mean_at(points + shift) - values).square().mean()) / variance, 1.0)


def _loss_warnings(forecast: Forecast | None) -> list[Warning]:
    if forecast is None or forecast.expected_loss <= _MOST_LOSS:
        return []
    message = (
        f"The policy may be poor: it is expected to lose {forecast.expected_loss:.0%} of what the "
        f"best policy gains over random actions. What would help most is {forecast.would_help_most}."
    )
    return [DataWarning(message)]


def _signal_warnings(explained: float | None) -> list[Warning]:
    if explained is None or explained >= _LEAST_EXPLAINED:
        return []
    message = (
        f"The populations explain only {explained:.0%} of the variation in returns, so the policy "
        "can hardly tell them apart. If the logged actions followed something that it cannot see, "
        "it may be far worse than chance. Log what drives the reward, or remove what hides it."
    )
    return [DataWarning(message)]


def _agent_warnings(share: float, sizes: np.ndarray) -> list[Warning]:
    """`share` comes from `_noise_share`. So much noise can also hide a coordinate from the forecast."""
    agents = int(np.median(sizes))
    if share <= (_MOST_NOISE if agents > _FEW_AGENTS else _MOST_NOISE_OF_FEW):
        return []
    message = (
        f"Too few agents: with about {agents:,} per population, sampling noise makes up {share:.0%} "
        "of the variation in Q. It hides what actions gain later, so the policy may be no better "
        "than chance. Observe more agents, or ignore this if the same ones are followed throughout."
    )
    return [DataWarning(message)]


def _lone_agent_warnings(summaries: Summaries, steps: Steps, seed: int) -> list[Warning]:
    """One agent gives no estimate of noise. It is suspect if its next state is hard to predict."""
    rows = np.flatnonzero(~steps.terminal)
    rows = rows[pick_rows(len(rows), _ROWS_FOR_PERSISTENCE, seed)]
    columns = summaries.moments.shape[1] // 2
    if (summaries.sizes[steps.state] > 1).any() or len(rows) < 10 * (columns + len(steps.labels)):
        return []
    before, after = (
        summaries.read(numbers[rows], CPU, moments=True)[0][:, :columns]
        for numbers in (steps.state, steps.next_state)
    )
    taken = torch.nn.functional.one_hot(torch.tensor(steps.action[rows]).long())
    errors = residuals(torch.cat([before, taken], dim=1), after)
    varies = after.var(0) > 1e-8
    if not varies.any() or (errors.var(0) < after.var(0) / 2)[varies].any():
        return []
    message = (
        "Too few agents: each population has one, and its next state barely follows from its last. "
        "If it is a sample from a larger population, the policy may be worse than chance. Observe "
        "more agents, or ignore this if it is the whole system."
    )
    return [DataWarning(message)]


def _action_warnings(labels: np.ndarray, counts: np.ndarray) -> list[Warning]:
    shares = counts / counts.sum()
    is_scarce = (counts < 30) | ((counts < 300) & (shares <= 0.015))
    is_rare = is_scarce & (shares < 0.5 / len(counts)) | (counts < 10) & (len(counts) > 1)
    if not is_rare.any():
        return []
    named = [
        f"{label!r} ({count:,} of {counts.sum():,} transitions)"
        for label, count in zip(labels[is_rare].tolist(), counts[is_rare].tolist(), strict=True)
    ]
    listed = ", ".join(named[:5]) + (f" and {len(named) - 5} more" if len(named) > 5 else "")
    message = (
        f"Barely logged: action {listed}. Q is mostly a guess there, so the policy may pass over a "
        "good action or trust a bad one. Log it more often."
    )
    return [DataWarning(message)]


def _iteration_warnings(fitted: FittedQ, ran_to_bound: bool) -> list[Warning]:
    messages, error = [], fitted.errors[-1]
    if fitted.stop not in (Stop.CONVERGED, Stop.STEPS_DONE):
        remedy = "tol" if error < _ROUNDING_LEVEL else "ridge, lower gamma or log more transitions"
        messages.append(
            f"Q-iteration did not converge ({fitted.stop} after {len(fitted.errors)} steps): Q "
            f"may be off by {error:.2g} times its spread. Raise {remedy}."
        )
    if ran_to_bound:
        messages.append(
            "Q ran to its bound: it counts on the most extreme logged reward at nearly every step, "
            "which may be extrapolation. Raise ridge, lower gamma or log more transitions."
        )
    return list(map(ConvergenceWarning, messages))
