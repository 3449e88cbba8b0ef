"""Flags that several commands share, and their translation to the library's options."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import mf_scale as mf
from mf_scale.errors import InputError

Solver = Annotated[str, Option(help="auto, direct, nystrom or cg.")]
Backend = Annotated[str, Option(help="Kernel products: auto, keops, triton or torch.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or another torch device.")]
Features = Annotated[str, Option(help="The length of an embedding, or exact.")]
Inner = Annotated[str, Option(help="The kernel on agents: NAME or NAME:LENGTHSCALE.")]
Dtype = Annotated[str, Option(help="auto, float32 or float64.")]
Memory = Annotated[str, Option(help="A budget such as 4GiB.")]
Checkpoint = Annotated[
    Path | None, Option(help="A folder for finished work, from which the same command resumes.")
]
Seed = Annotated[int, Option(help="Fixes every random choice.")]
Count = Annotated[int, Option("--n", "--transitions", help="The number of transitions.")]
Agents = Annotated[int, Option(help="Agents seen in each population.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for programs.")]
ShowProgress = Annotated[bool, Option(help="Show progress on standard error.")]


def value(text: str) -> Any:
    """A number, None, or the text itself. The library checks which of them an option takes."""
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return None if text.strip().lower() == "none" else text


def values(text: str) -> Any:
    """A `value`, or a list of them with commas between."""
    return [value(part) for part in text.split(",")] if "," in text else value(text)


def kernel(text: str) -> Any:
    """NAME, or NAME:LENGTHSCALE with one lengthscale or one per column."""
    name, _, lengthscale = text.partition(":")
    return {"name": name, "lengthscale": values(lengthscale)} if lengthscale else name


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def require_distinct(out: Path, *given: Path | None) -> None:
    inputs = [path for path in given if path is not None]
    files = [
        *inputs,
        *(file for path in inputs for file in path.rglob("*") if file.suffix != ".mf"),
    ]
    if out.exists() and any(path.exists() and out.samefile(path) for path in files):
        raise InputError(f"--out {out} would overwrite an input; choose another name.")


def load_policy(path: Path) -> "mf.MFFQI":
    policy = mf.load(path)
    if not isinstance(policy, mf.MFFQI):
        raise InputError(
            f"{path} holds {type(policy).__name__}, not MFFQI; give a policy saved by fit."
        )
    return policy
