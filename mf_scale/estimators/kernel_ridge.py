"""The regression on plain data: from a row of numbers to one or more targets."""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.base import MultiOutputMixin
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data
from torch import Tensor

from mf_scale.config import Config
from mf_scale.data.arrays import Array, as_numbers, like, require_finite, require_plain, to_numpy
from mf_scale.data.names import Names, are_default, names_of, without_index
from mf_scale.data.outliers import refuse_far_values
from mf_scale.data.targets import Targets
from mf_scale.errors import DataWarning, InputError, warn
from mf_scale.estimators.base import Regressor, RidgeModel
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
from mf_scale.storage.records import stored
from mf_scale.storage.trees import digest
from mf_scale.tuning.rows import RowSample, TunedRows, tune_rows, tuning_bytes

_CLEARLY_OFF = 2.0
_NYSTROM_TOLERANCE = 1e-4  # Its residual is the relative error in the fitted values.


@stored()
class FittedRows(NamedTuple):
    function: RowFunction
    bars: ErrorBars | DeferredBars
    is_flat: bool
    names: Names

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
        checkpoint: PathLike | None = None,
        distributed: bool = False,
    ) -> Self:
        """Learn (n,) or (n, c) targets from (n, d) rows. A row of weight 2 counts as two rows.

        Finished work goes to the folder `checkpoint`, from which the same call resumes. With
        `distributed` or a checkpoint, all ranks of a process group make the call and share the work.

        Returns:
            This model.
        """
        with together() if distributed or checkpoint is not None else alone():
            config = Config.parse(self._options())
            checked_flag("fit_intercept", self.fit_intercept)
            checked_flag("calibrate", is_auto(self.calibrate) or self.calibrate)
            if y is None:
                raise InputError("KernelRidge requires y to be passed, but the target y is None.")
            self.__dict__.pop("fitted_", None)  # The checks below record the new columns.
            rows = self._checked(X, reset=True)
            targets = Targets.of(y, sample_weight, len(rows), "row")
            if not config.keeps_outliers:
                targets.screen("row {}".format)
            with Job.open(partial(_fingerprint, rows, targets), checkpoint, self.progress) as job:
                self._fit(rows, targets, config, job)
        return self

    def _fit(self, rows: np.ndarray, targets: Targets, config: Config, job: Job) -> None:
        budget, (count, columns), width = config.budget, targets.values.shape, rows.shape[1]
        sample = RowSample.draw(rows, targets, config.seed, budget.device)
        kernel = parse_row_kernel(self.kernel, sample.rows, Matern32)
        if not (isinstance(kernel, Radial) or config.keeps_outliers):
            # To a radial kernel, a far row is merely unlike all others.
            used = rows if count == len(rows) else mapped.gather(rows, targets.rows)
            refuse_far_values(used, "value", lambda row, k: f"X[{targets.rows[row]}, {k}]")
        kernels = [kernel, RBF()] if self.kernel is None else [kernel]
        is_given = kernel.lengthscale is not None and config.ridge is not None
        size = Size(
            count,
            width,
            targets=columns,
            setup=0 if is_given else tuning_bytes(count, width),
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
        ridge, fit = fit_targets(regression, values, plan, job, checkpoint, sample.specimens)

        fitted = ridge.solver.support.points, fit.coefficients, fit.intercepts
        function = RowFunction(regression.kernel, scaling, *fitted, ridge.backend_for_predictions)
        names = getattr(self, "feature_names_in_", None)
        self._keep(
            FittedRows(function, fit.bars, targets.is_flat, None if names is None else tuple(names))
        )
        # Some gpytorch kernels draw their parameters at first use, so the copy that was used is kept.
        used = kernel.module if isinstance(kernel, General) else self.kernel
        chosen = {
            "kernel": deepcopy(used) if is_gpytorch(used) else kernel.to_tree(),
            "ridge": tuned.ridge,
            "calibrate": not is_given if is_auto(self.calibrate) else bool(self.calibrate),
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
        function, bars, is_flat, _ = self._ready()
        rows = self._checked(X, reset=False)
        results = [joined([function.mean_at(each) for each in self._points(rows)])]
        if return_std:
            bars = bars.ready(
                function.kernel, Pairs.of(function.points), function.coefficients, self.memory
            )
            deviations = joined([bars.at(Pairs.of(each)) for each in self._points(rows)])
            results.append(torch.outer(deviations, self._amplitudes(bars)))
        mean, *rest = (like(each[:, 0] if is_flat else each, X) for each in results)
        return (mean, rest[0]) if rest else mean

    def save(self, path: PathLike) -> None:
        """Write the fitted model to `path`. A gpytorch kernel of your own class is refused."""
        self._require_fitted()
        if isinstance(kernel := self.fitted_.function.kernel.base, General):
            require_describable(kernel, self.fitted_.function.points[:16].cpu())
        super().save(path)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _amplitudes(self, bars: ErrorBars) -> Tensor:
        if self.settings_["calibrate"]:
            return bars.amplitudes
        if (logs := bars.amplitudes.log()).abs().max() > np.log(_CLEARLY_OFF):
            warn(
                f"The errors on left-out rows are {logs[logs.abs().argmax()].exp():.2g} times those "
                "that the given kernel and ridge imply; pass calibrate=True for error bars that hold.",
                DataWarning,
            )
        return torch.ones_like(bars.amplitudes)

    def _points(self, rows: np.ndarray) -> Iterator[Tensor]:
        scaling = self.fitted_.function.scaling
        block = Budget.for_blocks(self.memory, scaling.centre.device).block_rows(16 * rows.shape[1])
        return (scaling(mapped.read(rows, span)) for span in spans(len(rows), block))

    def _checked(self, X: Any, reset: bool) -> np.ndarray:
        """Without a copy of a memory map. A DataFrame's columns are matched by name."""
        names = None if reset else self.fitted_.names
        X = without_index(X, names)
        if hasattr(X, "iloc") and (names or (reset and not are_default(names_of(X) or ()))):
            X = X.rename(columns=str)  # scikit-learn ignores names that are numbers.
        if names and set(names) <= set(names_of(X) or ()):
            X = X[list(names)]
        require_plain("X", X)
        if issparse(X):
            budget = Budget.parse(self.memory, CPU)
            budget.require(8 * math.prod(X.shape), "X as a dense array", "use fewer columns")
        given = to_numpy(as_numbers("X", X)) if isinstance(X, Tensor) or issparse(X) else X
        try:
            rows = validate_data(self, given, reset=reset, ensure_all_finite=False)
        except (ValueError, np.exceptions.DTypePromotionError) as error:
            raise InputError(
                f"{error} Give X as numbers: each category as a 0/1 column, and each date in days."
            ) from None
        require_finite("X", as_numbers("X", rows))
        return rows

    def _keep(self, fitted: FittedRows) -> None:
        self.fitted_, self.n_features_in_ = fitted, len(fitted.function.scaling.centre)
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


def _fingerprint(rows: np.ndarray, targets: Targets) -> Tree:
    return targets.fingerprint() | {"the data's rows": digest({"X": rows})}
