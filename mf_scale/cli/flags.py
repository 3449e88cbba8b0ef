"""Flags that several commands share, and their translation to the library's options."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import mf_scale as mf
from mf_scale.errors import InputError
from mf_scale.runtime.text import printable
from mf_scale.storage.files import require_writable


def parsed(text: str | None) -> Any:
    """Parse a number or "none", and keep other text. The library checks what an option takes."""
    if text is None:
        return None
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return None if text.strip().lower() == "none" else text


def _values(text: str) -> Any:
    return [parsed(part) for part in text.split(",")] if "," in text else parsed(text)


def _kernel(text: str) -> Any:
    """Parse NAME, or NAME:LENGTHSCALE with one lengthscale or one per column."""
    name, _, lengthscale = text.partition(":")
    return {"name": name, "lengthscale": _values(lengthscale)} if lengthscale else name


def space(text: str | None) -> Any:
    """Parse levers, each as LOW:HIGH or as a count of values."""
    if text is None:
        return None
    from gymnasium.spaces import Box, Discrete, Tuple

    try:
        levers = [part.split(":") for part in text.split(",")]
        return Tuple(
            Box(float(first), float(*rest), (1,), float) if rest else Discrete(int(first))  # type: ignore[arg-type]
            for first, *rest in levers
        )
    except (AssertionError, TypeError, ValueError):
        raise InputError(
            f"--action-space is {text!r}; give LOW:HIGH or a count for each lever, such as 0:1,2."
        ) from None


# These make flags that are typed as text and reach the command already parsed.
number = partial(Option, callback=parsed)
numbers = partial(Option, callback=_values)
kernel = partial(Option, callback=_kernel)

OUTLIERS = "refuse a few rewards that lie far beyond all others, or keep them as real."
LEAVING = "The reward per step of an agent who has left, or ignore."

Policy = Annotated[Path, Argument(help="A policy saved by fit.")]
Backup = Annotated[
    str, Option(help="auto, dynamics to plan in a fitted model, or log to iterate over all rows.")
]
Solver = Annotated[str, Option(help="auto, direct, nystrom or cg.")]
Backend = Annotated[str, Option(help="Kernel products: auto, keops, triton or torch.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or another torch device.")]
Features = Annotated[str, number(help="The length of an embedding, or exact.")]
Inner = Annotated[str, kernel(help="The kernel on agents: NAME or NAME:LENGTHSCALE.")]
Dtype = Annotated[str, Option(help="auto, float32 or float64.")]
Memory = Annotated[str, Option(help="A budget such as 4GiB.")]
Checkpoint = Annotated[
    Path | None, Option(help="A folder for finished work, from which the same command resumes.")
]
Budget = Annotated[float | None, Option(help="The most that agents may cost on average.")]
Total = Annotated[float | None, Option(help="The most that all agents together may cost.")]
Seed = Annotated[int, Option(help="Fixes every random choice.")]
Count = Annotated[int, Option("--n", "--transitions", help="The number of transitions.")]
Agents = Annotated[int, Option(help="Agents seen in each population.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for programs.")]


@dataclass(frozen=True)
class Output:
    """The flags that say what a command prints."""

    progress: Annotated[bool, Option(help="Show progress on standard error.")] = True
    as_json: Json = False

    def show(self, result: Any, text: object) -> None:
        """Print `result` if JSON was asked for, and otherwise `text`."""
        print(to_json(result) if self.as_json else printable(text))


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let `command` take a group of flags as one dataclass. Typer sees a flag for each field."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {k: p.annotation for k, p in own.items() if is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def grouping(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field: given.pop(field) for field in fields[name]})
        command(**given)

    flat = (each for name in own for each in fields.get(name, {name: own[name]}).values())
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in flat]
    grouping.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    grouping.__annotations__ = {each.name: each.annotation for each in parameters}
    return grouping


def to_json(result: Any) -> str:
    return json.dumps(result, indent=2, allow_nan=False)


def require_distinct(out: Path, *given: Path | None, flag: str = "--out") -> None:
    """Refuse an `out` that is one of the `given` inputs, or a data file inside one of them."""
    inputs = [path for path in given if path is not None]
    files = inputs + [file for path in inputs for file in path.rglob("*") if file.suffix != ".mf"]
    if out.exists() and any(path.exists() and out.samefile(path) for path in files):
        raise InputError(f"{flag} {out} would overwrite an input; choose another name.")


def require_new_file(out: Path, *given: Path | None, flag: str = "--out") -> None:
    """Refuse a file that cannot be written, or that is an input, before any work is done."""
    require_writable(out)
    require_distinct(out, *given, flag=flag)


def load_policy(path: Path, only_mffqi: bool = False) -> Any:
    """A model for populations, one for agents, or a rule."""
    policy = mf.load(path)
    if not isinstance(policy, mf.MFFQI | mf.MeanFieldControl | mf.Rule):
        raise InputError(
            f"{path} holds {type(policy).__name__}, not MFFQI; give a policy saved by fit."
        )
    if only_mffqi and not isinstance(policy, mf.MFFQI):
        raise InputError(f"{path} holds {type(policy).__name__}; use predict or evaluate with it.")
    return policy
