"""A logged batch of (population, action, reward, next population)."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from mf_scale.data import logs
from mf_scale.data.batch import Batch
from mf_scale.data.chunks import join
from mf_scale.data.labels import are_levers, lever_names, warn_of_spellings
from mf_scale.data.populations import Populations
from mf_scale.data.propensities import are_densities, require_plausible
from mf_scale.data.readers import log_of_arrays, naming, read_log
from mf_scale.data.report import Report
from mf_scale.errors import InputError
from mf_scale.parallel.distributed import together
from mf_scale.runtime.options import one_of
from mf_scale.storage.files import PathLike


class Transitions(Batch):
    """n transitions of a population under one controller.

    `log[rows]` selects some by a slice, integers or a mask. The first seven arguments are also
    attributes, with the states as `Populations`.

    Args:
        states: n populations: an (n, N, d) array, memory map or tensor, a list of (N_i, d) arrays,
            or `Populations`.
        actions: n labels, all numbers or all strings, or (n, k) numbers for k levers.
        rewards: n numbers.
        next_states: the n populations that followed. They need not be the same agents.
        terminals: n flags. Nothing is earned after a flagged transition.
        episodes: n labels that say which transitions belong to one run.
        propensities: n chances with which the logging policy took the logged actions, or densities
            for a dial. For labels it may be (n, A), with a column for each in sorted order.
        allowed_binds: "log" refuses a logged action that the populations' masks forbid. "policy"
            says that the masks are a new rule, which only the learned policy must keep.

    Attributes:
        report: for a result of `read_table`, what became of the table's rows; otherwise None.

    Example:
        >>> states = np.arange(12.0).reshape(3, 4, 1)  # Three steps of four agents.
        >>> log = mf.Transitions.from_trajectories(states, ["on", "off"], [1, 2], episodes=[0, 0, 0])
        >>> log[1:].with_rewards([-2])
        Transitions(1 transitions, 8 agent states, d=1, actions=['off', 'on'])
    """

    report: Report | None = None

    def __init__(
        self,
        states: Any,
        actions: Any,
        rewards: Any,
        next_states: Any,
        terminals: Any = None,
        *,
        episodes: Any = None,
        propensities: Any = None,
        allowed_binds: str = "log",
    ) -> None:
        log = logs.independent(
            states, actions, rewards, next_states, terminals, episodes, propensities
        )
        self._set_log(log, allowed_binds)

    @classmethod
    def from_trajectories(
        cls,
        populations: Any,
        actions: Any,
        rewards: Any,
        *,
        episodes: Any,
        terminals: Any = None,
        propensities: Any = None,
        allowed_binds: str = "log",
    ) -> "Transitions":
        """Join each population to the next one of its episode. Each is held and embedded once.

        `populations` and `episodes` have one row per step, in time order within an episode.
        `actions`, `rewards`, `terminals` and `propensities` describe what followed each step. They
        have either one row per step too, or no row for the last step of each episode.

        The end of an episode is a cut-off, and a last step's action and reward are ignored, unless
        that step is flagged terminal. Then it is a final transition if it has both, and otherwise
        the terminal state that the step before led to.

        Returns:
            The log, with its episodes.
        """
        log = logs.trajectories(populations, actions, rewards, episodes, terminals, propensities)
        return transitions_of(log, allowed_binds, cls)

    @classmethod
    def from_chunks(
        cls, make_iterator: Callable[[], Iterable[Any]] | PathLike, *, allowed_binds: str = "log"
    ) -> "Transitions":
        """Read a log one chunk at a time, so that it need not fit in memory.

        `make_iterator()` yields chunks: `Transitions`, dicts of arrays named as in an .npz file,
        tuples of this class's arguments, or paths. It is called once now, and two or three times
        for a fit. It must give the same chunks each time. A folder of shards can take its place.

        Returns:
            A log for fitting and evaluating. It has no `states` or `next_states`.
        """
        with together():
            if isinstance(make_iterator, str | os.PathLike):
                log = read_log(make_iterator)
            else:
                log = join(partial(_chunks, make_iterator))
        return transitions_of(log, allowed_binds, cls)

    def _set_log(self, log: logs.Log, allowed_binds: str) -> None:
        log.steps.require_consistent(log.store.allowed, checked_binds(allowed_binds) == "log")
        if log.steps.propensity is not None and not are_densities(log.steps.labels):
            require_plausible(log.steps)
        if log.steps.labels.dtype.kind == "U":
            warn_of_spellings("actions", log.steps.labels.tolist())
        self._store, self._steps, self._episodes, self._is_trajectories = log

    def __repr__(self) -> str:
        agents = self._store.sizes[self._steps.used()].sum()
        labels = self._steps.labels
        actions = (
            f"levers={lever_names(labels)}" if are_levers(labels) else f"actions={labels.tolist()}"
        )
        return (
            f"Transitions({len(self):,} transitions, {agents:,} agent states, "
            f"d={self._store.width}, {actions})"
        )

    @property
    def states(self) -> Populations:
        return self._populations("states", self._steps.state)

    @property
    def next_states(self) -> Populations:
        return self._populations("next_states", self._steps.next_state)

    def _populations(self, name: str, numbers: np.ndarray) -> Populations:
        if not isinstance(self._store.parts, list):
            raise InputError(
                f"the {name} of a log in chunks are never whole; use those of a chunk."
            )
        return self._store.take(numbers)


def checked_binds(given: Any) -> str:
    return one_of("allowed_binds", given, ("log", "policy"))


def transitions_of(
    log: logs.Log, allowed_binds: str, kind: type[Transitions] = Transitions
) -> Transitions:
    transitions = kind.__new__(kind)
    transitions._set_log(log, allowed_binds)
    return transitions


def log_of(data: Transitions) -> logs.Log:
    return logs.Log(data._store, data._steps, data._episodes, data._is_trajectories)


def _chunks(make_iterator: Any) -> Iterator[tuple[str, Callable[[], logs.Log]]]:
    if not callable(make_iterator):
        raise InputError(
            f"make_iterator is a {type(make_iterator).__name__}, but the chunks are read more than "
            "once; give a function that starts them anew, such as lambda: chunks(path)."
        )
    chunks = make_iterator()
    if not isinstance(chunks, Iterable):
        raise InputError(f"make_iterator gave a {type(chunks).__name__}; make it yield chunks.")
    for number, chunk in enumerate(chunks):
        if isinstance(chunk, str | os.PathLike):
            yield f"chunk {number} ({chunk})", partial(read_log, chunk)
        else:
            yield f"chunk {number}", partial(_as_log, f"chunk {number}", chunk)


def _as_log(name: str, chunk: Any) -> logs.Log:
    if isinstance(chunk, Transitions):
        return log_of(chunk)
    if isinstance(chunk, Mapping):
        return log_of_arrays(name, chunk)
    if isinstance(chunk, tuple | list) and len(chunk) in (4, 5):
        with naming(name):
            return logs.independent(*chunk)
    raise InputError(
        f"{name} is a {type(chunk).__name__}; give mf.Transitions, a dict of its arguments, or "
        "(states, actions, rewards, next_states)."
    )
