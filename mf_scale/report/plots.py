"""The pictures of an assessment, as matplotlib figures. Call `savefig`, as pyplot does not know them.

Most examples use the `report` that the example of `mf.assess` makes.

Example:
    >>> mf.plots.values(report).savefig("values.png")
    >>> np.fromfile("values.png", "S4")[0].endswith(b"PNG")
    True
"""

from itertools import cycle
from textwrap import fill
from typing import Any, TypeVar

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from mf_scale.errors import InputError
from mf_scale.report.agents.findings import AgentFindings
from mf_scale.report.course import Course
from mf_scale.report.findings import Comparison, Findings
from mf_scale.report.lags import effects_by_lag
from mf_scale.runtime.text import on_one_line

__all__ = [
    "budgets",
    "columns",
    "convergence",
    "coverage",
    "effects",
    "episodes",
    "populations",
    "values",
]

Kind = TypeVar("Kind", bound=Comparison)

# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_MARKERS = "os^Dv<>"
_INK, _GREY = "#1f2933", "#9aa5b1"
_DOTS: Any = {"s": 14, "alpha": 0.75, "linewidths": 0}
_LEGEND: Any = {"frameon": False, "loc": "upper left", "bbox_to_anchor": (1, 1), "markerscale": 1.8}
_LITERAL: Any = {"parse_math": False, "usetex": False}  # A user's $ must not start a formula.
_WIDTH, _MOST_ACTIONS, _MOST_TRAITS, _LONGEST_LABEL = 8, 12, 9, 36
_FEWEST_RUNS = 10  # A forecast stops when fewer are left.


def values(assessment: Comparison) -> Figure:
    """Draw each policy's value and interval.

    Returns:
        A figure with a row for each. Those that cannot be trusted are hollow and grey.

    Example:
        >>> [row.get_text() for row in mf.plots.values(report).axes[0].get_yticklabels()][:2]
        ['the learned policy', 'the logging policy']
    """
    results = [each for each, _ in _checked(assessment, Comparison).rows]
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
    _name_rows(axes, [_shown(k.name) + ("" if k.trusted else " (untrusted)") for k in results])
    what = (
        "Value per agent" if isinstance(assessment, AgentFindings) else "Expected discounted return"
    )
    axes.set_xlabel(f"{what}, with its 95% interval")
    return figure


def budgets(assessment: AgentFindings) -> Figure:
    """Draw what a `MeanFieldControl` gains over doing nothing at each budget, as a Qini curve does.

    Returns:
        A figure of the assessment's `curve`. Points that cannot be trusted are hollow.

    Example:
        >>> need, treated = np.random.default_rng(0).normal(size=(2, 500))
        >>> trial = mf.AgentTransitions(need[:, None], treated > 0, (treated > 0) * need)
        >>> model = mf.MeanFieldControl(costs={True: 1}, budget=0.2).fit(trial)
        >>> mf.plots.budgets(mf.assess(model, trial)).axes[0].get_xlabel()
        'Budget per agent'
    """
    if (curve := _checked(assessment, AgentFindings).curve) is None:
        raise InputError("the policy has no costs; fit a MeanFieldControl with costs and a budget.")
    figure, (axes,) = _figure(4)
    colour, label = _COLOURS[0], "the learned policy, with its 95% interval"
    axes.fill_between(curve.budget, curve.low, curve.high, color=colour, alpha=0.2, lw=0)
    axes.plot(curve.budget, curve.gain, color=colour, lw=2, label=label)
    faces = np.where(curve.trusted, colour, "white")
    axes.scatter(curve.budget, curve.gain, 25, faces, edgecolors=colour, zorder=3)
    axes.plot(
        curve.budget, curve.at_random, "--", color=_INK, lw=1, label="the best action at random"
    )
    if assessment.budget <= curve.budget.max():
        axes.axvline(assessment.budget, color=_GREY, lw=1, zorder=0, label="the model's budget")
    axes.set(xlabel="Budget per agent", ylabel="Gain per agent over doing nothing")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def convergence(assessment: Findings) -> Figure:
    """Draw the fit's estimated distance from its fixed point.

    Returns:
        A figure with a point for each step of Q-iteration.

    Example:
        >>> print(mf.plots.convergence(report).axes[0].lines[0].get_ydata()[-1] <= 0.001)
        True
    """
    errors = np.maximum(_checked(assessment).policy.greedy.errors, 1e-16)
    figure, (axes,) = _figure(2.6)
    axes.semilogy(np.arange(1, len(errors) + 1), errors, ".-", color=_COLOURS[0])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Step of Q-iteration", ylabel="Error in Q, over its spread")
    return figure


