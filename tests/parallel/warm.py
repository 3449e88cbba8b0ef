"""Importing this loads all that a fit needs, on one thread so that the process can fork."""

import warnings

import torch

import mf_scale as mf
from tests import samples

torch.set_num_threads(1)
with warnings.catch_warnings(action="ignore"):
    mf.MFFQI(0.5, features=32, device="cpu").fit(mf.Transitions(**samples.log()))
