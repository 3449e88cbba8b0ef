"""The directions and coordinates that a view keeps."""

import numpy as np
import pytest
import torch

import mf_scale as mf
from mf_scale.embedding.embedded import unpack
from mf_scale.embedding.pruning import pruned
from mf_scale.embedding.views.base import Request
from mf_scale.embedding.views.denoised import DenoisedView
from mf_scale.embedding.views.directions import clearest_directions
from mf_scale.runtime.devices import CPU
from tests import samples


def test_the_clearest_direction_is_the_quiet_one_and_noise_is_dropped():
    rng = np.random.default_rng(0)
    noise = np.r_[0.05, np.ones(39)]
    rows = noise * rng.normal(size=(1000, 40))
    rows[:, 0] += 0.15 * rng.normal(size=1000)  # The least variance, and the only signal.
    _, directions, signal = clearest_directions(
        torch.tensor(rows), torch.tensor(np.diag(noise)), 10**5
    )
    assert directions[0, 0].abs() > 0.99 * directions[:, 0].norm()
    assert signal[0] == pytest.approx(0.9, abs=0.02)
    assert signal[1:].max() < 0.01


def test_pruning_is_checked_on_populations_that_it_was_not_fitted_to():
    batch = mf.embed(mf.Transitions(**samples.log(2100, 20)), features=128, device="cpu")
    (summaries, steps), seen = unpack(batch), []
    view = DenoisedView.fit(Request(summaries, steps.state, 1, 3, is_centred=True), CPU).view

    def scaled(coordinates):
        seen.append(coordinates)
        return coordinates

    assert pruned(view, scaled, summaries, steps.state)[0].kept is not None
    *checked, fitted = sorted(seen, key=len)
    assert torch.cdist(torch.cat(checked), fitted).min() > 1e-6
