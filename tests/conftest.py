import os

import pytest
import torch

import mf_scale as mf
from tests import samples

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.


@pytest.fixture(scope="session")
def data():
    return mf.Transitions(**samples.log())


@pytest.fixture(scope="session")
def probes():
    return samples.gaussians(15, 20, seed=99)


@pytest.fixture(scope="session")
def model(data):
    return mf.MFFQI(0.9).fit(data)


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
