"""A gpytorch kernel as plain values, so that it can be saved without pickle."""

from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor

from mf_scale.errors import InputError
from mf_scale.kernels.general import General, builtin_name, is_gpytorch
from mf_scale.storage import Tree


def describe(module: Any) -> Tree:
    """Parameters are given after their constraints, so that the constraints need not be saved."""
    names = dict.fromkeys([*signature(type(module)).parameters, "ard_num_dims"])
    arguments = {name: getattr(module, name, None) for name in names}
    parameters = {
        name: _constraint(module, name, "transform")(raw.detach().double()).cpu()
        for name, raw in module.named_parameters(recurse=False)
    }
    return {
        "class": builtin_name(module) or f"{type(module).__module__}.{type(module).__name__}",
        "numbers": {
            name: value for name, value in arguments.items() if isinstance(value, int | float)
        },
        "named": {name: describe(value) for name, value in arguments.items() if is_gpytorch(value)},
        "terms": [describe(each) for each in arguments.get("kernels") or ()],
        "parameters": parameters,
        "buffers": {name: value.cpu() for name, value in module.named_buffers(recurse=False)},
    }


def rebuild(tree: Tree) -> Any:
    import gpytorch

    kind = getattr(gpytorch.kernels, tree["class"], None)
    if not (isinstance(kind, type) and issubclass(kind, gpytorch.kernels.Kernel)):
        raise InputError(f"gpytorch has no kernel {tree['class']}; check which release you have.")
    # A required argument that is no attribute gives the size of a parameter, which is replaced below.
    arguments: dict[str, Any] = {
        name: 1
        for name, each in signature(kind).parameters.items()
        if each.default is Parameter.empty and each.kind is Parameter.POSITIONAL_OR_KEYWORD
    }
    arguments |= tree["numbers"] | {name: rebuild(each) for name, each in tree["named"].items()}
    with torch.random.fork_rng(devices=[]):  # Some kernels draw their first parameters.
        module = kind(*map(rebuild, tree["terms"]), **arguments).double().eval()
    for name, value in tree["parameters"].items():
        getattr(module, name).data = _constraint(module, name, "inverse_transform")(value)
    for name, value in tree["buffers"].items():
        module.register_buffer(name, value)
    return module


def require_describable(kernel: General, points: Tensor) -> None:
    """Raise unless the description gives the same kernel back."""
    try:
        again = General(module=rebuild(describe(kernel.module))).matrix(points, points)
        torch.testing.assert_close(again, kernel.matrix(points, points), rtol=1e-6, atol=1e-9)
    except Exception as error:  # It runs constructors that the library does not know.
        raise InputError(
            "this model's kernel cannot be saved, as it cannot be built again from class names and "
            "numbers; avoid your own classes, grids and inducing points, or keep the code that fits it."
        ) from error


def _constraint(module: Any, name: str, direction: str) -> Any:
    return getattr(module.constraint_for_parameter_name(name), direction, torch.clone)
