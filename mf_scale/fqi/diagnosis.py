"""Plain-word warnings about a log or a fit."""

import numpy as np
import torch
from torch import Tensor

from mf_scale.data.steps import Steps
from mf_scale.embedding.summaries import Summaries
from mf_scale.embedding.views.raw import unforeseen
from mf_scale.errors import ConvergenceWarning, DataWarning
from mf_scale.fqi.problem import Problem
from mf_scale.model.function import KernelFunction
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.sampling import pick_rows
from mf_scale.storage.archive import Tree

_ROUNDING_LEVEL = 1e-7  # A smaller error in Q says more about `tol` than about the problem.
_PROBES = 256
_ROWS_FOR_PERSISTENCE = 2048
_MOST_NOISE, _MOST_NOISE_OF_FEW = 0.2, 0.02
_FEW_AGENTS = 10
_LEAST_EXPLAINED = 0.05


def problems(problem: Problem, summary: Tree) -> list[Warning]:
    """All that should be said of a fit, given the data and iteration sections of its summary."""
    data, vectors, steps = summary["data"], problem.vectors, problem.steps
    return [
        *_iteration_problems(summary["iteration"], problem.options.q_bounds is not None),
        *_signal_problems(data["explained"]),
        *_agent_problems(data["sampling_noise"], vectors.sizes[steps.state]),
        *_lone_agent_problems(vectors, steps, problem.engine.seed),
        *_action_problems(problem.labels, np.array(data["action_counts"])),
    ]


def noise_share(function: KernelFunction, logged: Tensor, vectors: Summaries, seed: int) -> float:
    """The share of the fit's variance over the logged populations that sampling noise would cause."""
    space = function.space
    points = logged[pick_rows(len(logged), _PROBES, seed)]
    errors = space.projection.draw_errors(vectors.noise, len(points), seed)
    shift = space.points(errors) - space.points(0 * errors)
    values = function.mean_at(points)
    variance = float(values.var(0, correction=0).mean())
    if variance <= (1e-9 * float(values.abs().max())) ** 2:
        return 0.0
    return min(float((function.mean_at(points + shift) - values).square().mean()) / variance, 1.0)


def _signal_problems(explained: float | None) -> list[Warning]:
    if explained is None or explained >= _LEAST_EXPLAINED:
        return []
    message = (
        f"The populations explain only {explained:.0%} of the variation in returns, so the policy "
        "can hardly tell them apart. If the logged actions followed something that it cannot see, "
        "it may be far worse than chance. Log what drives the reward, or remove what hides it."
    )
    return [DataWarning(message)]


def _agent_problems(share: float, sizes: np.ndarray) -> list[Warning]:
    """`share` is the `noise_share`."""
    agents = int(np.median(sizes))
    if share <= (_MOST_NOISE if agents > _FEW_AGENTS else _MOST_NOISE_OF_FEW):
        return []
    message = (
        f"Too few agents: with about {agents:,} per population, sampling noise makes up {share:.0%} "
        "of the variation in Q. It hides what actions gain later, so the policy may be no better "
        "than chance. Observe more agents, or ignore this if the same ones are followed throughout."
    )
    return [DataWarning(message)]


def _lone_agent_problems(vectors: Summaries, steps: Steps, seed: int) -> list[Warning]:
    """A lone agent's noise cannot be measured. But a system's next state follows from its last."""
    rows = np.flatnonzero(~steps.terminal)
    rows = rows[pick_rows(len(rows), _ROWS_FOR_PERSISTENCE, seed)]
    columns = vectors.moments.shape[1] // 2
    if (vectors.sizes[steps.state] > 1).any() or len(rows) < 10 * (columns + len(steps.labels)):
        return []
    before, after = (
        vectors.read(numbers[rows], CPU, moments=True)[0][:, :columns]
        for numbers in (steps.state, steps.next_state)
    )
    errors = unforeseen(before, torch.tensor(steps.action[rows]).long(), after)
    varies = after.var(0) > 1e-8
    if not varies.any() or (errors.var(0) < after.var(0) / 2)[varies].any():
        return []
    message = (
        "Too few agents: each population has one, and its next state barely follows from its last. "
        "If it is a sample from a larger population, the policy may be worse than chance. Observe "
        "more agents, or ignore this if it is the whole system."
    )
    return [DataWarning(message)]


def _action_problems(labels: np.ndarray, counts: np.ndarray) -> list[Warning]:
    shares = counts / counts.sum()
    is_scarce = (counts < 30) | ((counts < 300) & (shares <= 0.015))
    is_rare = is_scarce & (shares < 0.5 / len(counts)) | (counts < 10) & (len(counts) > 1)
    if not is_rare.any():
        return []
    named = [
        f"{label!r} ({count:,} of {counts.sum():,} transitions)"
        for label, count in zip(labels[is_rare].tolist(), counts[is_rare].tolist(), strict=True)
    ]
    listed = ", ".join(named[:5]) + f" and {len(named) - 5} more" * (len(named) > 5)
    message = (
        f"Barely logged: action {listed}. Q is mostly a guess there, so the policy may pass over a "
        "good action or trust a bad one. Log it more often."
    )
    return [DataWarning(message)]


def _iteration_problems(report: Tree, has_own_bounds: bool) -> list[Warning]:
    messages = []
    if report["stopped"] not in ("converged", "steps done"):
        error = report["estimated_error"]
        remedy = "tol" if error < _ROUNDING_LEVEL else "ridge, lower gamma or log more transitions"
        messages.append(
            f"Q-iteration did not converge ({report['stopped']} after {report['steps']} steps): Q "
            f"may be off by {error:.2g} times its spread. Raise {remedy}."
        )
    if not has_own_bounds and report["ran_to_bound"]:
        messages.append(
            "Q ran to its bound: it counts on the most extreme logged reward at nearly every step, "
            "which may be extrapolation. Raise ridge, lower gamma or log more transitions."
        )
    return list(map(ConvergenceWarning, messages))
