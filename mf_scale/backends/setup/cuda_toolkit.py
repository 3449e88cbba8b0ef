"""Finding the parts of the CUDA toolkit that KeOps compiles with, where KeOps looks for them."""

import os
import sys
from ctypes import CDLL
from pathlib import Path
from shlex import quote

_LIBRARIES = "nvrtc", "cudart"
_HEADERS = "nvrtc.h", "cuda.h"
# What cuda_fp16.h includes, and the wheels that hold it. torch brings neither.
_FURTHER_HEADERS = "crt/host_defines.h", "nv/target"
_FURTHER_WHEELS = {
    "12": "nvidia-cuda-nvcc-cu12 nvidia-cuda-cccl-cu12",
    "13": "'nvidia-cuda-crt==13.*' 'nvidia-cuda-cccl==13.*'",
}
_ROOT_VARIABLES = "CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX"
_USUAL_ROOTS = "/usr/local/cuda", "/opt/cuda", "/usr"
_LINKS = '"$HOME"/.local/share/keops-cuda'


def fault() -> str | None:
    """What KeOps lacks and how to supply it, or None if all is there."""
    missing = [f"lib{name}.so" for name in ("cuda", *_LIBRARIES) if not _loads(f"lib{name}.so")]
    roots = [*filter(None, map(os.environ.get, _ROOT_VARIABLES)), *_USUAL_ROOTS]
    lacking = [_lacking(Path(root, "include")) for root in roots or [os.devnull]]
    missing += sorted(lacking, key=len)[0]
    if not missing:
        return None
    remedy = "install the CUDA toolkit, set CUDA_PATH to it and add its lib64 to LD_LIBRARY_PATH"
    if mending_commands():
        remedy = "run the commands that mf-scale doctor prints, which link to the copies here"
    elif missing == ["libcuda.so"]:
        remedy = (
            "make a link of that name to the driver's libcuda.so.1, and add its folder to "
            "LIBRARY_PATH and LD_LIBRARY_PATH"
        )
    elif _in_wheels("include/nvrtc.h"):
        version = "12" if _in_wheels("lib/libnvrtc.so.12") else "13"
        remedy = f"pip install {_FURTHER_WHEELS[version]}, and then run mf-scale doctor"
    return f"it cannot find {', '.join(missing)}; {remedy}"


def mending_commands() -> list[str]:
    """Shell lines that lay out NVIDIA's wheels like a toolkit. Empty if those are not installed.

    CUDA builds of torch bring the wheels, but under versioned names that KeOps does not look for.
    """
    libraries = [_in_wheels(f"lib/lib{name}.so.*") for name in _LIBRARIES]
    headers = {name: _in_wheels(f"include/{name}") for name in _HEADERS + _FURTHER_HEADERS}
    if not all(libraries) or not all(headers.values()):
        return []
    lines = [f"mkdir -p {_LINKS}/lib {_LINKS}/include"]
    files = {name: found[0] for name, found in zip(_LIBRARIES, libraries, strict=True)}
    for name, file in (files | _driver()).items():
        lines.append(f"ln -sf {quote(str(file))} {_LINKS}/lib/lib{name}.so")
    for folder in sorted({files[0].parents[name.count("/")] for name, files in headers.items()}):
        lines.append(f"ln -sf {quote(str(folder))}/* {_LINKS}/include")
    folders = ":".join(sorted({quote(str(file.parent)) for file, *_ in libraries}))
    return [
        *lines,
        f"export CUDA_PATH={_LINKS}",
        _prepending("LIBRARY_PATH", f"{_LINKS}/lib"),
        _prepending("LD_LIBRARY_PATH", f"{_LINKS}/lib:{folders}"),
    ]


def _driver() -> dict[str, Path]:
    """Its library, if there is one. Containers often have that only under its versioned name."""
    lines = Path("/proc/self/maps").read_text().splitlines() if _loads("libcuda.so.1") else []
    files = [Path(line.split(maxsplit=5)[5]) for line in lines if "/libcuda.so" in line]
    return {"cuda": files[0]} if files else {}


def _loads(library: str) -> bool:
    """KeOps links against that very name. `find_library` would accept a versioned one too."""
    try:
        CDLL(library)
    except OSError:
        return False
    return True


def _lacking(folder: Path) -> list[str]:
    return [name for name in _HEADERS + _FURTHER_HEADERS if not os.access(folder / name, os.R_OK)]


def _in_wheels(pattern: str) -> list[Path]:
    """The files in NVIDIA's wheels that match `pattern`, with the newest CUDA version first."""
    found = (file for folder in sys.path for file in Path(folder, "nvidia").glob(f"*/{pattern}"))
    return sorted(found, key=lambda f: (f.name, "/nvidia/cuda_" not in str(f)), reverse=True)


def _prepending(variable: str, folders: str) -> str:
    return f'export {variable}={folders}"${{{variable}:+:${variable}}}"'
