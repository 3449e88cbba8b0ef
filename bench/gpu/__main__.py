"""Prove and time the GPU path in under ten minutes: python -m bench.gpu

Each step has a process and a time limit of its own, so one that fails or hangs costs only itself.
Without a GPU, the same steps run at small sizes.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
_TEST = ["-m", "pytest", "-q", "--tb=short", "--durations=0", "--durations-min=5"]
_BACKEND_TESTS = ["tests/backends/test_sums.py", "tests/backends/test_products.py"]
_MEASURE = ["-m", "bench.gpu.measurements"]
# Most important first: each step's arguments to Python, and the most seconds that it may take.
STEPS = {
    "doctor": (["-m", "mf_scale", "doctor", "--device", "{device}"], 80),
    "path tests": ([*_TEST, "tests/backends/test_gpu.py"], 80),
    "embedding": ([*_MEASURE, "embedding", "{device}"], 40),
    "whole fit": ([*_MEASURE, "whole_fit", "{device}"], 70),
    "regression": ([*_MEASURE, "regression", "{device}"], 70),
    "estimators": ([*_MEASURE, "estimators", "{device}"], 50),
    "products": ([*_MEASURE, "products", "{device}"], 45),
    "backend tests": ([*_TEST, *_BACKEND_TESTS, "-k", "{device}"], 50),
    "round trips": ([*_MEASURE, "round_trips", "{device}"], 15),
    "streaming": ([*_MEASURE, "streaming", "{device}"], 15),
    "solver tests": ([*_TEST, "tests/ridge/test_solvers.py", "-k", "{device}"], 30),
    "cg": ([*_MEASURE, "cg", "{device}"], 35),
}
_MENDING = "from mf_scale.backends.setup.cuda_toolkit import *; print(*mending_commands(), sep=';')"


def use_wheels(folder: Path, site: str) -> None:
    """Give the steps those packages, and the doctor's links, without changing any environment."""
    install = "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", site
    subprocess.run([sys.executable, *install, *folder.glob("*.whl")], check=True)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.getenv("PYTHONPATH")]))
    script = 'eval "$("$0" -c "$1")" && env -0'
    found = subprocess.check_output(
        ["bash", "-c", script, sys.executable, _MENDING], cwd=ROOT, text=True
    )
    os.environ.update(each.split("=", 1) for each in found.split("\0") if each)


def run(arguments, seconds, file):
    """Run Python with its output going straight to `file`. Returns how it ended."""
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        cwd=ROOT,
        stdout=file,
        stderr=file,
        start_new_session=True,
    ) as process:
        try:
            return "failed" if process.wait(seconds) else "done"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its compilers too.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--patience", type=float, default=1, help="multiplies each time limit")
    parser.add_argument("--wheels", type=Path, help="for a machine offline, from make wheels")
    parser.add_argument("--out", type=Path, default=Path("bench-results"), help="a folder")
    given = parser.parse_args()
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    given.out.mkdir(parents=True, exist_ok=True)
    path, endings = given.out / "gpu.md", []
    path.write_text("")
    print(f"Writing to {path} as results come.", file=sys.stderr)
    with path.open("a", buffering=1) as file, tempfile.TemporaryDirectory() as site:
        if given.wheels:
            use_wheels(given.wheels, site)
        for name in given.steps:
            (arguments, most), began = STEPS[name], time.monotonic()
            file.write(f"## {name}\n\n")
            arguments = [argument.format(device=device) for argument in arguments]
            endings.append(run(arguments, most * given.patience, file))
            line = f"{name}: {endings[-1]} after {time.monotonic() - began:.0f} s"
            file.write(f"\n{line}\n\n")
            print(line, file=sys.stderr)
    print(path.read_text())
    if set(endings) != {"done"}:
        sys.exit("Some steps failed or ran out of time. --steps runs them again.")


if __name__ == "__main__":
    main()
