"""The inner features of the paper's deep-sets form: x, switched on and off by random ReLU gates."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from mf_scale.embedding.agent_sample import AgentSample
from mf_scale.errors import InputError
from mf_scale.kernels.base import Kernel
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.transfers import send
from mf_scale.storage.records import stored

_MOST_NUMBERS = 2**26  # In `mixing`.
_GATES_AT_ONCE = 2**19


@stored(type="gated")
@dataclass(frozen=True, eq=False)
class GatedEmbedder:
    """For each action in turn, the mean over agents of sum_j 1{w_j . x > 0} x @ mixing_j.

    Here x is the action's one-hot vector followed by the scaled state. `gates` is (A + d, m), and
    `mixing` is (A + d, m, features // A): the paper's random signs times its fixed matrix.
    """

    kernel: Kernel
    centre: Tensor
    gates: Tensor
    mixing: Tensor
    dtype: torch.dtype
    seed: int
    needs_whole_populations: ClassVar[bool] = False

    @classmethod
    def fit(
        cls,
        sample: AgentSample,
        kernel: Kernel,
        features: int,
        actions: int,
        dtype: torch.dtype,
        seed: int,
    ) -> "GatedEmbedder":
        centre, length = sample.centre(), features // actions
        shape = actions + len(centre), features, length
        if not 0 < math.prod(shape) <= _MOST_NUMBERS:
            raise InputError(
                f"inner='relu' cannot have {features:,} features for {actions} actions and "
                f"{len(centre):,} columns; give at least one for each action, and keep (actions + "
                f"columns) x features^2 / actions within {_MOST_NUMBERS:,}."
            )
        rng = np.random.default_rng([seed, 9])
        gates, mixing = rng.standard_normal(shape[:2]), rng.standard_normal(shape)
        mixing *= math.sqrt(kernel.variance / (features * length))
        # Copies are aligned as a loaded model's are, and BLAS may round by alignment.
        tensors = [torch.from_numpy(each).clone() for each in (centre, gates, mixing)]
        return cls(kernel, tensors[0], tensors[1], tensors[2], dtype, seed)

    @property
    def features(self) -> int:
        """As many as there are gates. What the actions' blocks leave over is zero."""
        return self.gates.shape[1]

    @property
    def block_length(self) -> int:
        return self.mixing.shape[2]

    def sums(self, values: Tensor, offsets: np.ndarray, weights: Tensor | None) -> Tensor:
        device, columns = values.device, len(self.centre)
        centre, gates, mixing = (send(x, device) for x in (self.centre, self.gates, self.mixing))
        lengthscales = send(self.kernel.lengthscales(columns, "inner"), device)
        thresholds = -gates[:-columns]
        sums = centre.new_zeros(len(offsets) - 1, self.features)
        for rows in spans(len(sums), 64):
            # For each population: the sums of 1 and of the state, behind each action's gates.
            passed = centre.new_zeros(rows.stop - rows.start, 1 + columns, thresholds.numel())
            for total, (start, stop) in zip(passed, pairwise(offsets[rows.start :]), strict=False):
                for agents in spans(stop, max(_GATES_AT_ONCE // thresholds.numel(), 1), start):
                    states = (values[agents] - centre) / lengthscales
                    is_open = (states @ gates[-columns:])[:, None] > thresholds
                    inputs = torch.nn.functional.pad(states, (1, 0), value=1.0)
                    inputs = inputs if weights is None else inputs * weights[agents, None]
                    total.addmm_(inputs.T, is_open.flatten(1).double())
            passed = passed.unflatten(2, thresholds.shape)
            blocks = torch.einsum("paj,ajl->pal", passed[:, 0], mixing[:-columns])
            blocks += torch.einsum("pdaj,djl->pal", passed[:, 1:], mixing[-columns:])
            sums[rows, : blocks[0].numel()] = blocks.flatten(1)
        return sums
