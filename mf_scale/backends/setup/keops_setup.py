"""Importing KeOps and compiling with it quietly, and explaining the cause when that fails."""

import atexit
import io
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from mf_scale.backends.setup import cuda_toolkit
from mf_scale.backends.setup.checks import Unavailable
from mf_scale.errors import report_fallback

_CACHE_VARIABLE = "KEOPS_CACHE_FOLDER"


@cache
def lazy_tensor() -> Any:
    """KeOps's `LazyTensor` class."""
    if not any(shutil.which(name) for name in (os.environ.get("CXX", "g++"), "g++")):
        raise Unavailable("there is no C++ compiler; install g++ or set CXX")
    try:
        return _import()
    except ImportError as error:
        raise Unavailable(f"it cannot be imported ({error}); install pykeops") from error
    except Exception as error:  # An unwritable or truncated cache fails in many ways.
        if torch.cuda.is_available() and (fault := cuda_toolkit.fault()):
            raise Unavailable(fault) from error
        lazy = _import_with_private_cache()
        report_fallback(
            f"KeOps's cache folder cannot be used ({error}), so formulas are compiled into a "
            f"temporary one. Set {_CACHE_VARIABLE} to an empty, writable folder to keep them."
        )
        return lazy


def require_keops(device: torch.device) -> None:
    """Raise `Unavailable` if KeOps cannot be imported or does not support `device`."""
    lazy_tensor()
    if device.type not in ("cpu", "cuda"):
        raise Unavailable(f"it has no support for {device}; use device='cpu'")
    if device.type == "cuda" and not sys.modules["pykeops"].config.gpu_available:
        raise Unavailable(
            cuda_toolkit.fault()
            or "it found no GPU when it was imported; run python -c 'import pykeops' to see why"
        )


@contextmanager
def compiling(device: torch.device) -> Iterator[None]:
    """Wrap a formula's first use, to hide KeOps's output and lock its cache while it compiles."""
    require_keops(device)
    printed = io.StringIO()
    try:
        with (
            _locked(sys.modules["keopscore"].config.get_keops_cache_folder()),
            redirect_stdout(printed),
        ):
            yield
    except torch.OutOfMemoryError:
        raise
    except (ImportError, OSError, ValueError, RuntimeError) as error:
        complaints = [line for line in printed.getvalue().splitlines() if "error:" in line]
        reason = complaints[0] if complaints else error
        fault = cuda_toolkit.fault() if device.type == "cuda" else None
        raise Unavailable(
            fault or f"it could not compile ({reason}); it needs a working g++ and Python's headers"
        ) from error


@contextmanager
def _locked(cache_folder: str | Path) -> Iterator[None]:
    """KeOps builds libraries in place, and trusts any that it finds, even from a killed job."""
    (folder := Path(cache_folder)).mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "mf_scale.lock"):
        mark = folder / "mf_scale.building"
        killed_after = mark.stat().st_mtime if mark.exists() else math.inf
        for library in folder.glob("*/*.so"):
            if not (found := library.stat()).st_size or found.st_mtime >= killed_after:
                library.unlink()
        mark.touch()
        try:
            yield
        except Exception:
            mark.unlink()  # Unlike an interrupted compiler, one that failed leaves no library.
            raise
        mark.unlink()


def _import() -> Any:
    """On a machine with a GPU, the import itself compiles."""
    usual = Path.home() / ".cache" / f"keops{metadata.version('keopscore')}"
    with _locked(os.environ.get(_CACHE_VARIABLE, usual)), redirect_stdout(io.StringIO()):
        import pykeops
        from pykeops.torch import LazyTensor

    with tempfile.TemporaryFile(dir=pykeops.get_build_folder()):
        return LazyTensor


def _import_with_private_cache() -> Any:
    for name in [name for name in sys.modules if name.split(".")[0] in ("pykeops", "keopscore")]:
        del sys.modules[name]
    previous = os.environ.get(_CACHE_VARIABLE)
    try:
        folder = os.environ[_CACHE_VARIABLE] = tempfile.mkdtemp(prefix="keops-")
        # Registered before KeOps's own exit hooks, so that it runs after they have written there.
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return _import()
    except Exception as error:
        raise Unavailable(f"it fails on import ({error!r})") from error
    finally:
        os.environ.pop(_CACHE_VARIABLE, None)
        if previous is not None:
            os.environ[_CACHE_VARIABLE] = previous
