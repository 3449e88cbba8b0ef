"""Transitions whose populations have been summarised."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mf_scale.data.agents import AgentTransitions
from mf_scale.data.batch import Batch
from mf_scale.data.steps import Steps
from mf_scale.data.store import Store
from mf_scale.data.transitions import Transitions, log_of
from mf_scale.embedding.summaries import Summaries
from mf_scale.errors import InputError
from mf_scale.storage import Tree
from mf_scale.storage.archive import write_archive
from mf_scale.storage.files import PathLike, require_writable
from mf_scale.storage.records import from_tree, to_tree
from mf_scale.storage.trees import digest

# A log's populations, before or after the pass over their agents.
Source = Store | Summaries


class Embedded(Batch):
    """A batch made by `embed`. Fits on it never touch an agent again.

    Example:
        >>> batch = mf.embed(mf.envs.make("herding").sample(40, 50), features=64)
        >>> batch[:3].with_rewards([1, 0, 1]).save("batch.mf")
        >>> mf.load("batch.mf").rewards.tolist()
        [1.0, 0.0, 1.0]
    """

    def __init__(self, summaries: Summaries, steps: Steps) -> None:
        # A change in place must not reach the log that was embedded.
        self._summaries, self._steps = summaries, replace(steps, reward=steps.reward.copy())

    def __repr__(self) -> str:
        return f"Embedded({len(self):,} transitions, {self._summaries.embedder.features} features)"

    def save(self, path: PathLike) -> None:
        """Write the batch for `mf.load`, which maps it instead of reading it into memory."""
        require_writable(path)
        summaries, steps = self._summaries, self._steps
        used, renumbered = np.unique([steps.state, steps.next_state], return_inverse=True)
        if len(used) < len(summaries.embeddings):
            summaries = summaries.take(used, Path(path).resolve().parent)
            steps = replace(steps, state=renumbered[0], next_state=renumbered[1])
        write_archive(path, "Embedded", {"summaries": to_tree(summaries), "steps": to_tree(steps)})


def restore_batch(tree: Tree) -> Embedded:
    return Embedded(from_tree(Summaries, tree["summaries"]), from_tree(Steps, tree["steps"]))


def unpack(data: object) -> tuple[Source, Steps]:
    """The populations and the steps of either kind of log."""
    if isinstance(data, Embedded):
        return data._summaries, data._steps
    if isinstance(data, Transitions):
        return log_of(data)[:2]
    if isinstance(data, AgentTransitions):
        raise InputError(
            "data has an action for each agent; fit it with mf.MeanFieldControl. "
            "If a table has one action for each step, read it with step= and without agent=."
        )
    raise InputError(
        f"data is a {type(data).__name__}; give mf.Transitions(states, actions, rewards, "
        "next_states), mf.Transitions.from_chunks(folder) or the result of mf.embed."
    )


def fingerprint(data: object) -> Tree:
    """What tells one log from another. The keys are worded for error messages."""
    source, steps = unpack(data)
    return {
        "the data's length": len(steps),
        "the data's actions, rewards or episodes": digest(to_tree(steps)),
        "the data's populations": source.fingerprint(),
    }
