"""The pictures of an assessment, as matplotlib figures that pyplot does not know of."""

from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mf_scale.errors import InputError
from mf_scale.report.assessment import Assessment
from mf_scale.runtime.text import on_one_line

__all__ = ["columns", "convergence", "coverage", "populations", "values"]

# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_MARKERS = "os^Dv<>"
_INK, _GREY = "#1f2933", "#9aa5b1"
_DOTS: Any = {"s": 14, "alpha": 0.75, "linewidths": 0}
_LEGEND: Any = {"frameon": False, "loc": "upper left", "bbox_to_anchor": (1, 1), "markerscale": 1.8}
_LITERAL: Any = {"parse_math": False, "usetex": False}  # A user's $ must not start a formula.
_WIDTH, _MOST_ACTIONS, _MOST_TRAITS, _LONGEST_LABEL = 8, 12, 9, 36


def values(assessment: Assessment) -> Figure:
    """Each policy's value and interval. Those that cannot be trusted are hollow and grey."""
    results = [each for each, _ in _checked(assessment).rows]
    figure, (axes,) = _figure(0.9 + 0.36 * len(results))
    for row, each in enumerate(results):
        colour = _GREY if each.doubts else _COLOURS[0] if row == 0 else _INK
        axes.plot(
            [each.low, each.high], [row, row], ":" if each.doubts else "-", color=colour, lw=2
        )
        axes.plot(each.value, row, "o", color=colour, mfc="white" if each.doubts else colour)
    # An untrusted estimate may be far off, and must not squeeze the others into a point.
    if ends := [end for each in results if each.trusted for end in (each.low, each.high)]:
        (left, right), room = axes.get_xlim(), 2 * np.ptp(ends) or np.inf
        axes.set_xlim(max(left, min(ends) - room), min(right, max(ends) + room))
    axes.axvline(results[0].value, color=_COLOURS[0], lw=0.6)
    _name_rows(axes, [_shown(each.name) + " (untrusted)" * bool(each.doubts) for each in results])
    axes.set_xlabel("Expected discounted return, with its 95% interval")
    return figure


def convergence(assessment: Assessment) -> Figure:
    """The fit's estimated distance from its fixed point after each step."""
    errors = np.maximum(_checked(assessment).policy.greedy.errors, 1e-16)
    figure, (axes,) = _figure(2.6)
    axes.semilogy(np.arange(1, len(errors) + 1), errors, ".-", color=_COLOURS[0])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Step of Q-iteration", ylabel="Error in Q, over its spread")
    return figure


def coverage(assessment: Assessment) -> Figure:
    """For each action: how often the log took it, the policy chooses it, and the two agree."""
    sample = _checked(assessment).sample
    logged, chosen = (
        each[:, None] == sample.labels for each in (sample.logged, sample.decisions.action)
    )
    shown = np.sort(np.argsort(-logged.sum(0) - chosen.sum(0), kind="stable")[:_MOST_ACTIONS])
    figure, (axes,) = _figure(1.2 + 0.6 * len(shown))
    bars = (
        ("the log took it", logged, _GREY),
        ("the policy chooses it", chosen, _COLOURS[0]),
        ("both", logged & chosen, _COLOURS[2]),
    )
    for offset, (label, flags, colour) in zip((-0.26, 0, 0.26), bars, strict=True):
        axes.barh(
            np.arange(len(shown)) + offset, flags.mean(0)[shown], 0.24, color=colour, label=label
        )
    _name_rows(axes, [_shown(label) for label in sample.labels[shown].tolist()])
    axes.xaxis.set_major_formatter(_percent)
    axes.set_xlabel("Share of the logged populations")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def populations(assessment: Assessment) -> Figure:
    """Logged populations by two of their traits, coloured by the action that the model chooses."""
    traits = _checked(assessment).sample.axes()
    figure, (axes,) = _figure(5)
    groups = _groups(assessment)
    for _, gets, style in groups:
        axes.scatter(traits[0].values[gets], traits[1].values[gets], **_DOTS, **style)
    names = [name for name, _, _ in groups]
    legend = axes.legend(axes.collections, names, title="Chosen action", **_LEGEND)
    for text in legend.get_texts():
        text.set(**_LITERAL)
    for axis, trait in zip((axes.xaxis, axes.yaxis), traits, strict=True):
        axis.set_label_text(_shown(trait.name), **_LITERAL)
        if trait.is_share:
            axis.set_major_formatter(_percent)
    return figure


def columns(assessment: Assessment) -> Figure:
    """How the populations that get each action differ, in the nine traits that differ most."""
    sample, groups = _checked(assessment).sample, _groups(assessment)
    traits = sample.telling_traits()[:_MOST_TRAITS] or sample.traits[:1]
    across = min(len(traits), 3)
    down = -(-len(traits) // across)
    figure, panels = _figure(down * (0.8 + 0.28 * len(groups)), down, across)
    for place, (axes, trait) in enumerate(zip(panels, traits, strict=False)):
        for row, (_, gets, style) in enumerate(groups):
            low, first, middle, third, high = np.quantile(
                trait.values[gets], [0.05, 0.25, 0.5, 0.75, 0.95]
            )
            axes.hlines(
                [row, row], [low, first], [high, third], style["color"], linewidths=[1.2, 7]
            )
            axes.plot(middle, row, "o", ms=4, color=_INK, mfc="white")
        axes.set_title(_shown(trait.name), fontsize=9, **_LITERAL)
        axes.xaxis.set_major_locator(MaxNLocator(3))
        if trait.is_share:
            axes.xaxis.set_major_formatter(_percent)
        _name_rows(axes, ["" if place % across else name for name, _, _ in groups])
    for unused in panels[len(traits) :]:
        unused.remove()
    return figure


def _checked(assessment: Any) -> Assessment:
    if not isinstance(assessment, Assessment):
        raise InputError(
            f"a {type(assessment).__name__} cannot be plotted; give mf.assess(model, data)."
        )
    return assessment


def _figure(height: float, down: int = 1, across: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure((_WIDTH, height), layout="constrained")
    panels = list(figure.subplots(down, across, squeeze=False).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), names, **_LITERAL)
    axes.set_ylim(len(names) - 0.4, -0.6)


def _groups(assessment: Assessment) -> list[tuple[str, np.ndarray, dict[str, Any]]]:
    """The name, members and style of each chosen action. Past twelve, the rarest are merged."""
    chosen = assessment.sample.chosen()
    common = sorted(np.argsort([-gets.sum() for _, gets in chosen], kind="stable")[:_MOST_ACTIONS])
    colours = _COLOURS if len(common) <= len(_COLOURS) else map(colormaps["Paired"], range(12))
    groups = []
    for (label, gets), colour, marker in zip([chosen[k] for k in common], colours, cycle(_MARKERS)):
        groups.append((_shown(label), gets, {"color": colour, "marker": marker}))
    if len(chosen) > len(groups):
        rest = ~np.any([gets for _, gets, _ in groups], axis=0)
        groups.append(
            (f"{len(chosen) - len(groups)} others", rest, {"color": _GREY, "marker": "."})
        )
    return groups


def _percent(share: float, _: float) -> str:
    """Matplotlib's own shows a tick that misses zero by rounding as -0%."""
    return f"{round(100 * share, 10):zg}%"


def _shown(label: object) -> str:
    text = on_one_line(label)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "\u2026"
