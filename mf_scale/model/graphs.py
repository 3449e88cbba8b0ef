"""The regressions as ONNX graphs. A graph cannot raise an error, so invalid input gives NaN."""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from mf_scale.data.names import column_names
from mf_scale.data.outliers import reined
from mf_scale.data.row_schema import RowSchema, angles
from mf_scale.data.schema import Column
from mf_scale.errors import InputError
from mf_scale.kernels.general import General
from mf_scale.model.function import KernelFunction
from mf_scale.model.onnx import categories_of, filled, require_fourier, viewed, write_graph
from mf_scale.model.rows import RowFunction
from mf_scale.ridge.error_bars import ErrorBars
from mf_scale.ridge.pairs import Columns, PairKernel, Pairs
from mf_scale.runtime.devices import CPU, moved_to
from mf_scale.storage.files import PathLike

_CPU_FLOAT64: Any = {"dtype": torch.float64, "device": CPU}


def export_rows(
    function: RowFunction, bars: ErrorBars, schema: RowSchema | None, is_flat: bool, path: PathLike
) -> None:
    if isinstance(function.kernel.base, General):
        raise InputError(
            "this gpytorch kernel cannot be exported; use an RBF, Matern or linear one."
        )
    function, bars = deepcopy((function.to(CPU), moved_to(bars, CPU)))
    scaling = function.scaling
    schema = schema or RowSchema(
        tuple(Column(f"column {k}", fill=math.nan) for k in range(len(scaling.centre)))
    )
    regression = _Regression(
        function.kernel, function.points, function.coefficients, function.intercept, bars
    )

    def answers(rows: Tensor) -> list[Tensor]:
        # Many runtimes have sines only in float32.
        turns = [angles(rows[:, each.place], each).float() for each in schema.cycles]
        waves = [wave(each).double()[:, None] for each in turns for wave in (torch.cos, torch.sin)]
        cells = torch.cat([rows, *(each.masked_fill(each.isnan(), 0) for each in waves)], dim=1)
        features = filled(cells, schema.columns)
        points = (features - scaling.centre) / scaling.lengthscales
        points = points if scaling.reach is None else reined(points, scaling.reach)
        is_valid = (features - features).sum(1, keepdim=True) == 0
        shifts, doubts = function.patches.at_once(points) if function.patches else (0, 1)
        mean, std = regression(points, doubts)
        found = [each.masked_fill(~is_valid, math.nan) for each in (mean + shifts, std)]
        return [each[:, 0] for each in found] if is_flat else found

    described = {
        "columns": [each.name for each in schema.given],
        "dates": [schema.columns[each.place].name for each in schema.dates],
    } | categories_of(schema.columns)
    inputs = {"rows": torch.ones(3, len(schema.given), **_CPU_FLOAT64)}
    write_graph(_RowGraph(answers), inputs, ["mean", "std"], described, path)


def export_sets(
    function: KernelFunction, bars: ErrorBars | None, classes: list[Any] | None, path: PathLike
) -> None:
    """With `classes`, the function gives their logits."""
    require_fourier(function)
    function, bars = deepcopy((function.to(CPU), moved_to(bars, CPU)))
    schema, spec = function.schema, function.spec
    regression = _Regression(
        spec.kernel, function.points, function.coefficients, function.intercept, bars
    )

    def answers(*population: Any) -> list[Tensor]:
        seen, _, is_valid = viewed(function, *population)
        found = [each[0].masked_fill(~is_valid, math.nan) for each in regression(spec.points(seen))]
        if classes is None:
            return found
        odds = (found[0] - found[0].max()).exp()
        return [odds / odds.sum()]

    feature_map: Any = getattr(function.feature_map, "moments", function.feature_map)
    widths = len(feature_map.centre), len(spec.view.context_centre) - spec.view.uses_size
    columns, context = column_names(None, function.names, widths)
    if schema:
        columns, context = ([each.name for each in part] for part in (schema.state, schema.context))
    inputs = {"agents": torch.ones(3, len(columns), **_CPU_FLOAT64)}
    if context:
        inputs["context"] = torch.ones(len(context), **_CPU_FLOAT64)
    if schema and schema.layout.weight:
        inputs["weights"] = torch.ones(3, **_CPU_FLOAT64)
    described = {"columns": columns, "context": context, "classes": classes}
    described |= categories_of((*schema.state, *schema.context) if schema else ())
    outputs = ["chances"] if classes else ["mean", "std"] if bars else ["mean"]
    write_graph(_SetGraph(answers), inputs, outputs, described, path)


class _Regression:
    """Means and deviations from whole kernel blocks, since a graph cannot loop over tiles."""

    def __init__(
        self,
        kernel: PairKernel,
        points: Tensor,
        coefficients: Tensor,
        intercept: float | Tensor,
        bars: ErrorBars | None,
    ) -> None:
        self._kernel, self._columns, self._bars = kernel, Columns(kernel, Pairs.of(points)), bars
        self._coefficients, self._intercept = (
            coefficients,
            torch.as_tensor(intercept, **_CPU_FLOAT64),
        )

    def __call__(self, points: Tensor, doubts: Tensor | int = 1) -> list[Tensor]:
        block = self._kernel.variance * self._columns.uncoupled(points)[0]
        fitted = block @ self._coefficients
        if (bars := self._bars) is None:
            return [self._intercept + fitted]
        known = bars.uncertainty  # On the same centres, unless an exact fit has very many rows.
        if known.points.shape[0] != block.shape[1]:
            block = (
                self._kernel.variance
                * Columns(self._kernel, Pairs.of(known.points)).uncoupled(points)[0]
            )
        explained = block @ known.explains
        prior = self._kernel.variance * self._kernel.base.diagonal(points)
        variances = (prior - (explained * explained).sum(1)).clamp_min(0) + points.new_tensor(
            bars.noise
        )
        return [
            self._intercept + fitted,
            bars.calibrated(variances.sqrt() * doubts, points, fitted),
        ]


class _RowGraph(torch.nn.Module):
    def __init__(self, answers: Callable[..., list[Tensor]]) -> None:
        super().__init__()
        self._answers = answers

    def forward(self, rows: Tensor) -> list[Tensor]:
        return self._answers(rows)


class _SetGraph(torch.nn.Module):
    def __init__(self, answers: Callable[..., list[Tensor]]) -> None:
        super().__init__()
        self._answers = answers

    def forward(
        self, agents: Tensor, context: Tensor | None = None, weights: Tensor | None = None
    ) -> list[Tensor]:
        return self._answers(agents, context, weights)
