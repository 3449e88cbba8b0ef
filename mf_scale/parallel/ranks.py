"""The processes that share a job, and which ones the current call works with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

from mf_scale.errors import InputError
from mf_scale.runtime.host import processes_on_host
from mf_scale.storage import Tree, first_difference

if TYPE_CHECKING:  # The command line starts without torch.
    from torch import Tensor

Reduction = Literal["SUM", "MIN", "MAX"]


class Ranks:
    """The processes of a job, which must all make the same calls in the same order.

    This base class is a single process. `Distributed` overrides it for several.

    Attributes:
        on_this_host: how many ranks share this host's memory.
        exchanged: how many bytes this rank has sent or received.
    """

    rank, size, on_this_host, exchanged = 0, 1, 1, 0

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def part_of(self, count: int) -> slice:
        """This rank's part of range(count)."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def reduce(self, part: "Tensor", how: Reduction = "SUM") -> "Tensor":
        """Reduce every rank's `part` entry by entry. `part` may be overwritten."""
        return part

    def broadcast(self, make: Callable[[], Tree], leader: int = 0) -> Tree:
        """Call `make` on `leader` and give every rank the result. Tensors may move to the CPU."""
        return make()

    def gathered(self, own: Tree) -> list[Tree]:
        return [self.broadcast(lambda: own, leader) for leader in range(self.size)]

    def barrier(self) -> None:
        """Wait until every rank has reached this call."""

    def check(self) -> None:
        """Raise if another rank has failed. Long work calls this between blocks."""

    def require_same(self, own: Tree) -> None:
        for rank, theirs in enumerate(found := self.gathered(own)):
            if difference := first_difference(found[0], theirs):
                raise InputError(
                    f"ranks 0 and {rank} differ in {difference}; give every rank the same source "
                    "and options, or fit separately inside `with mf.alone():`."
                )


SOLO = Ranks()
chosen_ranks: ContextVar[Ranks | None] = ContextVar("ranks", default=None)


@contextmanager
def alone() -> Iterator[None]:
    """Let one rank of a process group make calls that the others do not.

    Returns:
        A context manager, within which calls run in this process only.

    Example:
        >>> with mf.alone():
        ...     mf.embed(mf.envs.make("herding").sample(40, 50))
        Embedded(40 transitions, 512 features)
    """
    with using(SOLO):
        yield


def current_ranks() -> Ranks:
    """The ranks of the enclosing `together` block, or this process alone."""
    return chosen_ranks.get() or SOLO


@contextmanager
def using(ranks: Ranks) -> Iterator[None]:
    token, sharers = chosen_ranks.set(ranks), processes_on_host.set(ranks.on_this_host)
    try:
        yield
    finally:
        chosen_ranks.reset(token)
        processes_on_host.reset(sharers)
