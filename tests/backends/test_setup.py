"""KeOps on machines that lack a compiler, a writable home or CUDA's toolkit."""

import builtins
import os
import shutil
import subprocess
import sys

import pytest
import torch
from llvmlite import binding
from numba.core import config

import mf_scale as mf
from mf_scale.backends.cpu import lanes
from mf_scale.backends.products import choose as products
from mf_scale.backends.setup import cuda_toolkit, keops_setup
from mf_scale.backends.setup.checks import Unavailable
from mf_scale.errors import report_fallback
from mf_scale.kernels.base import KERNELS
from tests import samples

FIT_TWICE = """
import sys, warnings, mf_scale as mf
warnings.simplefilter("always")
data = mf.envs.make("herding").sample(60, 100)
for _ in range(2):
    model = mf.MFFQI(0.5, view="raw", rank=3, features=16, solver="cg", backend=sys.argv[1]).fit(data)
print(model.summary()["engine"]["backend"])
"""


def test_keops_with_no_writable_home_says_once_where_it_compiles(tmp_path):
    (tmp_path / "home").touch()
    result = samples.run_python(
        "-c", FIT_TWICE, "keops", env=samples.environment(HOME=tmp_path / "home")
    )
    assert result.stdout == "keops\n", result.stderr
    assert result.stderr.count("FallbackWarning") == result.stderr.count("KEOPS_CACHE_FOLDER") == 1
    assert "Traceback" not in result.stderr


def test_keops_by_name_with_a_broken_compiler_raises(tmp_path):
    broken = samples.environment(CXX=shutil.which("false"), KEOPS_CACHE_FOLDER=tmp_path)
    result = samples.run_python("-c", FIT_TWICE, "keops", env=broken)
    assert "InputError: backend='keops' cannot run: it could not compile" in result.stderr


def test_auto_without_a_compiler_falls_back_once(monkeypatch, tmp_path, data):
    for cached in (keops_setup.lazy_tensor, products.product_fault, report_fallback):
        cached.cache_clear()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(products, "_ranking", lambda *_: ["keops", "torch"])  # As on a GPU.
    with pytest.raises(mf.InputError, match=r"no C\+\+ compiler.*backend='torch'"):
        mf.MFFQI(0.5, backend="keops").fit(data)
    with pytest.warns(mf.FallbackWarning, match="fell back to torch") as caught:
        chosen = [
            products.choose_backend(
                "auto", products.Shape(KERNELS["rbf"](), 8, 1, torch.float32, torch.device("cpu"))
            )
            for _ in range(2)
        ]
    assert chosen == ["torch", "torch"]
    assert len(caught) == 1
    products.product_fault.cache_clear()


@pytest.fixture
def only_a_driver(monkeypatch):
    for variable in cuda_toolkit._ROOT_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(cuda_toolkit, "_USUAL_ROOTS", ())
    monkeypatch.setattr(cuda_toolkit, "_loads", "libcuda.so".__eq__)


@pytest.mark.usefixtures("only_a_driver")
def test_keops_without_nvrtc_says_so(monkeypatch):
    keops_setup.lazy_tensor()
    monkeypatch.setattr(sys.modules["pykeops"].config, "gpu_available", False)
    with pytest.raises(ValueError, match=r"cannot find libnvrtc.so, libcudart.so, nvrtc.h, cuda.h"):
        products.require_backend("keops", torch.device("cuda"))


