"""The `mf-scale` command. Each command imports the library only when it runs, so help is quick."""

import sys
import warnings
from typing import Any

import typer

from mf_scale.cli.demo import demo
from mf_scale.cli.doctor import doctor
from mf_scale.cli.embed import concat, embed
from mf_scale.cli.evaluate import evaluate, report
from mf_scale.cli.fit import fit
from mf_scale.cli.flags import with_groups
from mf_scale.cli.predict import export, predict
from mf_scale.cli.simulate import simulate
from mf_scale.errors import InputError
from mf_scale.parallel.signals import Signals
from mf_scale.runtime.text import printable
from mf_scale.version import __version__

# The module that defines UsageError differs between typer's releases.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (demo, simulate, embed, concat, fit, predict, evaluate, report, export, doctor):
    app.command()(with_groups(command))


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: bool = typer.Option(False, "--version", help="Print the version."),
) -> None:
    """Learn how to steer a large population from logged data."""
    if version:
        print(f"mf-scale {__version__}")
    elif context.invoked_subcommand is None:
        print(context.get_help())


def main(arguments: list[str] | None = None) -> int:
    """Run the command line and return its exit status: 2 for bad input, 1 for a system failure."""
    try:
        # SIGTERM then unwinds as Ctrl-C does, which removes half-written files.
        with Signals(listens=True), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return app(arguments, prog_name="mf-scale", standalone_mode=False) or 0
    except InputError as error:
        return _fail(error, 2)
    except _UsageError as error:
        return _fail(f"{error.format_message()} See mf-scale --help.", 2)
    except (OSError, MemoryError) as error:
        return _fail(error, 1)


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print("warning:", printable(message), file=sys.stderr)


def _fail(message: object, status: int) -> int:
    print("error:", *map(printable, str(message).split()), file=sys.stderr)
    return status
