"""How users name a kernel: by name, by a dict, or with a gpytorch object."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mf_scale.errors import InputError
from mf_scale.kernels.base import Kernel, Linear, ReLU
from mf_scale.kernels.stationary import RBF, Matern12, Matern32, Matern52, Multiscale
from mf_scale.runtime.options import one_of, positive_number

_MATERNS = Matern12, Matern32, Matern52
INNER_KERNELS = Multiscale, RBF, *_MATERNS, ReLU
OUTER_KERNELS = Linear, RBF, *_MATERNS


def parse_kernel(
    argument: str, given: Any, choices: Sequence[type[Kernel]], default: type[Kernel]
) -> Kernel:
    """The kernel that the option `argument` describes; "auto" stands for `default`."""
    if isinstance(given, str):
        given = {"name": given}
    elif not isinstance(given, Mapping):
        given = _describe_gpytorch(argument, given)
    if unknown := given.keys() - {"name", "lengthscale", "variance"}:
        raise InputError(
            f"{argument} has the key {unknown.pop()!r}; use name, lengthscale, variance."
        )
    named: dict[str, type[Kernel]] = {"auto": default, "matern": Matern32}
    named |= {kind.name: kind for kind in choices}
    kind = named[one_of(argument, given.get("name"), named)]
    kernel = kind(variance=positive_number(f"{argument}'s variance", given.get("variance", 1.0)))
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
