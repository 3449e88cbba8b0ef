"""How users name a kernel: by name, by a dict, or with a gpytorch object."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mf_scale.errors import InputError
from mf_scale.runtime.options import one_of, positive_number

MATERN_NU = {"matern12": 0.5, "matern32": 1.5, "matern52": 2.5}
INNER_NAMES = ("multiscale", "rbf", *MATERN_NU, "relu")
OUTER_NAMES = ("linear", "rbf", *MATERN_NU)


@dataclass(frozen=True)
class Kernel:
    """variance * k(x / lengthscale, x' / lengthscale). Without a lengthscale, the data decides."""

    name: str
    lengthscale: tuple[float, ...] | None = None
    variance: float = 1.0

    def with_lengthscale(self, lengthscale: Any) -> "Kernel":
        return replace(self, lengthscale=tuple(np.ravel(lengthscale).tolist()))

    def lengthscales(self, width: int, argument: str) -> np.ndarray:
        """One lengthscale for each of `width` input columns."""
        assert self.lengthscale is not None
        if len(self.lengthscale) not in (1, width):
            raise InputError(
                f"{argument} has {len(self.lengthscale)} lengthscales, but its input has {width} "
                "columns; give one for all, or one for each."
            )
        return np.broadcast_to(self.lengthscale, width).astype(np.float64)

    def to_dict(self) -> dict[str, Any]:
        lengthscale = None if self.lengthscale is None else list(self.lengthscale)
        return {"name": self.name, "lengthscale": lengthscale, "variance": self.variance}


def parse_kernel(argument: str, given: Any, names: tuple[str, ...], default: str) -> Kernel:
    """The kernel that the option `argument` describes; "auto" stands for `default`."""
    if isinstance(given, str):
        given = {"name": given}
    elif not isinstance(given, Mapping):
        given = _describe_gpytorch(argument, given)
    if unknown := given.keys() - {"name", "lengthscale", "variance"}:
        raise InputError(
            f"{argument} has the key {unknown.pop()!r}; use name, lengthscale, variance."
        )
    name = one_of(argument, given.get("name"), ("auto", "matern", *names))
    kernel = Kernel(
        {"auto": default, "matern": "matern32"}.get(name, name),
        variance=positive_number(f"{argument}'s variance", given.get("variance", 1.0)),
    )
    if given.get("lengthscale") is None:
        return kernel
    lengths = np.ravel(given["lengthscale"]).tolist()
    return kernel.with_lengthscale(
        [positive_number(f"{argument}'s lengthscale", x) for x in lengths]
    )


def _describe_gpytorch(argument: str, kernel: Any) -> dict[str, Any]:
    # Never imported here: it is slow, and whoever holds one of its kernels has loaded it already.
    gpytorch = sys.modules.get("gpytorch")
    if gpytorch is None or not isinstance(kernel, gpytorch.kernels.Kernel):
        raise InputError(f"{argument} is {kernel!r}; give a name, a dict or a gpytorch kernel.")
    if kernel.active_dims is not None or len(kernel.batch_shape):
        raise InputError(
            f"{argument} has active_dims or a batch shape; select the columns in the data, and "
            "give one unbatched kernel."
        )
    # Exact types, because a subclass may compute something else.
    kind, kinds = type(kernel), gpytorch.kernels
    if kind is kinds.ScaleKernel:
        base = _describe_gpytorch(argument, kernel.base_kernel)
        return base | {"variance": base.get("variance", 1.0) * kernel.outputscale.item()}
    if kind is kinds.LinearKernel:
        return {"name": "linear", "lengthscale": kernel.variance.double().rsqrt().tolist()}
    if kind in (kinds.RBFKernel, kinds.keops.RBFKernel):
        return {"name": "rbf", "lengthscale": kernel.lengthscale.tolist()}
    if kind in (kinds.MaternKernel, kinds.keops.MaternKernel):
        return {"name": f"matern{int(2 * kernel.nu)}2", "lengthscale": kernel.lengthscale.tolist()}
    raise InputError(
        f"{argument} is a {kind.__name__}; of gpytorch's kernels use RBFKernel, MaternKernel or "
        "LinearKernel, bare or in a ScaleKernel."
    )
