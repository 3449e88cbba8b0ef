import gc
import os
import shutil
from pathlib import Path

import pytest
import torch

import mf_scale as mf
from mf_scale.cli import main
from tests import samples

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.


def pytest_configure(config):
    """Compile KeOps's formulas lightly, and apart from the user's own.

    `backends/test_setup.py` compiles one as a user would.
    """
    is_chosen = torch.cuda.is_available() or {"CXX", "KEOPS_CACHE_FOLDER"} & set(os.environ)
    if not is_chosen and hasattr(config, "cache") and shutil.which("g++"):
        os.environ["CXX"] = str(Path(__file__).with_name("quick_compiler.sh"))
        os.environ["KEOPS_CACHE_FOLDER"] = str(config.cache.mkdir("keops"))


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk through all the imported libraries.


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports what is left at exit as a leak.


@pytest.fixture(scope="session")
def data():
    return mf.Transitions(**samples.log())


@pytest.fixture(scope="session")
def probes():
    return samples.gaussians(15, 20, seed=99)


@pytest.fixture(scope="session")
def model(data):
    return samples.on_the_log(0.9).fit(data)


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main(line.split()) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run
