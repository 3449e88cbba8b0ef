"""The regression on plain data: from a row of numbers to one or more targets."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import MultiOutputMixin
from sklearn.utils import Tags
from torch import Tensor

from mf_scale.config import Config
from mf_scale.data.arrays import Array, like, one_per_row, to_numpy
from mf_scale.data.labels import as_labels
from mf_scale.data.names import Names
from mf_scale.data.outliers import refuse_far_values
from mf_scale.data.row_schema import RowSchema
from mf_scale.data.targets import Targets
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.estimators.base import Regressor, RidgeModel
from mf_scale.estimators.row_input import Rows, rows_to_fit, rows_to_predict
from mf_scale.estimators.stages import fit_checkpoint
from mf_scale.kernels.description import require_describable
from mf_scale.kernels.general import General, is_gpytorch
from mf_scale.kernels.parse import parse_row_kernel
from mf_scale.kernels.stationary import RBF, Matern32, Radial
from mf_scale.model.rows import RowFunction, Scaling, row_kernel
from mf_scale.parallel.distributed import together
from mf_scale.parallel.job import Job
from mf_scale.parallel.ranks import alone
from mf_scale.ridge.error_bars import DeferredBars, ErrorBars
from mf_scale.ridge.fit import fit_targets
from mf_scale.ridge.footprint import Size
from mf_scale.ridge.pairs import LazyPairs, PairKernel, Pairs
from mf_scale.ridge.patches import can_patch, patch_bytes
from mf_scale.ridge.plan import plan_solver
from mf_scale.ridge.prepare import Regression
from mf_scale.ridge.solvers.base import Method
from mf_scale.runtime import mapped
from mf_scale.runtime.blocks import joined, spans, tile_entries
from mf_scale.runtime.devices import CPU
from mf_scale.runtime.memory import Budget, large_empty
from mf_scale.runtime.options import checked_flag, is_auto
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage import Tree
from mf_scale.storage.files import PathLike
from mf_scale.storage.records import stored, to_tree
from mf_scale.storage.trees import digest
from mf_scale.tuning.row_sample import RowSample
from mf_scale.tuning.rows import TunedRows, tune_rows, tuning_bytes

_CLEARLY_OFF = 2.0
_NYSTROM_TOLERANCE = 1e-4  # Its residual is the relative error in the fitted values.


@stored()
class FittedRows(NamedTuple):
    function: RowFunction
    bars: ErrorBars | DeferredBars
    is_flat: bool
    names: Names
    schema: RowSchema | None = None

    def to(self, device: torch.device) -> "FittedRows":
        return self._replace(function=self.function.to(device))


@dataclass(eq=False, repr=False)
class KernelRidge(MultiOutputMixin, Regressor, RidgeModel):
    """Kernel ridge regression, which solves (K + n ridge I) alpha = y. Other options are `MFFQI`'s.

    Args:
        kernel: any gpytorch kernel, or a dict such as {"name": "rbf", "lengthscale": 2}. It acts on
            the raw columns. With None or a name alone, a lengthscale is tuned for each column.
        ridge: lambda, or "auto" to tune it. scikit-learn's alpha is n times this.
        fit_intercept: subtract the targets' mean first, and add it to the predictions.
        calibrate: scale the error bars to the errors on left-out rows. "auto" does so unless both
            the lengthscales and the ridge are given, which define a Gaussian process exactly.
        local: refine a fit on centres by exact fits among neighbouring rows, if that lowers the
            left-out errors. "auto" tries that unless `kernel`, `solver`, `centers` or `groups` is given.
        tol: the solver's relative residual; "auto" is 1e-6, or 1e-4 for "nystrom". That then also
            stops once its error adds under 1% to the variance which noise gives the fit.

    Attributes:
        settings_: the options with every choice filled in, which skip the tuning.

    Example:
        >>> X = np.linspace(0, 3, 40)[:, None]
        >>> mf.KernelRidge().fit(X, X[:, 0] ** 2).predict([[1.5], [2.0]]).round(2)
        array([2.25, 4.  ])
    """

    _kind, _record = "KernelRidge", FittedRows

    kernel: Any = None
    ridge: float | str = "auto"
    fit_intercept: bool = True
    solver: str = "auto"
    _: KW_ONLY
    centers: int | str = "auto"
    calibrate: bool | str = "auto"
    local: bool | str = "auto"
    outliers: str = "refuse"
    tol: float | str = "auto"
    backend: str = "auto"
    device: str | torch.device = "auto"
    dtype: Any = "auto"
    memory: float | str = "auto"
    seed: int = 0
    progress: bool = False

    @explaining_exhaustion()
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        checkpoint: PathLike | None = None,
        distributed: bool = False,
    ) -> Self:
        """Learn (n,) or (n, c) targets from (n, d) rows. A row of weight 2 counts as two rows.

        Cells may be missing, and a DataFrame may hold text, categories and dates.

        `groups` has a label for each row, such as its patient. Tuning and error bars then hold whole
        groups out, so that they suit new groups.

        Finished work goes to the folder `checkpoint`, from which the same call resumes. With
        `distributed` or a checkpoint, all ranks of a process group make the call and share the work.

        Returns:
            This model.
        """
        with together() if distributed or checkpoint is not None else alone():
            config = Config.parse(self._options())
            checked_flag("fit_intercept", self.fit_intercept)
            checked_flag("calibrate", is_auto(self.calibrate) or self.calibrate)
            checked_flag("local", is_auto(self.local) or self.local)
            if y is None:
                raise InputError("KernelRidge requires y to be passed, but the target y is None.")
            self.__dict__.pop("fitted_", None)  # The checks below record the new columns.
            rows = rows_to_fit(self, X)
            if is_gpytorch(self.kernel) and not isinstance(rows.features, np.ndarray):
                raise InputError(
                    "a gpytorch kernel acts on the raw columns, but X has text, dates or missing "
                    "cells; give numbers, or leave the kernel out."
                )
            targets = Targets.of(y, sample_weight, len(rows.cells), "row")
            if not config.keeps_outliers:
                targets.screen("row {}".format)
            groups = None if groups is None else self._group_numbers(groups, rows, targets)
            identity = partial(_fingerprint, rows, targets, groups)
            with Job.open(identity, checkpoint, self.progress) as job:
                self._fit(rows, targets, groups, config, job)
        return self

    def _group_numbers(self, groups: Any, rows: Rows, targets: Targets) -> np.ndarray:
        import pandas as pd  # It is slow to load.

        labels = one_per_row("groups", as_labels("groups", groups), len(rows.cells), "row")
        numbers, names = pd.factorize(labels[targets.rows])
        if numbers.min() < 0:
            row = targets.rows_at(numbers.argmin())
            raise InputError(f"groups[{row}] is missing; fill it in or drop that row.")
        if len(names) < 2:
            raise InputError("groups has only one label, so none can be held out; leave it out.")
        if self.local and not is_auto(self.local):
            raise InputError(
                "local fits would lean on a row's own group; leave local or groups out."
            )
        return numbers

    def _fit(
        self, given: Rows, targets: Targets, groups: np.ndarray | None, config: Config, job: Job
    ) -> None:
        rows = given.features
        budget, (count, columns), width = config.budget, targets.values.shape, rows.shape[1]
        sample = RowSample.draw(rows, targets, groups, config.seed, budget.device)
        kernel = parse_row_kernel(self.kernel, sample.rows, Matern32)
        if not (isinstance(kernel, Radial) or config.keeps_outliers):
            # To a radial kernel, a far row is merely unlike all others.
            used = rows if count == len(rows) else mapped.gather(rows, targets.rows)
            refuse_far_values(used, "value", lambda row, k: f"X[{targets.rows[row]}, {k}]")
        kernels = [kernel, RBF()] if self.kernel is None else [kernel]
        is_given = kernel.lengthscale is not None and config.ridge is not None
        is_open = self.kernel is None and is_auto(self.solver) and is_auto(self.centers)
        is_open = is_open and groups is None
        is_local = bool(is_open if is_auto(self.local) else self.local) and can_patch(count, width)
        size = Size(
            count,
            width,
            targets=columns,
            setup=0 if is_given else tuning_bytes(count, width),
            besides=patch_bytes(count, width, columns) if is_local else 0,
            lazily=columns + (sample.specimens is not None) + 4 * (targets.weights is not None),
        )
        plan = plan_solver(config.solver, size, job.ranks.size)
        checkpoint = fit_checkpoint(config, job)

        tune = partial(tune_rows, sample, kernels, config.ridge, self.fit_intercept, config.seed)
        with job.stage("tune"):
            tuned = job.recall(checkpoint, "setting", TunedRows)
            tuned = tuned or job.share(checkpoint, "setting", TunedRows, tune)
        kernel = tuned.kernel or kernel
        if plan.method is Method.NYSTROM and is_auto(self.tol):
            options = replace(plan.options, tolerance=_NYSTROM_TOLERANCE, stops_at_noise=True)
            plan = replace(plan, options=options)
        scaling = Scaling.of(kernel, sample.rows, sample.weights, self.fit_intercept)
        lazy = LazyPairs.of(partial(_scaled, rows, targets, scaling), count, budget.device)
        # A CPU scales rows far faster than it multiplies them, but a GPU would wait for each copy.
        is_held = budget.device != CPU and plan.can_hold(8 * count * width, size)
        values, weights = targets.on(budget.device)
        regression = Regression(
            row_kernel(kernel),
            lazy.take(slice(0, None)) if is_held else lazy,
            tuned.ridge,
            self.fit_intercept,
            config.seed,
            weights,
        )
        calibrates = not is_given if is_auto(self.calibrate) else bool(self.calibrate)
        ridge, fit = fit_targets(
            regression, values, plan, job, checkpoint, sample.specimens, calibrates, is_local
        )

        fitted = ridge.solver.support.points, fit.coefficients, fit.intercepts
        function = RowFunction(regression.kernel, scaling, *fitted, fit.patches)
        self._keep(FittedRows(function, fit.bars, targets.is_flat, given.names, given.schema))
        # Some gpytorch kernels draw their parameters at first use, so the copy that was used is kept.
        used = kernel.module if isinstance(kernel, General) else self.kernel
        chosen = {
            "kernel": deepcopy(used) if is_gpytorch(used) else kernel.to_tree(),
            "ridge": tuned.ridge,
            "calibrate": calibrates,
            "local": fit.patches is not None,
        }
        self.settings_ = config.given | chosen
        if is_gpytorch(self.kernel):
            chosen["kernel"] = f"gpytorch's {type(self.kernel).__name__}"
        data = {"rows": count, "columns": width, "targets": columns}
        sections = {"data": data, "model": chosen, "why": tuned.why, "engine": ridge.report()}
        self._report(sections, job, ridge.warnings())

    @explaining_exhaustion()
    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Predict the targets of (m, d) rows.

        Returns:
            The predictions, and with `return_std` the standard deviation of a new target about each.
        """
        function, _, is_flat, names, schema = self._ready()
        rows, bars = rows_to_predict(self, X, schema, names), self._bars() if return_std else None
        blocks = zip(*(function.with_bars(each, bars) for each in self._points(rows)), strict=True)
        answers = tuple(like(each[:, 0] if is_flat else each, X) for each in map(joined, blocks))
        return (answers[0], answers[1]) if return_std else answers[0]

    def export(self, path: PathLike) -> None:
        """Write the model and its error bars as an ONNX graph, which runs without torch."""
        from mf_scale.model.graphs import export_rows  # It needs packages that are optional.

        function, _, is_flat, _, schema = self._ready()
        export_rows(function, self._bars(), schema, is_flat, path)

    def save(self, path: PathLike) -> None:
        """Write the fitted model to `path`. A gpytorch kernel of your own class is refused."""
        self._require_fitted()
        if isinstance(kernel := self.fitted_.function.kernel.base, General):
            require_describable(kernel, self.fitted_.function.points[:16].cpu())
        super().save(path)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def _bars(self) -> ErrorBars:
        function, bars = self.fitted_[:2]
        support = Pairs.of(function.points)
        bars = bars.ready(function.kernel, support, function.coefficients, self.memory)
        if self.settings_["calibrate"]:
            return bars
        if (logs := bars.amplitudes.log()).abs().max() > np.log(_CLEARLY_OFF):
            warn(
                f"The errors on left-out rows are {logs[logs.abs().argmax()].exp():.2g} times those "
                "that the given kernel and ridge imply; pass calibrate=True for error bars that hold.",
                DataWarning,
            )
        return replace(bars, amplitudes=torch.ones_like(bars.amplitudes))

    def _points(self, rows: np.ndarray) -> Iterator[Tensor]:
        scaling = self.fitted_.function.scaling
        block = Budget.for_blocks(self.memory, scaling.centre.device).block_rows(16 * rows.shape[1])
        return (scaling(mapped.read(rows, span)) for span in spans(len(rows), block))

    def _keep(self, fitted: FittedRows) -> None:
        columns = fitted.schema.given if fitted.schema else fitted.function.scaling.centre
        self.fitted_, self.n_features_in_ = fitted, len(columns)
        self.__dict__.pop("feature_names_in_", None)
        if fitted.names:
            self.feature_names_in_ = np.array(fitted.names, dtype=object)

    def _saved_kernel(self, function: Tree) -> PairKernel:
        return row_kernel(parse_row_kernel(self.settings_["kernel"], function["points"], Matern32))


def _scaled(rows: np.ndarray, targets: Targets, scaling: Scaling, places: Tensor | slice) -> Tensor:
    """The kernel's input for some of the rows that have a weight."""
    device = scaling.centre.device
    chosen = range(len(targets.values))[places] if isinstance(places, slice) else to_numpy(places)
    points = large_empty((len(chosen), rows.shape[1]), torch.float64, device)
    for span in spans(len(chosen), tile_entries(device) // 4 // rows.shape[1] + 1):
        own = chosen[span]
        which = slice(own.start, own.stop, own.step) if isinstance(own, range) else own
        points[span] = scaling(mapped.read(rows, targets.rows_at(which)))
    return points


def _fingerprint(rows: Rows, targets: Targets, groups: np.ndarray | None) -> Tree:
    is_plain = rows.features is rows.cells
    described = {"X": rows.cells} | ({} if is_plain else {"found": to_tree(rows.features.found)})
    described |= {} if groups is None else {"groups": groups}
    return targets.fingerprint() | {"the data's rows": digest(described)}
