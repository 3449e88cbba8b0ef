"""How users name a kernel: by name, by a dict, or with a gpytorch object."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mf_scale.errors import InputError
from mf_scale.kernels.base import Focus, Kernel, Linear, ReLU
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
    keys = "name", "lengthscale", "variance", *(("columns", "share") if argument == "inner" else ())
    if unknown := given.keys() - keys:
        raise InputError(f"{argument} has the key {unknown.pop()!r}; use {', '.join(keys)}.")
    named: dict[str, type[Kernel]] = {"auto": default, "matern": Matern32}
    named |= {kind.name: kind for kind in choices}
    kind = named[one_of(argument, given.get("name"), named)]
    variance = positive_number(f"{argument}'s variance", given.get("variance", 1.0))
    kernel = kind(variance=variance, focus=_focus(given))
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


def _focus(given: Mapping[str, Any]) -> Focus | None:
    if not given.keys() & {"columns", "share"}:
        return None
    listed = np.ravel(given.get("columns", [])).tolist()
    columns = sorted({whole_number("a column of inner", each, least=0) for each in listed})
    if (share := positive_number("inner's share", given.get("share", 1.0))) > 1 or not columns:
        raise InputError("inner needs the numbers of some columns, and a share of at most 1.")
    return Focus(tuple(columns), share)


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
