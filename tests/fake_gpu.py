"""A stand-in for a CUDA GPU, so that the GPU path runs where there is none.

Its tensors live on the CPU but report "cuda:0". It refuses what a real one refuses, counts the
times that the host would wait for all queued work, and holds back asynchronous copies until they
are waited for. KeOps runs on the CPU and Triton in its interpreter, except for the kernels that sum
over agents. Those take milliseconds an agent there, so torch stands in for them.
"""

from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from mf_scale.backends.products import choose as products
from mf_scale.backends.products import products_keops
from mf_scale.backends.setup import keops_setup
from mf_scale.backends.sums import features_torch, moments_torch

CUDA = torch.device("cuda", 0)
_READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "__format__"}
_FROM_HOST = {"tensor", "as_tensor", "new_tensor"}
# These need a size, or a verdict, that only the device knows.
_WAITS = {
    "nonzero",
    "unique",
    "bincount",
    "one_hot",
    "linalg_eigh",
    "linalg_pinv",
    "linalg_cholesky",
}


def is_on_gpu(tensor):
    return isinstance(tensor, Tensor) and "_on_gpu" in vars(tensor)


def tree_leaves(tree):
    """Far quicker than torch's own, which every operation would call."""
    if isinstance(tree, tuple | list | dict):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [leaf for part in parts for leaf in tree_leaves(part)]
    return [tree]


def _placed(result):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor):
            tensor._on_gpu = True
    return result


class Event:
    def __init__(self, gpu):
        self._gpu, self._copies = gpu, list(gpu.downloads)
        self._uploads = gpu.uploads

    def synchronize(self):
        for target, source in self._copies:
            target.copy_(source)
        done = {id(copy) for copy in self._copies}
        self._gpu.downloads = [copy for copy in self._gpu.downloads if id(copy) not in done]
        self._gpu.uploads_done = max(self._gpu.uploads_done, self._uploads)
        self._copies = []


class Stream:
    cuda_stream = 0

    def __init__(self, gpu):
        self._gpu, self.unawaited = gpu, []

    def record_event(self):
        return Event(self._gpu)

    def wait_stream(self, other):
        for target, source in other.unawaited:
            with torch._C.DisableTorchFunction():
                target.copy_(source)
        other.unawaited.clear()


