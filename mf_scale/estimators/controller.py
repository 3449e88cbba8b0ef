"""Acting step by step, with what the episodes' earlier steps have shown."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mf_scale.data.history import Places
from mf_scale.data.populations import Populations
from mf_scale.model.inputs import as_batches
from mf_scale.model.spec import ModelSpec
from mf_scale.policy.episodes import Episodes, joined_places
from mf_scale.policy.greedy import Decisions, GreedyPolicy, Recalled
from mf_scale.runtime.devices import resolve_device
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage import Tree
from mf_scale.storage.archive import write_archive
from mf_scale.storage.files import PathLike, require_writable
from mf_scale.storage.records import from_tree, to_tree


class Controller:
    """Runs a model's policy in m episodes side by side. `MFFQI.controller` makes one.

    A call that raises an error leaves it as it was. Fitting the model again does not change it.

    Example:
        >>> controller = mf.MFFQI(0.5).fit(mf.envs.make("herding").sample(150, 200)).controller()
        >>> crowd = np.random.default_rng(0).normal(size=(200, 1))
        >>> controller.step([crowd + 1.5]), controller.step([crowd - 1.5], taken=[1])
        (array([1]), array([2]))
    """

    def __init__(self, policy: GreedyPolicy, memory: str | float) -> None:
        self._policy, self._budget = policy, memory
        self._episodes: Episodes | None = None

    @explaining_exhaustion()
    def step(
        self,
        populations: Any,
        context: Any = None,
        allowed: Any = None,
        taken: Any = None,
        *,
        steps_left: Any = None,
    ) -> np.ndarray:
        """Act on this step's populations. The other arguments are those of `MFFQI.predict`.

        Episodes keep their order between steps, unless a table names them.

        Args:
            taken: what was really done in place of each action that the last step gave, or None
                where that is unknown. A dict or Series may name the episodes. By default it is
                what a table's action column says, or else the advice. An episode that begins now
                ignores its entry.
            steps_left: by default it counts down from the horizon, or from the last value given.

        Returns:
            An action for each episode.
        """
        batches, places, episodes, recalled = self._look(
            populations, context, allowed, taken, steps_left
        )
        actions, _ = self._policy.choose(
            batches, allowed, self._budget, steps_left=episodes.left, recalled=recalled
        )
        self._episodes = episodes.after(self._policy.actions.places(actions), places)
        return actions

    @explaining_exhaustion()
    def decide(
        self,
        populations: Any,
        context: Any = None,
        allowed: Any = None,
        taken: Any = None,
        *,
        fallback: Any = None,
        steps_left: Any = None,
    ) -> Decisions:
        """Take a `step`, with the checks of `MFFQI.decide`.

        Returns:
            The actions, with their margins and flags.
        """
        batches, places, episodes, recalled = self._look(
            populations, context, allowed, taken, steps_left
        )
        found = self._policy.decide(
            batches, allowed, self._budget, fallback, episodes.left, recalled
        )
        self._episodes = episodes.after(self._policy.actions.places(found.action), places)
        return found

    def reset(self, episodes: Any = None) -> None:
        """Begin all episodes anew, or some: give their places in the last step, or a flag for each.

        After a reset of all, the next step may have any number of episodes.
        """
        self._episodes = (
            None if episodes is None else self._episodes and self._episodes.reset(episodes)
        )

    @explaining_exhaustion()
    def save(self, path: PathLike) -> None:
        """Write the policy and the episodes' state to one file, which `mf.load` opens."""
        require_writable(path)
        tree = {"fitted": to_tree(self._policy), "episodes": to_tree(self._episodes)}
        write_archive(path, "Controller", tree)

    @classmethod
    def from_tree(cls, tree: Tree) -> "Controller":
        kernel = from_tree(ModelSpec, tree["fitted"]["function"]["spec"]).kernel
        policy = from_tree(GreedyPolicy, tree["fitted"], kernel=kernel)
        controller = cls(policy.to(resolve_device("auto")), "auto")
        controller._episodes = from_tree(Episodes, tree["episodes"])
        return controller

    @torch.inference_mode()
    def _look(
        self, populations: Any, context: Any, allowed: Any, taken: Any, steps_left: Any
    ) -> tuple[list[Populations], Places, Episodes, Recalled | None]:
        """The episodes once these populations are seen. Nothing is kept yet."""
        policy = self._policy
        labels = policy.actions.mask_labels if allowed is None else None
        actions = policy.actions if policy.memory or policy.horizon else None
        batches = as_batches(populations, policy.function, context, self._budget, labels, actions)
        places = joined_places(batches)
        episodes = Episodes.continued(self._episodes, policy, batches, places, taken, steps_left)
        if policy.memory is None:
            return batches, places, episodes, None
        seen, sizes = policy.observed(batches, self._budget)
        done = torch.as_tensor(episodes.actions, device=seen.device)
        beliefs = policy.memory.filter(seen.new_tensor(episodes.beliefs), seen, sizes, done)
        recalled = Recalled(seen, beliefs, np.ones(len(seen), bool))
        return batches, places, replace(episodes, beliefs=beliefs.numpy(force=True)), recalled
