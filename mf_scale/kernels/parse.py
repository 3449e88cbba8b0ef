"""How users name a kernel: by name, by a dict, or with a gpytorch object."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from mf_scale.errors import InputError
from mf_scale.kernels.base import Kernel, Linear, ReLU
from mf_scale.kernels.general import from_gpytorch, is_gpytorch, own_kernel
from mf_scale.kernels.stationary import RBF, Matern12, Matern32, Matern52, Multiscale, Radial
from mf_scale.runtime.options import one_of, positive_number, whole_number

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
    keys = ["name", "lengthscale", "variance", *(["focus"] if argument == "inner" else [])]
    if unknown := given.keys() - keys:
        raise InputError(f"{argument} has the key {unknown.pop()!r}; use {', '.join(keys)}.")
    named: dict[str, type[Kernel]] = {"auto": default, "matern": Matern32}
    named |= {kind.name: kind for kind in choices}
    kind = named[one_of(argument, given.get("name"), named)]
    kernel = kind(variance=positive_number(f"{argument}'s variance", given.get("variance", 1.0)))
    if given.get("focus") is not None:
        listed = np.ravel(given["focus"]).tolist()
        columns = {whole_number("a column of inner's focus", each, least=0) for each in listed}
        kernel = replace(kernel, focus=tuple(sorted(columns)))
    if given.get("lengthscale") is None:
        return kernel
    lengths = np.ravel(given["lengthscale"]).tolist()
    return kernel.with_lengthscale(
        [positive_number(f"{argument}'s lengthscale", x) for x in lengths]
    )


def parse_row_kernel(given: Any, sample: Tensor, default: type[Kernel]) -> Kernel:
    """The option `kernel`, for rows like `sample`. Only a radial one may lack its lengthscale."""
    if is_gpytorch(given):
        kernel = from_gpytorch(given, sample)
    else:
        kernel = parse_kernel("kernel", "auto" if given is None else given, OUTER_KERNELS, default)
    if kernel.lengthscale is None and isinstance(kernel, Radial):
        return kernel
    whole = kernel.with_lengthscale(kernel.lengthscale or 1.0)
    return whole.with_lengthscale(whole.lengthscales(sample.shape[1], "kernel"))


def _describe_gpytorch(argument: str, module: Any) -> dict[str, Any]:
    if not is_gpytorch(module):
        raise InputError(f"{argument} is {module!r}; give a name, a dict or a gpytorch kernel.")
    if module.active_dims is not None or len(module.batch_shape):
        raise InputError(
            f"{argument} has active_dims or a batch shape; select the columns in the data, and "
            "give one unbatched kernel."
        )
    if (kernel := own_kernel(module)) is None:
        raise InputError(
            f"{argument} is a {type(getattr(module, 'base_kernel', module)).__name__}; of gpytorch's "
            "kernels use RBFKernel, MaternKernel or LinearKernel, bare or in a ScaleKernel."
        )
    return kernel.to_tree()
