"""Where embeddings go as they are made."""

from pathlib import Path

import torch
from torch import Tensor

from mf_scale.data.arrays import Array
from mf_scale.runtime import mapped
from mf_scale.runtime.devices import dtype_name
from mf_scale.runtime.memory import large_empty
from mf_scale.runtime.transfers import Readback


class RowBuffer:
    """Blocks of rows, collected on a device or, with a `scratch` folder, in a file there."""

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, scratch: Path | None
    ) -> None:
        self._filled = 0
        self._arriving: Readback | None = None
        self._rows = (
            mapped.Spool(scratch, shape[1:], dtype_name(dtype))
            if scratch and shape[0]
            else large_empty(shape, dtype, device)
        )

    def append(self, block: Tensor) -> None:
        if isinstance(self._rows, mapped.Spool):
            self._write_arrived(self._rows)
            self._arriving = Readback(block)
        else:
            self._rows.flatten(1)[self._filled : self._filled + len(block)] = block
        self._filled += len(block)

    def finish(self) -> Array:
        if not isinstance(self._rows, mapped.Spool):
            return self._rows
        self._write_arrived(self._rows)
        return self._rows.finish()

    def _write_arrived(self, spool: mapped.Spool) -> None:
        """A block is written one block late, while a GPU works on the next."""
        if self._arriving is not None:
            spool.append(self._arriving.result().numpy())
