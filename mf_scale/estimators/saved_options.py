"""Options as JSON values and tensors that mean the same, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mf_scale.config import parse_kernels
from mf_scale.data.arrays import as_numbers, to_numpy
from mf_scale.data.labels import plain_action
from mf_scale.data.spaces import describe_space, rebuild_space
from mf_scale.kernels.description import describe, rebuild
from mf_scale.kernels.general import is_gpytorch
from mf_scale.kernels.parse import OUTER_KERNELS, parse_kernel
from mf_scale.kernels.stationary import RBF
from mf_scale.runtime.devices import dtype_name
from mf_scale.storage import Tree

_BY_LABEL = "costs", "eligible", "class_weight"


def options_to_tree(given: Mapping[str, Any]) -> Tree:
    def plain(name: str, value: Any) -> Any:
        if value is None or isinstance(value, str):
            return value
        if name in ("inner", "outer"):
            _, inner, outer = parse_kernels(given)
            return (inner if name == "inner" else outer).to_tree()
        if name == "kernel":
            return (
                describe(value)
                if is_gpytorch(value)
                else parse_kernel(name, value, OUTER_KERNELS, RBF).to_tree()
            )
        if name == "action_space":
            return describe_space(value)
        if name in _BY_LABEL:  # JSON's keys are text, and labels need not be.
            return [
                [np.asarray(plain_action(k)).item(), each if isinstance(each, str) else float(each)]
                for k, each in value.items()
            ]
        if name == "dtype":
            return dtype_name(value)
        if name == "device":
            return str(torch.device(value))
        if name == "q_bounds":
            return [None if end is None or np.isinf(end) else float(end) for end in value]
        array = to_numpy(as_numbers(name, value))
        return array.item() if array.ndim == 0 else torch.from_numpy(array.astype(np.float64))

    return {name: plain(name, value) for name, value in given.items()}


def options_from_tree(tree: Tree) -> dict[str, Any]:
    options = {k: v.numpy() if isinstance(v, torch.Tensor) else v for k, v in tree.items()}
    if isinstance(options.get("q_bounds"), list):
        options["q_bounds"] = tuple(options["q_bounds"])
    if isinstance(kernel := options.get("kernel"), dict) and "class" in kernel:
        options["kernel"] = rebuild(kernel)
    options |= {name: dict(tree[name]) for name in _BY_LABEL if isinstance(tree.get(name), list)}
    if tree.get("action_space") is not None:
        options["action_space"] = rebuild_space(tree["action_space"])
    return options
