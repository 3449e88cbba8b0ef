"""`mf-scale doctor`."""

import platform
from importlib import metadata
from typing import Annotated

from typer import Exit, Option

import mf_scale as mf
from mf_scale.cli import flags

_PACKAGES = "torch", "triton", "pykeops", "numba"


def doctor(
    device: Annotated[str, Option(help="Try only this device.")] = "all",
    as_json: flags.Json = False,
) -> None:
    """Try each backend on each device, and say how to mend those that fail."""
    import torch

    from mf_scale.backends import health
    from mf_scale.backends.setup import cuda_toolkit
    from mf_scale.runtime.devices import resolve_device

    def say(line: str) -> None:
        if not as_json:
            print(line, flush=True)  # Flushed, since the next check may compile for a long time.

    devices = health.devices() if device == "all" else [resolve_device(device)]
    versions = {"mf_scale": mf.__version__, "python": platform.python_version()}
    versions |= {package: _version(package) for package in _PACKAGES}
    say(", ".join(f"{name} {version}" for name, version in versions.items()))
    findings = []
    for each in devices:
        say(f"\n{each}" + (f" ({torch.cuda.get_device_name(each)})" if each.type == "cuda" else ""))
        for finding in health.examine(each):
            verdict = "works" if finding.fault is None else f"FAILS: {finding.fault}."
            say(f"  {finding.job:<11}{finding.backend:<8}{verdict}")
            findings.append(finding)
    if no_gpu := health.why_no_gpu():
        say(f"\ncuda\n  absent: {no_gpu}.")
    failed = [finding for finding in findings if finding.fault]
    lacks_toolkit = any(f.backend == "keops" and f.device != "cpu" for f in failed)
    commands = cuda_toolkit.mending_commands() if lacks_toolkit and cuda_toolkit.fault() else []
    if commands:
        say("\nTo let KeOps find CUDA, run these, and keep the exports in your job script:\n")
        say("\n".join(f"  {line}" for line in commands))
    if as_json:
        checks = [finding._asdict() for finding in findings]
        result = {"versions": versions, "checks": checks, "no_gpu": no_gpu, "commands": commands}
        print(flags.to_json(result))
    if failed:
        raise Exit(1)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
