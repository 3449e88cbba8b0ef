"""Times the stages of a job and, if asked, shows them on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

Advance = Callable[[int], None]


def ignore(amount: int) -> None:
    """An `Advance` that shows nothing."""


class Progress:
    """Prints one line for each finished stage. On a terminal it also shows a live bar."""

    def __init__(self, show: bool = False) -> None:
        self.show = show
        self.seconds: dict[str, float] = {}

    @contextmanager
    def stage(self, name: str, total: int | None = None) -> Iterator[Advance]:
        start = time.perf_counter()
        with _bar(name, total) if self.show and sys.stderr.isatty() else nullcontext(ignore) as bar:
            yield bar
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start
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