@pytest.mark.usefixtures("only_a_driver")
def test_an_import_that_dies_for_want_of_cuda_is_not_blamed_on_the_cache(monkeypatch):
    monkeypatch.setattr(keops_setup, "_import", lambda: None >= 11010)  # As KeOps does.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(Unavailable, match="cannot find libnvrtc"):
        keops_setup.lazy_tensor.__wrapped__()


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA's wheels are laid out so on Linux")
@pytest.mark.parametrize(
    "folders", [("cu13",) * 4, ("cuda_nvrtc", "cuda_runtime", "cuda_nvcc", "cuda_cccl")]
)
@pytest.mark.usefixtures("only_a_driver")
def test_the_printed_commands_make_the_wheels_findable(monkeypatch, tmp_path, folders):
    site = tmp_path / "site's packages"
    for folder, name, header in zip(
        folders[:2], ("nvrtc", "cudart"), ("nvrtc.h", "cuda.h"), strict=True
    ):
        library = site / "nvidia" / folder / "lib" / f"lib{name}.so.99"
        for part in ("lib", "include"):
            (library.parents[1] / part).mkdir(parents=True, exist_ok=True)
        (library.parents[1] / "include" / header).write_text(f"int in_{name}();\n")
        build = ["g++", "-shared", f"-Wl,-soname,{library.name}", "-o", library, "-xc++", "-"]
        subprocess.run(build, input=f"int in_{name}() {{ return 21; }}", text=True, check=True)
    monkeypatch.setattr(sys, "path", [str(site)])
    assert "pip install" in cuda_toolkit.fault()
    for folder, name in zip(folders[2:], ("crt/host_defines.h", "nv/target"), strict=True):
        (header := site / "nvidia" / folder / "include" / name).parent.mkdir(parents=True)
        header.touch()
    assert "run the commands" in cuda_toolkit.fault()
    (tmp_path / "use.cpp").write_text(
        "#include <crt/host_defines.h>\n#include <nv/target>\n"
        "#include <nvrtc.h>\n#include <cuda.h>\nint main() { return in_nvrtc() + in_cudart(); }"
    )
    use = 'g++ use.cpp -I"$CUDA_PATH/include" -lnvrtc -lcudart -o use && ./use'
    script = "\n".join(["set -e", *cuda_toolkit.mending_commands(), use])
    shell = {"HOME": tmp_path / "a home", "PATH": os.environ["PATH"]}
    assert subprocess.run(["bash", "-c", script], cwd=tmp_path, env=shell).returncode == 42


@pytest.mark.skipif(sys.platform != "linux", reason="it builds a shared library")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver would be found")
def test_the_printed_commands_give_a_driver_its_unversioned_name(tmp_path):
    build = ["g++", "-shared", "-Wl,-soname,libcuda.so.1", "-olibcuda.so.1", "-xc++", "-"]
    subprocess.run(build, input="int driver;", text=True, check=True, cwd=tmp_path)
    headers = cuda_toolkit._HEADERS + cuda_toolkit._FURTHER_HEADERS
    for name in ("lib/libnvrtc.so.13", "lib/libcudart.so.13", *map("include/{}".format, headers)):
        (path := tmp_path / "nvidia" / "cu13" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    run = f'{sys.executable} -c "import runpy; found = runpy.run_path({cuda_toolkit.__file__!r}); '
    fault = run + "print(found['fault']())\""
    commands = run + "print(*found['mending_commands'](), sep=chr(10))\""
    shell = dict.fromkeys(("HOME", "LD_LIBRARY_PATH", "PYTHONPATH"), str(tmp_path))
    script = f'{fault}; eval "$({commands})"; {fault}'
    before, after = subprocess.check_output(
        ["bash", "-c", script], env=os.environ | shell, text=True
    ).splitlines()
    assert "libcuda.so" in before
    assert "libcuda.so" not in after


def test_libraries_that_a_killed_job_left_are_built_again(tmp_path):
    (build := tmp_path / "Linux").mkdir()
    (build / "empty.so").touch()
    (build / "whole.so").write_text("whole")
    os.utime(build / "whole.so", (1, 1))

    def interrupted():
        with keops_setup._locked(tmp_path):
            (build / "half.so").write_text("ha")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    with keops_setup._locked(tmp_path):
        (build / "new.so").write_text("new")
    with keops_setup._locked(tmp_path):
        assert sorted(each.stem for each in build.iterdir()) == ["new", "whole"]


def test_keops_is_imported_only_under_the_lock(tmp_path, monkeypatch):
    def importing(name, *arguments, load=builtins.__import__, **options):
        if name == "pykeops":
            held.append((tmp_path / "mf_scale.building").exists())
        return load(name, *arguments, **options)

    held = []
    keops_setup.lazy_tensor()
    monkeypatch.setenv("KEOPS_CACHE_FOLDER", str(tmp_path))
    monkeypatch.setattr(builtins, "__import__", importing)
    keops_setup._import()
    assert held == [True]


def test_avx512_is_not_used_if_numba_has_turned_it_off(monkeypatch):
    features = binding.FeatureMap(avx=True, avx512dq=True)
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: features)
    monkeypatch.setattr(config, "CPU_FEATURES", None)
    for is_enabled in (True, False):
        monkeypatch.setattr(config, "ENABLE_AVX", is_enabled)
        assert lanes._has_avx512() == is_enabled
