"""Plain-word warnings about a log or a fit."""

import numpy as np

from mf_scale.embedding.vectors import Vectors
from mf_scale.errors import ConvergenceWarning, DataWarning
from mf_scale.learn.function import Function
from mf_scale.runtime.archive import Tree
from mf_scale.runtime.sampling import pick_rows

_ROUNDING_LEVEL = 1e-7  # A smaller error in Q says more about `tol` than about the problem.
_PROBES = 256
_MOST_NOISE, _MOST_NOISE_OF_FEW = 0.2, 0.02
_FEW_AGENTS = 10


def noise_share(function: Function, vectors: Vectors, seed: int) -> float:
    """The share of the fit's variance over the logged populations that sampling noise would cause."""
    space, logged = function.space, function.pairs.points
    points = logged[pick_rows(len(logged), _PROBES, seed)]
    errors = space.projection.draw_errors(vectors.noise, len(points), seed)
    shift = space.points(errors) - space.points(0 * errors)
    values = function.mean_at(points)
    variance = float(values.var(0, correction=0).mean())
    if variance <= (1e-9 * float(values.abs().max())) ** 2:
        return 0.0
    return min(float((function.mean_at(points + shift) - values).square().mean()) / variance, 1.0)


def agent_problems(share: float, sizes: np.ndarray) -> list[Warning]:
    """`share` is the `noise_share`. Lone agents have none, and are taken to be the whole system."""
    agents = int(np.median(sizes))
    if share <= (_MOST_NOISE if agents > _FEW_AGENTS else _MOST_NOISE_OF_FEW):
        return []
    message = (
        f"Too few agents: with about {agents:,} per population, sampling noise makes up {share:.0%} "
        "of the variation in Q. It hides what actions gain later, so the policy may be no better "
        "than chance. Observe more agents, or ignore this if these are all there are."
    )
    return [DataWarning(message)]


def action_problems(labels: np.ndarray, counts: np.ndarray) -> list[Warning]:
    shares = counts / counts.sum()
    is_scarce = (counts < 30) | ((counts < 300) & (shares <= 0.015))
    is_rare = is_scarce & (shares < 0.5 / len(counts))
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


def iteration_problems(report: Tree, has_own_bounds: bool) -> list[Warning]:
    problems: list[str] = []
    if report["stopped"] not in ("converged", "steps done"):
        error = report["estimated_error"]
        remedy = "tol" if error < _ROUNDING_LEVEL else "ridge, lower gamma or log more transitions"
        problems.append(
            f"Q-iteration did not converge ({report['stopped']} after {report['steps']} steps): Q "
            f"may be off by {error:.2g} times its spread. Raise {remedy}."
        )
    if not has_own_bounds and report["ran_to_bound"]:
        problems.append(
            "Q ran to its bound: it counts on the most extreme logged reward at nearly every step, "
            "which may be extrapolation. Raise ridge, lower gamma or log more transitions."
        )
    return list(map(ConvergenceWarning, problems))
