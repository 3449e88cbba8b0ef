"""Finds the products that TF32 or autocast could round."""

import torch
from torch.overrides import TorchFunctionMode


class only_float64_products(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if any(part in func.__name__ for part in ("matmul", "mm", "einsum", "tensordot", "cdist")):
            assert result.dtype == torch.float64, func
        return result
