"""Simulators in which each agent has its own action. Their states are few, so their optimum is known."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import MultiDiscrete
from torch import Tensor

from mf_scale.control.budget import Cap
from mf_scale.data.agents import AgentTransitions
from mf_scale.data.populations import Populations
from mf_scale.envs.environment import Environment
from mf_scale.errors import InputError
from mf_scale.runtime.options import checked_seed, one_of, whole_number

_STARTS, _LOOKS, _LEFT_OUT = 6, 8, 0.01
_UPDATES, _RATE = 200, 0.4
_DRIFTS = {"both": (0.8, 0.6), "shares": (0.8, 0.0), "nothing": (0.0, 0.0)}

# From a step's number and (m, S) shares of the states, to (m, S, A) chances of the actions.
Rule = Callable[[int, Tensor], Tensor]


class Flow(Environment):
    """Infinitely many agents, each in one of S states. A joint law has the shape (m, S, A).

    Attributes:
        costs: those of the actions, for problems with a budget.
    """

    costs: tuple[float, ...]
    _states: Tensor  # (S, k) what tells the states apart.

    @abstractmethod
    def _rewards(self, joint: Tensor) -> Tensor:
        """(m, S, A) each agent's."""

    @abstractmethod
    def _moves(self, joint: Tensor) -> Tensor:
        """(m or 1, S, A, S) the chances of each next state."""

    def _looks(self, cells: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """What is observed of agents in those states."""
        return self._states.numpy()[cells].astype(np.float32)

    def sample(
        self, n: int, agents: int, seed: int = 0, *, length: int = 20, varies: str = "both"
    ) -> AgentTransitions:
        """`n` steps in episodes of `length`, each with a fresh sample of `agents` agents.

        The logging rule is random and logistic in the state. Between steps it `varies` its "shares",
        "both" those and which agents get each action, or "nothing".
        """
        n = whole_number("n", n)
        agents = whole_number("agents", agents)
        length = whole_number("length", length)
        rng, episodes = np.random.default_rng(checked_seed(seed)), -(-n // length)
        rules, steps = self._logging_rules(episodes, rng, varies), []
        shares = self._start(episodes, np.random.default_rng([seed, 1]))
        for _ in range(length):
            joint = shares[:, :, None] * next(rules)
            steps.append(self._draw(joint, agents, rng))
            shares = self._after(joint)
        columns = (
            np.stack(each, 1).reshape(-1, *each[0].shape[1:])[:n]
            for each in zip(*steps, strict=True)
        )
        return AgentTransitions(*columns, episodes=np.arange(n) // length)

    def logged_value(self, seed: int = 0, *, varies: str = "both") -> float:
        """That of the rule which `sample` logs with the same arguments."""
        rules = self._logging_rules(_STARTS, np.random.default_rng(checked_seed(seed)), varies)
        return float(self.returns(lambda *_: next(rules)).mean())

    def value(self, model: Any, *, seed: int = 0) -> float:
        """The mean return per agent of a model that sees the whole population, from six fixed starts."""
        rng, states = np.random.default_rng(checked_seed(seed)), len(self._states)
        cells, places = np.arange(states).repeat(_LOOKS), torch.tensor(model.actions_, device="cpu")

        def rule(_: int, shares: Tensor) -> Tensor:
            agents = self._looks(np.tile(cells, (len(shares), 1)), rng)
            found = model.predict_proba(Populations(agents, weights=shares.numpy()[:, cells]))
            chances = torch.from_numpy(found).view(len(shares), states, _LOOKS, -1).mean(2)
            return shares.new_zeros(*shares.shape, len(self.costs)).index_copy(2, places, chances)

        return float(self.returns(rule).mean())

    def optimal_value(self, budget: float | None = None) -> float:
        return _optimum(type(self), self.gamma, budget)

    def regret(self, model: Any, *, seed: int = 0) -> float:
        """The value lost: 0 for the optimum and 1 for random actions, both within the model's budget."""
        return self.regret_of(self.value(model, seed=seed), model.budget)

    def regret_of(self, value: float, budget: float | None = None) -> float:
        even = self._states.new_zeros(_STARTS, len(self._states), len(self.costs))
        at_random = float(self.returns(lambda _, shares: self.capped(even, shares, budget)).mean())
        best = self.optimal_value(budget)
        return (best - value) / (best - at_random)

    @torch.inference_mode(False)
    def planned_value(
        self, budget: float | None = None, *, is_blind: bool = False, is_selfish: bool = False
    ) -> float:
        """That of the best chances for each step and start, by Adam. Blind ones ignore the state."""
        shape = self.steps, _STARTS, 1 if is_blind else len(self._states), len(self.costs)
        logits = self._states.new_zeros(shape, requires_grad=True)
        adam = torch.optim.Adam([logits], _RATE, (0.8, 0.9), 1e-14, maximize=True)

        def rule(plans: tuple[Tensor, ...], step: int, shares: Tensor) -> Tensor:
            return self.capped(plans[step].expand(-1, shares.shape[1], -1), shares, budget)

        for update in range(_UPDATES):
            adam.zero_grad()
            adam.param_groups[0]["lr"] = _RATE * min(1, 2 - 2 * update / _UPDATES)
            value = self.returns(partial(rule, logits.unbind()), is_selfish).mean()
            value.backward()
            adam.step()
        return float(value.detach())

    @property
    def steps(self) -> int:
        return math.ceil(math.log(_LEFT_OUT) / math.log(max(self.gamma, _LEFT_OUT)))

    def returns(self, rule: Rule, is_selfish: bool = False) -> Tensor:
        """From each fixed start. A selfish derivative leaves out each agent's effect on the others."""
        shares = self._start(_STARTS, np.random.default_rng(0))
        total = shares.new_zeros(len(shares))
        for step in range(self.steps):
            joint = shares[:, :, None] * rule(step, shares)
            felt = joint.detach() if is_selfish else joint
            total = total + self.gamma**step * (joint * self._rewards(felt)).sum((1, 2))
            shares = self._after(joint, felt)
        return total

    def capped(self, logits: Tensor, shares: Tensor, budget: float | None) -> Tensor:
        """Their softmax, with the least price on the costly actions that keeps the budget."""
        if budget is None:
            return logits.softmax(2)
        cap, logits = Cap(logits.new_tensor(self.costs)[:, None], budget), logits.mT
        return cap.differentiably(logits, shares, 14).mT.softmax(2)

    @cached_property
    def _standardised(self) -> Tensor:
        return (self._states - self._states.mean(0)) / self._states.std(0)

    def _logging_rules(self, count: int, rng: np.random.Generator, varies: str) -> Iterator[Tensor]:
        """For each step, (count, S, A) chances. Their coefficients drift around usual ones."""
        traits = torch.nn.functional.pad(self._standardised, (1, 0), value=1.0)
        first, rest = _DRIFTS[one_of("varies", varies, _DRIFTS)]
        scales = traits.new_tensor([first] + [rest] * self._standardised.shape[1])[:, None]
        usual = 0.5 * torch.from_numpy(rng.normal(size=(traits.shape[1], len(self.costs))))
        drift = torch.from_numpy(rng.normal(size=(count, *usual.shape)))
        while True:
            drift = 0.6 * drift + 0.8 * torch.from_numpy(rng.normal(size=drift.shape))
            yield (traits @ (usual + scales * drift)).softmax(2)

    def _start(self, count: int, rng: np.random.Generator) -> Tensor:
        slopes = 0.7 * torch.from_numpy(rng.normal(size=(count, self._standardised.shape[1])))
        return (slopes @ self._standardised.T).softmax(1)

    def _after(self, joint: Tensor, felt: Tensor | None = None) -> Tensor:
        moves = self._moves(joint if felt is None else felt).flatten(1, 2)
        return (
            (joint.flatten(1)[:, None] @ moves)[:, 0]
            if len(moves) > 1
            else joint.flatten(1) @ moves[0]
        )

    def _draw(self, joint: Tensor, agents: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Sampled agents' states, actions, rewards and next states."""
        pairs = np.array(
            [
                rng.choice(len(each), agents, p=each / each.sum())
                for each in joint.flatten(1).numpy()
            ]
        )
        cells, actions = np.divmod(pairs, len(self.costs))
        rewards, reached = self._outcomes(joint, cells, actions, rng)
        return self._looks(cells, rng), actions, rewards, self._looks(reached, rng)

    def _outcomes(
        self, joint: Tensor, cells: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        places = np.arange(len(joint))[:, None], cells, actions
        below = self._moves(joint).cumsum(3).expand(len(joint), -1, -1, -1).numpy()[places]
        reached = (rng.random((*cells.shape, 1)) * below[..., -1:] < below).argmax(axis=2)
        return self._rewards(joint).numpy()[places] + 0.1 * rng.normal(size=cells.shape), reached

    @cached_property
    def action_space(self) -> Any:  # type: ignore[override]
        return MultiDiscrete([len(self.costs)] * self.agents)

    def _begin(self, rng: np.random.Generator) -> np.ndarray:
        self._cells = rng.choice(
            len(self._states), (1, self.agents), p=self._start(1, rng)[0].numpy()
        )
        return self._looks(self._cells, rng)[0]

    def _checked(self, action: Any) -> np.ndarray:
        if np.shape(action) != (self.agents,) or not np.isin(action, range(len(self.costs))).all():
            raise InputError(
                f"give each of the {self.agents} agents an action from 0 to {len(self.costs) - 1}."
            )
        return np.asarray(action, np.int64)[None]

    def _act(self, action: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float, bool]:
        joint = np.zeros((1, len(self._states), len(self.costs)))
        np.add.at(joint[0], (self._cells, action), 1 / self.agents)
        rewards, self._cells = self._outcomes(torch.from_numpy(joint), self._cells, action, rng)
        return self._looks(self._cells, rng)[0], float(rewards.mean()), False


@lru_cache(maxsize=16)
def _optimum(kind: type[Flow], gamma: float, budget: float | None) -> float:
    """Without common noise, the best plan for each start is as good as any policy."""
    return kind(gamma).planned_value(budget)
