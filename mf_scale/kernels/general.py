"""Any gpytorch kernel, such as a sum, a product or a user's own class."""

import math
import operator
import sys
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mf_scale.errors import InputError
from mf_scale.kernels.base import KERNELS, Kernel, Linear
from mf_scale.kernels.stationary import RBF
from mf_scale.runtime.blocks import joined
from mf_scale.runtime.text import on_one_line

_TILE = 512  # With more rows on both sides, gpytorch's KeOps kernels would compile.
_COMBINATIONS = {"AdditiveKernel": operator.add, "ProductKernel": operator.mul}
_SIMPLE = "RBFKernel", "MaternKernel", "LinearKernel"
_OTHERS = "ScaleKernel", "RQKernel", "PeriodicKernel", "PolynomialKernel", "ConstantKernel"


@dataclass(frozen=True)
class General(Kernel):
    """`module` is a float64 copy of the user's kernel, which acts on the raw columns."""

    module: Any = field(kw_only=True)

    def matrix(self, x: Tensor, y: Tensor) -> Tensor:
        return joined([self._tile(rows, y) for rows in x.split(_TILE)])

    @torch.no_grad()
    def _tile(self, x: Tensor, y: Tensor) -> Tensor:
        # For equal arguments, gpytorch may multiply two kernels only approximately.
        left = torch.cat([x, x[:1]]) if len(x) == len(y) else x
        return self.module.to(x.device)(left, y).to_dense()[: len(x)].contiguous()

    def diagonal(self, x: Tensor) -> Tensor:
        # Not every kernel honours gpytorch's `diag` argument.
        return joined([self._tile(rows, rows).diagonal() for rows in x.split(_TILE // 8)])

    @property
    def has_formula(self) -> bool:
        return all(
            builtin_name(each) in (*_COMBINATIONS, *_SIMPLE, *_OTHERS)
            and (
                each.active_dims is None or len(each.active_dims.unique()) == len(each.active_dims)
            )
            for each in filter(is_gpytorch, self.module.modules())
        )

    def formula(self, x: Any, y: Any) -> Any:
        return _formula(self.module, x, y, _active(self.module, np.arange(x.ndim)))


def is_gpytorch(kernel: Any) -> bool:
    # It is slow to import, and whoever holds one of its kernels has loaded it already.
    gpytorch = sys.modules.get("gpytorch")
    return gpytorch is not None and isinstance(kernel, gpytorch.kernels.Kernel)


def builtin_name(module: Any) -> str | None:
    """The name of its class, unless that is a subclass, which may compute something else."""
    return type(module).__name__ if type(module).__module__.startswith("gpytorch.") else None


def from_gpytorch(module: Any, sample: Tensor) -> Kernel:
    """The library's own kernel if one is the same, as that is faster. `sample` holds some rows."""
    kernel = General(module=deepcopy(module).double().eval())
    if any(getattr(each, "grid_is_dynamic", False) for each in module.modules()):
        raise InputError("kernel moves its grid at each call; give it grid_bounds.")
    try:
        shape = tuple(kernel.module.to(sample.device)(sample[:1], sample[:2]).to_dense().shape)
    except (RuntimeError, IndexError, ValueError) as error:
        raise InputError(
            f"kernel fails on rows of {sample.shape[1]} columns ({on_one_line(error)}); check its "
            "ard_num_dims and active_dims."
        ) from error
    if shape != (1, len(sample[:2])):
        raise InputError("kernel has a batch shape or several outputs; give a plain one.")
    if (own := own_kernel(kernel.module)) is None:
        return kernel
    # A column that is named twice counts twice in the distance.
    rates, active = np.zeros(sample.shape[1]), _active(kernel.module, np.arange(sample.shape[1]))
    np.hypot.at(rates, active, 1 / own.lengthscales(len(active), "kernel"))
    with np.errstate(divide="ignore"):
        return own.with_lengthscale(1 / rates)


def own_kernel(module: Any) -> Kernel | None:
    """The library's class for the module, if it has one. This ignores `active_dims`."""
    name = builtin_name(module)
    if name == "ScaleKernel" and (base := own_kernel(module.base_kernel)):
        return replace(base, variance=base.variance * module.outputscale.item())
    if name == "LinearKernel":
        return Linear().with_lengthscale(module.variance.double().rsqrt().tolist())
    if name in _SIMPLE:
        kind = KERNELS[f"matern{int(2 * module.nu)}2"] if name == "MaternKernel" else RBF
        return kind().with_lengthscale(module.lengthscale.tolist())
    return None


def _active(module: Any, columns: np.ndarray) -> np.ndarray:
    return columns if module.active_dims is None else columns[module.active_dims.tolist()]


def _formula(module: Any, x: Any, y: Any, columns: np.ndarray) -> Any:
    """The module's KeOps formula on those columns of x and y, which are padded with zeros."""

    def factors(values: Any) -> list[float]:
        own, result = np.ravel(torch.as_tensor(values).tolist()), np.zeros(x.ndim)
        result[columns[: len(own)] if len(own) > 1 else columns] = own
        return result.tolist()

    name = builtin_name(module)
    if name in _COMBINATIONS:
        terms = (_formula(each, x, y, _active(each, columns)) for each in module.kernels)
        return reduce(_COMBINATIONS[name], terms)
    if name == "ScaleKernel":
        return _formula(module.base_kernel, x, y, columns) * module.outputscale.item()
    if own := own_kernel(module):
        scales = factors(1 / np.array(own.lengthscale))
        return own.formula(x * scales, y * scales)
    if name == "RQKernel":
        squared, alpha = ((x - y) * factors(1 / module.lengthscale)).sqnorm2(), module.alpha.item()
        return ((1 + squared * (0.5 / alpha)).log() * -alpha).exp()
    if name == "PeriodicKernel":
        sines = ((x - y) * factors(math.pi / module.period_length)).sin()
        return (sines.square() * factors(-2 / module.lengthscale)).sum(-1).exp()
    if name == "PolynomialKernel":
        return (((x * factors(1.0)) | y) + module.offset.item()) ** int(module.power)
    return ((x * factors(0.0)) | y) + module.constant.item()
