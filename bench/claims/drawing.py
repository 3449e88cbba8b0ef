"""What the studies' pictures share."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

THEORY = {"color": "black", "linestyle": "--", "linewidth": 1}


def panels(rows: int, columns: int, **sharing: Any) -> tuple[Figure, np.ndarray]:
    size = (max(2.9 * columns, 9), 3 * rows + 0.7)
    figure = Figure(figsize=size, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **sharing)


def curve(axes: Axes, rows: pd.DataFrame, x: str, y: str, label: str, **style: Any) -> None:
    """The mean over the seeds, with bars of one standard error."""
    points = rows.groupby(x)[y].agg(["mean", "sem"])
    style = {"marker": "o", "markersize": 4, "capsize": 2} | style
    axes.errorbar(points.index, points["mean"], points["sem"].fillna(0), label=label, **style)


def label_regrets(axes: Axes) -> None:
    """Regrets span a decade or two, which would leave a logarithmic axis with hardly a label."""
    axes.set(yscale="log", ylabel="Regret")
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axes.yaxis.set_major_formatter("{x:g}")


def add_legend(figure: Figure, columns: int = 4) -> None:
    entries = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    figure.legend(entries.values(), entries, loc="outside upper center", ncols=columns)
