"""Copies between the host and a GPU that never leave the GPU waiting.

An ordinary copy makes the host wait for all queued work, after which the GPU has nothing to do.
"""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor


def send(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """`array` on `device`. The copy to a GPU is only queued, from pinned memory."""
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
    if not _goes_to_gpu(tensor, device):
        return tensor.to(device)
    if tensor.is_pinned():  # The caller may overwrite it before the queued copy runs.
        tensor = tensor.clone()
    return tensor.pin_memory().to(device, non_blocking=True)


class Uploads:
    """Copies each block to the GPU on a separate stream, while the GPU works on the previous one.

    At most two blocks are in flight, so torch's allocator needs only two pinned buffers. A block that
    is pinned already needs none, but must stay unchanged until the work on it is done.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: Any = None
        self._work_done: deque[Any] = deque()

    def __call__(self, block: Tensor) -> Tensor:
        """Call it only once all work on the previous block is queued."""
        if not _goes_to_gpu(block, self._device):
            return block.to(self._device)
        working = torch.cuda.current_stream(self._device)
        self._stream = self._stream or torch.cuda.Stream(self._device)
        self._work_done.append(working.record_event())
        if len(self._work_done) == 2:
            self._work_done.popleft().synchronize()
        with torch.cuda.stream(self._stream):
            sent = block.pin_memory().to(self._device, non_blocking=True)
        working.wait_stream(self._stream)
        sent.record_stream(working)  # Otherwise the next copy could reuse its memory too soon.
        return sent


class Readback:
    """An asynchronous copy of a tensor to the host. Queue more work before calling `result`."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._arrival = tensor.to("cpu", non_blocking=tensor.is_cuda), None
        if tensor.is_cuda:
            self._arrival = torch.cuda.current_stream(tensor.device).record_event()

    def result(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy


def _goes_to_gpu(tensor: Tensor, device: torch.device) -> bool:
    return device.type == "cuda" and tensor.device.type == "cpu"
