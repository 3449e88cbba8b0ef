"""Importing this loads all that a rank needs, on one thread so that the process can fork."""

import gc

import torch

import mf_scale as mf
import tests.parallel.test_ranks
import tests.storage.test_checkpoints  # noqa: F401
from tests import samples

torch.set_num_threads(1)
samples.on_the_log(0.5, features=32, device="cpu").fit(mf.Transitions(**samples.log()))
gc.freeze()