def coverage(assessment: Findings) -> Figure:
    """Draw how often the log took each action, the policy chooses it, and the two agree.

    Returns:
        A figure with three bars for each of at most 12 actions.

    Example:
        >>> [bars.get_label() for bars in mf.plots.coverage(report).axes[0].containers]
        ['the log took it', 'the policy chooses it', 'both']
    """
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


def populations(assessment: Findings) -> Figure:
    """Draw logged populations by two of their traits.

    Returns:
        A figure with a dot for each, coloured by the action that the model chooses.

    Example:
        >>> mf.plots.populations(report).axes[0].get_xlabel()
        'mean of column 0'
    """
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


def columns(assessment: Findings) -> Figure:
    """Draw how the populations that get each action differ, in the nine traits that differ most.

    Returns:
        A figure with a panel for each trait. It marks the median, the middle half and nine in ten.

    Example:
        >>> mf.plots.columns(report).axes[0].get_title()  # The most telling trait.
        'mean of column 0'
    """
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


def episodes(assessment: Findings) -> Figure:
    """Draw logged episodes, beside forecasts for the logged actions and for the policy.

    The log should mostly stay in the first one's band. Without successive steps, it raises `InputError`.

    Returns:
        A figure with a column for each episode. The forecasts need fitted dynamics.

    Example:
        >>> mf.plots.episodes(report).legends[0].get_texts()[1].get_text()
        'predicted for the logged actions'
    """
    course = Course.of(_checked(assessment))
    strips = {"logged\nactions": course.regions[:, :, None]}
    if course.steered:
        strips["the policy's\nactions"] = course.steered.regions
    heights = [1.5] * len(course.series) + [0.22, 0.5][: len(strips)]
    figure, panels = _figure(
        1.5 + sum(heights),
        len(heights),
        len(course.rows),
        sharex="col",
        sharey="row",
        height_ratios=heights,
    )
    grid = np.reshape(np.array(panels), (len(heights), -1))
    steps = course.ages[:, None] + np.arange(course.rows.shape[1])
    forecasts = (
        ("predicted for the logged actions", course.predicted, _COLOURS[1]),
        ("predicted for the policy", course.steered, _COLOURS[0]),
    )
    for place, (row, trait) in enumerate(zip(grid, course.series, strict=False)):
        for episode, (axes, own) in enumerate(zip(row, steps, strict=True)):
            axes.plot(
                own, trait.values[episode], ".-", color=_INK, lw=0.7, ms=4, zorder=3, label="logged"
            )
            for label, forecast, colour in forecasts:
                if forecast:
                    _band(axes, own, forecast.values[place, episode], colour, label)
        # A run that blows up must not squeeze the log into a line.
        (bottom, top), ends = row[0].get_ylim(), np.nanquantile(trait.values, [0, 1])
        room = 3 * np.ptp(ends) or np.inf
        row[0].set_ylim(max(bottom, ends[0] - room), min(top, ends[1] + room))
        row[0].set_ylabel(fill(_shown(trait.name), 20), **_LITERAL)
        if trait.is_share:
            row[0].yaxis.set_major_formatter(_percent)
    labels = assessment.data.actions.region_labels.tolist()
    patches = _strips(grid[len(course.series) :], steps, strips, labels)
    for axes in grid[-1]:
        axes.set_xlabel("Step")
        axes.xaxis.set_major_locator(
            MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
        )
    figure.align_ylabels(grid[: len(course.series), 0])
    figure.legend(handles=panels[0].lines, loc="outside upper center", ncols=3, frameon=False)
    names = [str(each.get_label()) for each in patches]
    across = min(len(names), max(110 // (max(map(len, names)) + 8), 1))
    legend = figure.legend(
        patches, names, loc="outside lower center", ncols=across, frameon=False, fontsize=9
    )
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(names) // across))
    for text in legend.get_texts():
        text.set(**_LITERAL)
    return figure


def effects(assessment: Findings) -> Figure:
    """Draw what an action adds to later rewards, as dots from the log and a line from the dynamics.

    Doubt the dynamics if their line misses several bars in a row. If like populations hardly ever got
    different actions, it raises `InputError`.

    Returns:
        A figure with a panel for each action, against a reference action.

    Example:
        >>> mf.plots.effects(report).get_supxlabel()
        'Steps after it was taken instead of action ...'
    """
    found = effects_by_lag(_checked(assessment))
    across = 2 if len(found) == 4 else min(len(found), 3)
    down = -(-len(found) // across)
    figure, panels = _figure(1.2 + 2 * down, down, across, sharey=True)
    for axes, effect in zip(panels, found, strict=False):
        lags = np.arange(len(effect.logged))
        label = "the log alone, with its 95% interval"
        style: Any = {"color": _INK, "ms": 4, "elinewidth": 1, "zorder": 3, "label": label}
        axes.errorbar(lags, effect.logged, effect.margins, fmt="o", **style)
        if effect.modelled is not None:
            style = {"color": _COLOURS[1], "lw": 2, "label": "the fitted dynamics"}
            axes.plot(lags, effect.modelled, "o-", ms=3, **style)
        axes.axhline(0, color=_GREY, lw=0.8, zorder=0)
        axes.set_xlim(-0.5, len(lags) - 0.5)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.set_title(fill(_action(effect.action), 90 // across), size=9, **_LITERAL)
    for unused in panels[len(found) :]:
        unused.remove()
    label = f"Steps after it was taken instead of {_action(found[0].reference)}"
    figure.supxlabel(fill(label, 90), size="medium", **_LITERAL)
    figure.supylabel("Change in the reward", size="medium")
    entries = panels[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper center", ncols=2, frameon=False)
    return figure


def _band(axes: Axes, steps: np.ndarray, runs: np.ndarray, colour: str, label: str) -> None:
    """The mean of the runs that go on, and the range of nine in ten."""
    kept = np.isfinite(runs).sum(1) >= _FEWEST_RUNS
    low, high = np.nanquantile(runs[kept], [0.05, 0.95], axis=1)
    axes.fill_between(steps[kept], low, high, color=colour, alpha=0.2, lw=0)
    axes.plot(steps[kept], np.nanmean(runs[kept], axis=1), color=colour, lw=1.8, label=label)


def _strips(
    grid: np.ndarray, steps: np.ndarray, strips: dict[str, np.ndarray], labels: list[object]
) -> list[Patch]:
    """Stacks the actions' shares of (episodes, steps, runs) regions, and gives the legend's keys."""
    shares = np.array(
        [[(each == k).mean(2) for each in strips.values()] for k in range(len(labels))]
    )
    totals = shares.sum((1, 2, 3))
    common = np.sort(np.argsort(-totals, kind="stable")[: min(_MOST_ACTIONS, (totals > 0).sum())])
    # The forecasts have the first two colours.
    colours: Any = _COLOURS[2:] if len(common) < 5 else map(colormaps["Set3"], range(12))
    layers = [(_action(labels[k]), shares[k], c) for k, c in zip(common, colours, strict=False)]
    if rest := (totals > 0).sum() - len(common):
        layers.append((f"{rest} others", np.delete(shares, common, axis=0).sum(0), _INK))
    for place, (row, name) in enumerate(zip(grid, strips, strict=True)):
        for episode, (axes, own) in enumerate(zip(row, steps, strict=True)):
            edges, below = np.append(own, own[-1] + 1) - 0.5, np.zeros(len(own))
            for _, share, colour in layers:
                above = below + share[place, episode]
                axes.stairs(above, edges, baseline=below, fill=True, color=colour, lw=0)
                below = above
            axes.set(xlim=edges[[0, -1]], ylim=(0, 1), yticks=[])
            axes.spines[["left", "bottom"]].set_visible(False)
        row[0].set_ylabel(name, rotation=0, ha="right", va="center", size=9)
    return [Patch(color=colour, label=name) for name, _, colour in layers]


def _checked(assessment: Kind, kind: type = Findings) -> Kind:
    if not isinstance(assessment, Comparison):
        raise InputError(
            f"a {type(assessment).__name__} cannot be plotted; give mf.assess(model, data)."
        )
    if not isinstance(assessment, kind):
        log = "Transitions" if kind is Findings else "AgentTransitions"
        raise InputError(
            f"this plot needs an assessment on mf.{log}; draw mf.plots.values instead."
        )
    return assessment


def _figure(
    height: float, down: int = 1, across: int = 1, **grid: Any
) -> tuple[Figure, list[Axes]]:
    figure = Figure((_WIDTH, height), layout="constrained")
    panels = list(figure.subplots(down, across, squeeze=False, **grid).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), names, **_LITERAL)
    axes.set_ylim(len(names) - 0.4, -0.6)


def _groups(assessment: Findings) -> list[tuple[str, np.ndarray, dict[str, Any]]]:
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


def _action(label: object) -> str:
    """With room for the ranges of several levers."""
    return _shown(label, 2 * _LONGEST_LABEL) if isinstance(label, str) else f"action {label}"


def _shown(label: object, longest: int = _LONGEST_LABEL) -> str:
    text = on_one_line(label)
    return text if len(text) <= longest else text[: longest - 1] + "\u2026"