class FakeGpu(TorchFunctionMode):
    """Attributes:
    waits: how often the host has waited for all of the device's work.
    uploads, most_under_way: copies made on other streams, and the most that were unfinished.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self.waits = self.uploads = self.uploads_done = self.most_under_way = 0
        self.downloads = []
        self._main = self._current = Stream(self)
        cuda = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "get_device_name": lambda _: "a stand-in",
            "mem_get_info": lambda _: (2**33, 2**33),
            "memory_reserved": lambda _: 0,
            "memory_allocated": lambda _: 0,
            "device": lambda _: nullcontext(),
            "current_stream": lambda _: self._current,
            "Stream": lambda _: Stream(self),
            "stream": self._on_stream,
        }
        for name, stand_in in cuda.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(Tensor, "record_stream", lambda *_: None)
        from triton.runtime.interpreter import InterpretedFunction

        from mf_scale.backends.sums import features_triton, moments_triton

        monkeypatch.setattr(features_triton, "launch", _summing(features_torch.feature_sums))
        monkeypatch.setattr(moments_triton, "launch", _summing(_moments_from_rates))
        monkeypatch.setattr(InterpretedFunction, "run", _as_a_kernel(InterpretedFunction.run))
        monkeypatch.setattr(products_keops, "_reduce", _as_a_kernel(products_keops._reduce))
        monkeypatch.setattr(keops_setup, "require_keops", lambda _: keops_setup.lazy_tensor())
        monkeypatch.setitem(products._REQUIREMENTS, "keops", keops_setup.require_keops)

    @contextmanager
    def _on_stream(self, stream):
        self._current = stream
        try:
            yield
        finally:
            self._current = self._main

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        is_own = bool(args) and is_on_gpu(args[0])
        if name == "__get__" and is_own and func.__self__.__name__ in ("device", "is_cuda"):
            return CUDA if func.__self__.__name__ == "device" else True
        if name == "_has_compatible_shallow_copy_type":  # A module is moving its parameter.
            if is_on_gpu(args[1]):
                _placed(args[0])
            else:
                vars(args[0]).pop("_on_gpu", None)
            return True
        if name == "__deepcopy__":  # Its memo holds tensors of any device.
            return func(*args, **kwargs)
        if name == "is_pinned":
            return "_pinned" in vars(args[0])
        if name == "pin_memory":
            assert not is_own
            pinned = args[0] if "_pinned" in vars(args[0]) else args[0].clone()
            pinned._pinned = True
            return pinned
        if name in ("to", "cpu"):
            return self._move(*args, **kwargs) if name == "to" else self._move(args[0], "cpu")
        if is_own and (name == "__array__" or (name == "numpy" and not kwargs.get("force"))):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if kwargs.get("device") is not None:
            is_for_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
            if name == "as_tensor" and isinstance(args[0], Tensor):
                return self._move(args[0], CUDA if is_for_gpu else "cpu")
            self.waits += is_for_gpu and name in _FROM_HOST
            return _placed(func(*args, **kwargs).clone()) if is_for_gpu else func(*args, **kwargs)
        if not any(map(is_on_gpu, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        self._judge(name, args, kwargs)
        result = func(*args, **kwargs)
        return _placed(result) if is_own or name != "copy_" else result

    def _judge(self, name, args, kwargs):
        leaves = tree_leaves((args, kwargs))
        has_host_data = any(
            isinstance(x, Tensor | np.ndarray) and x.ndim and not is_on_gpu(x) for x in leaves
        )
        is_indexing = name in ("__getitem__", "__setitem__") and is_on_gpu(args[0])
        if has_host_data and not is_indexing and name not in ("copy_", "new_tensor"):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        has_mask = is_indexing and any(
            isinstance(x, Tensor) and x.dtype == torch.bool for x in tree_leaves(args[1])
        )
        self.waits += has_host_data or has_mask or name in _READS | _WAITS | {"new_tensor"}

    def _move(self, tensor, *args, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = CUDA if is_on_gpu(args[0]) else "cpu", args[0].dtype
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        is_for_gpu = is_on_gpu(tensor) if device is None else device.type == "cuda"
        moved = tensor.to(dtype or tensor.dtype, copy=is_for_gpu != is_on_gpu(tensor))
        if is_for_gpu != is_on_gpu(tensor):
            if not non_blocking or (is_for_gpu and "_pinned" not in vars(tensor)):
                self.waits += 1
            elif not is_for_gpu:
                self.downloads.append((unready := _garbage(moved), moved))
                moved = unready
            elif self._current is not self._main:
                self._current.unawaited.append((unready := _garbage(moved), tensor))
                self.uploads, moved = self.uploads + 1, unready
                self.most_under_way = max(self.most_under_way, self.uploads - self.uploads_done)
        return _placed(moved) if is_for_gpu else moved


def _garbage(like):
    return ~like if like.dtype == torch.bool else torch.full_like(like, torch.nan)


def _as_a_kernel(run):
    """Runs on the CPU unobserved, once it is sure that a GPU would have had all its arguments."""

    def launch(*args, **kwargs):
        tensors = [each for each in args if isinstance(each, Tensor)]
        places = set(map(is_on_gpu, tensors))
        assert len(places) == 1, "a kernel got tensors from two devices"
        with torch._C.DisableTorchFunction():
            result = run(*tree_map_only(Tensor, Tensor.detach, args), **kwargs)
        return _placed(result) if places.pop() else result

    return launch


def _summing(sums):
    def launch(_kernel, _programs, values, weights, ends, out, centre, factors, *_, **__):
        agents = slice(ends[0], ends[-1])
        shares = None if weights is None else weights[agents]
        out.copy_(sums(values[agents], (ends - ends[0]).numpy(), shares, centre, factors))

    return _as_a_kernel(launch)


def _moments_from_rates(values, offsets, weights, centre, rates):
    return moments_torch.moment_sums(values, offsets, weights, centre, 1 / rates)
