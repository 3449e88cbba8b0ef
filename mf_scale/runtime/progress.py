"""Times the stages of a job and, if asked, shows them on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from mf_scale.parallel.ranks import SOLO, Ranks

Advance = Callable[[int], None]


def ignore(amount: int) -> None:
    """The `Advance` of a stage that nobody watches."""


class Progress:
    """A live bar on a terminal; there and in a log, one line for each finished stage.

    Only the leader of `ranks` shows anything. All look for each other's failures as they advance.
    """

    def __init__(self, show: bool = False, ranks: Ranks = SOLO) -> None:
        self.show, self._ranks = show and ranks.is_leader, ranks
        self.seconds: dict[str, float] = {}
        self.exchanged: dict[str, int] = {}

    @contextmanager
    def stage(self, name: str, total: int | None = None) -> Iterator[Advance]:
        start, exchanged = time.perf_counter(), self._ranks.exchanged
        with _bar(name, total) if self.show and sys.stderr.isatty() else nullcontext(ignore) as bar:

            def advance(amount: int) -> None:
                self._ranks.check()
                bar(amount)

            yield advance
        self.seconds[name] = time.perf_counter() - start
        self.exchanged[name] = self._ranks.exchanged - exchanged
        if self.show:
            print(f"{name}: {self.seconds[name]:.2f} s", file=sys.stderr)


@contextmanager
def _bar(name: str, total: int | None) -> Iterator[Advance]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn(name),
        progress.BarColumn(),
        progress.TaskProgressColumn(text_format_no_percentage="{task.completed:,.0f}"),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(name, total=total)
        yield lambda amount: bar.advance(task, amount)
