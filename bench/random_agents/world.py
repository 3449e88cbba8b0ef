"""The agents of a random problem: their states, moves and rewards, and what is seen of them."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.random_agents.traits import Traits
from mf_scale import Populations
from mf_scale.envs.crowds import chances_near, grid
from mf_scale.envs.flow import Flow, Rule

STARTS, _JUDGED_AGENTS = 6, 60_000
_DRAWS, _LEAST_SPREAD = 100, 0.3
_LEVELS = {1: (9, 15), 2: (5, 9), 3: (4, 5)}  # Of each column, by the number of columns.
# Of the density, which is about 1 where agents spread evenly.
_CROWDING = {
    "linear": lambda density: -density,
    "logarithmic": lambda density: -(density + 0.05).log(),
    "sharing": lambda density: 1.7 / (density + 0.3),
    "threshold": lambda density: -1.5 * ((density - 1.4) / 0.15).sigmoid(),
}
_IRRELEVANT = (
    lambda rng, size: rng.normal(size=size),
    lambda rng, size: rng.lognormal(size=size),
    lambda rng, size: rng.poisson(2, size),
    lambda rng, size: rng.random(size) < 0.2,
)


class World(Flow):
    """Every episode begins with one of six populations, each as likely as the others.

    Attributes:
        usual: (S,) the shares around which those populations lie.
        columns: (S, k) the states, standardised.
        even: (A,) the chances of random actions within the budget.
        effects: (S, A) what each action gains the agent itself, if all act at random from then on.
        spread: that of the `effects`.
    """

    def __init__(self, traits: Traits, rng: np.random.Generator) -> None:
        super().__init__(traits.gamma, traits.agents, traits.length)
        self.traits, self.costs, self._rng = traits, traits.costs, rng
        self.action_names = tuple(map(str, range(len(self.costs))))
        self._draw_states()
        for _ in range(_DRAWS):  # Effects can cancel, which would leave nothing to gain.
            self._draw_agents()
            self._draw_coupling()
            self._calibrate()
            if self.spread > _LEAST_SPREAD * self._unit:
                break
        else:
            raise ValueError(f"actions have hardly any effect with these traits: {traits}")
        self._draw_columns()

    def standardised(self, values: Tensor) -> Tensor:
        values = values - self.usual @ values
        return values / (self.usual @ values.square()).sqrt().clamp(min=1e-9)

    def _normal(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._rng.normal(size=shape))

    def _draw_states(self) -> None:
        rng, roles = self._rng, self.traits.roles
        low, high = _LEVELS[len(roles)]
        self._sizes = np.array(
            [2 if r == "illness" else rng.integers(low, high + 1) for r in roles]
        )
        if len(roles) > 1 and roles[-1] == "trait" and rng.random() < 0.3:
            self._sizes[-1] = 2
        self._states = grid(*map(range, self._sizes)).view(-1, len(roles))
        self._ill = self._states[:, 0] * (roles[0] == "illness")
        bells = -0.3 * (self._standardised - 0.5 * self._normal(len(roles))).square()
        self.usual = (bells[:, int(roles[0] == "illness") :].sum(1) - 1.7 * self._ill).softmax(0)
        self.columns = self.standardised(self._states)
        tilts = 0.25 * self._normal(STARTS, len(roles)) @ self._standardised.T
        self.starts = (self.usual.log() + tilts).softmax(1)

    def _pattern(self, kind: str) -> Tensor:
        """(S,) a standardised function of the state."""
        rng, columns = self._rng, self.columns.T
        first, *rest = columns[rng.permutation(len(columns))]
        if kind == "threshold":
            low, high = float(first.min()), float(first.max()) - 1e-9
            values = first > np.clip(rng.uniform(-0.8, 0.8), low, high)
        elif kind == "interaction":
            values = first * ((rest or [first])[0] + rng.normal())
        else:
            values = first + sum(0.5 * rng.normal() * each for each in rest)
        return rng.choice([-1, 1]) * self.standardised(values.double())

    def _effects(self) -> Tensor:
        """(S, A) a pattern for each action but the first."""
        patterns = [self._pattern(self.traits.effects) for _ in self.costs[1:]]
        return torch.stack([0 * self.usual, *patterns], 1)

    def _draw_agents(self) -> None:
        """The rewards and moves of an agent alone."""
        rng, traits = self._rng, self.traits
        acts = (torch.arange(len(self.costs)) > 0).double()
        pull = rng.uniform(0.1, 0.4)
        # A reward of this size for being in a state is worth about 1 to an agent who is sent there.
        self._lasting = (1 - self.gamma * (1 - pull)) / (self.gamma or 1)
        base = rng.uniform(0.5, 2) * (self._pattern("linear") + 0.5 * self._pattern("interaction"))
        base = base * (self._lasting if {"level", "place"} & set(traits.roles) else 1) / 2
        self._own = base[:, None] + (traits.timing != "delayed") * self._effects()
        self._drifts = torch.ones(*self._own.shape, len(base), dtype=torch.float64)
        for role, size, column in zip(traits.roles, self._sizes, self._states.T, strict=True):
            if role in ("trait", "area"):
                self._drifts *= column[:, None, None] == column
            if role not in ("level", "place"):
                continue
            reach, push = max(size / 6, 1), 0 * acts
            if role == "place":
                goals = torch.from_numpy(rng.permutation(size)[: len(acts)])
                push = acts * (goals - column[:, None]).clamp(-reach, reach)
                best = rng.uniform(0, size - 1)
                appeal = self.standardised((-((column - best) / (0.3 * size)).square() / 2).exp())
                self._own += self._lasting * appeal[:, None]
            elif traits.timing != "immediate":
                push = acts * reach * (0.8 + 0.6 * self._effects()).clamp(0, 2)
                bend = rng.uniform(0, 0.5)
                worth = (column - bend * column.square() / size) / reach
                self._own += 2 * self._lasting * worth[:, None]
            rest = self.usual @ column + 0.15 * size * self._pattern("linear")
            targets = (column + pull * (rest - column))[:, None] + push
            moves = chances_near(targets, torch.arange(size), 0.6 * reach)
            self._drifts *= moves[..., column.long()]

    def _draw_coupling(self) -> None:
        rng, traits, count = self._rng, self.traits, len(self.costs)
        even = self.capped(0 * self._own[None], self.usual[None], traits.budget)
        self.even = even[0, 0]
        self._takes = (torch.arange(count) == 1).double()
        if traits.coupling == "crowding":
            places = self._states[:, : traits.roles.count(traits.roles[0])]
            near = (-(torch.cdist(places, places) / rng.choice([0.2, 0.8])).square() / 2).exp()
            self._near = near / near.mean(0)
        if traits.coupling == "contagion":
            # An action lowers the chance of catching it, and that of passing it on or of staying ill.
            shields, blocks, cures = torch.from_numpy(rng.uniform(0.3, 0.9, (3, count)))
            shields[0] = blocks[0] = cures[0] = 0
            is_cure = torch.from_numpy(rng.random(count) < 0.5)
            recovery, contacts = rng.uniform(0.2, 0.4), (0.4 * self._pattern("linear")).exp()
            self._catches = (contacts * (1 - self._ill))[:, None] * (1 - shields)
            passes = (contacts * self._ill)[:, None] * (1 - blocks * ~is_cure)
            self._passes = recovery * (0.5 + traits.strength) * passes
            stays = self._ill[:, None] * (1 - recovery) * (1 - cures * is_cure)
            self._falls = self._drifts * (2 * self._ill - 1)
            self._drifts = self._drifts * (1 - self._ill) + stays[..., None] * self._falls
            harm = 5 * (0.6 * self._pattern(traits.effects)).clamp(max=1.5).exp()
            self._own -= (self._ill * harm)[:, None]

    def _calibrate(self) -> None:
        """Charge for each action so that it pays for some agents only, and give rewards their unit."""
        rng, joint = self._rng, (self.usual[:, None] * self.even)[None]
        self._unit, moves = 1.0, self._moves(joint)[0]
        ahead = torch.eye(len(moves)) - self.gamma * self.even @ moves

        def values() -> Tensor:
            return torch.linalg.solve(ahead, self._rewards(joint)[0] @ self.even)

        q = self._rewards(joint)[0] + self.gamma * moves @ values()
        effects = q - q[:, :1]
        means = self.usual @ effects
        spreads = (self.usual @ (effects - means).square()).sqrt()
        leads = rng.uniform(*((0, 1.5) if self.traits.budget else (-0.5, 0.7)), len(means))
        fees = means - torch.from_numpy(leads) * spreads
        self._own += 3 * rng.normal() - fees
        self._unit = 10 ** rng.uniform(-1, 2)
        self.effects = self._unit * (effects - fees)
        self.spread = self._unit * float(spreads[1:].mean())
        self._last_values, self._is_skewed = values(), rng.random() < 0.3

    def _draw_columns(self) -> None:
        rng, traits = self._rng, self.traits
        width = len(traits.roles) + traits.irrelevant
        self._jitter = rng.choice([0.3, 0.49]) * (self._sizes > 2)
        self._extras = [
            _IRRELEVANT[k] for k in rng.integers(len(_IRRELEVANT), size=traits.irrelevant)
        ]
        self._scales = 10 ** rng.uniform(-2, 3, width)
        self._offsets = rng.choice([0, 0, -3, 20], width)
        is_fixed = [role in ("trait", "area") for role in traits.roles]
        self._order = rng.permutation(width)
        self._is_fixed = np.r_[is_fixed, rng.random(traits.irrelevant) < 0.5].astype(bool)[
            self._order
        ]

    def _looks(self, cells: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        states = self._states.numpy()[cells]
        states = states + self._jitter * rng.uniform(-1, 1, states.shape)
        columns = [states, *(draw(rng, (*cells.shape, 1)) for draw in self._extras)]
        seen = (np.concatenate(columns, -1) + self._offsets) * self._scales
        return seen[..., self._order].astype(np.float32)

    def cells_of(self, agents: np.ndarray) -> np.ndarray:
        """The states of observed agents. The jitter is too small to hide them."""
        states = np.asarray(agents)[..., self._order.argsort()] / self._scales - self._offsets
        levels = np.moveaxis(states[..., : len(self._sizes)].round().astype(int), -1, 0)
        return np.ravel_multi_index(tuple(levels), self._sizes, mode="clip")

    def _rewards(self, joint: Tensor) -> Tensor:
        traits, felt = self.traits, joint.new_zeros(len(joint), 1, 1)
        if traits.coupling == "price":
            load = joint[:, :, 1].sum(1)[:, None, None] / self.even[1]
            felt = -load * (self._takes if traits.crowd == "takers" else self.even[1] * load / 2)
        elif traits.coupling == "crowding" and traits.crowd == "takers":
            density = joint[:, :, 1] @ self._near / self.even[1]
            felt = _CROWDING[traits.shape](density)[..., None] * self._takes
        elif traits.coupling == "crowding":
            felt = self._lasting * _CROWDING[traits.shape](joint.sum(2) @ self._near)[..., None]
        return self._unit * self._own.add(felt, alpha=traits.strength)

    def _caught(self, joint: Tensor) -> Tensor:
        exposure = 0.02 + joint.flatten(1) @ self._passes.flatten()
        return 1 - (-exposure[:, None, None] * self._catches).exp()

    def _moves(self, joint: Tensor) -> Tensor:
        if self.traits.coupling != "contagion":
            return self._drifts[None]
        return self._drifts + self._caught(joint)[..., None] * self._falls

    def _after(self, joint: Tensor, felt: Tensor | None = None) -> Tensor:
        """As with `_moves`, but without a matrix for each population."""
        after = joint.flatten(1) @ self._drifts.flatten(0, 1)
        if self.traits.coupling != "contagion":
            return after
        caught = joint * self._caught(joint if felt is None else felt)
        return after + caught.flatten(1) @ self._falls.flatten(0, 1)

    def _outcomes(
        self, joint: Tensor, cells: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        _, reached = super()._outcomes(joint, cells, actions, rng)
        means = self._rewards(joint).numpy()[np.arange(len(joint))[:, None], cells, actions]
        size = cells.shape
        noise = rng.exponential(size=size) - 1 if self._is_skewed else rng.normal(size=size)
        return means + self.traits.noise * self.spread * noise, reached

    def _start(self, count: int, rng: np.random.Generator) -> Tensor:
        return self.starts[rng.integers(STARTS, size=count)]

    def record(self, rule: Rule, rng: np.random.Generator) -> list[np.ndarray]:
        """Whole episodes: the steps' states, actions, rewards, next states and propensities."""
        episodes, steps = math.ceil(self.traits.steps / self.length), []
        shares = self._start(episodes, rng)
        for step in range(self.length):
            chances = rule(step, shares)
            joint = shares[:, :, None] * chances
            states, actions, rewards, after = self._draw(joint, self.agents, rng)
            taken = chances.numpy()[np.arange(episodes)[:, None], self.cells_of(states), actions]
            steps.append((states, actions, rewards, np.where(self._is_fixed, states, after), taken))
            shares = self._after(joint)
        return [np.concatenate(np.stack(each, 1)) for each in zip(*steps, strict=True)]

    def value(self, model: Any, *, seed: int = 0) -> float:
        """The more a step counts, the more agents of each state the model is asked about."""
        rng, states, gamma = np.random.default_rng(seed), len(self.usual), self.gamma

        def rule(step: int, shares: Tensor) -> Tensor:
            looks = max(round(_JUDGED_AGENTS * (1 - gamma) * gamma**step / shares.numel()), 2)
            cells = np.arange(states).repeat(looks)
            agents = self._looks(np.tile(cells, (STARTS, 1)), rng)
            found = model.predict_proba(Populations(agents, weights=shares.numpy()[:, cells]))
            chances = np.zeros((STARTS, states, len(self.costs)))
            chances[..., model.actions_] = found.reshape(STARTS, states, looks, -1).mean(2)
            return torch.from_numpy(chances)

        return float(self.returns(rule).mean())

    def returns(self, rule: Rule, is_selfish: bool = False, repeats: int = 1) -> Tensor:
        """From each start, `repeats` times. The last 1% of the discount counts as for random actions."""
        shares, total = self.starts.repeat(repeats, 1), 0
        for step in range(self.steps):
            joint = shares[:, :, None] * rule(step, shares)
            felt = joint.detach() if is_selfish else joint
            total = total + self.gamma**step * (joint * self._rewards(felt)).sum((1, 2))
            shares = self._after(joint, felt)
        return total + self.gamma**self.steps * shares @ self._last_values

    def capped(self, logits: Tensor, shares: Tensor, budget: Tensor | float | None) -> Tensor:
        """Their softmax, at the price that spends just the `budget` in each population.

        The truth has its own search for that price, so that it shares no fault with the library.
        """
        if budget is None:
            return logits.mT.softmax(1).mT  # It is slow along a short last axis.
        costs, limit = np.array(self.costs), torch.as_tensor(budget, dtype=torch.float64)
        price = _price(
            logits.detach().numpy(), shares.detach().numpy(), costs, limit.detach().numpy()
        )
        chances = (logits - torch.from_numpy(price[:, None, None] * costs)).mT.softmax(1).mT
        # A step of Newton's method makes the cost exact, and gives the price its derivative.
        spent = chances @ torch.from_numpy(costs)
        slopes = (chances * (torch.from_numpy(costs) - spent[..., None])).detach()
        slope = (shares.detach() * (slopes @ torch.from_numpy(costs))).sum(1)
        return chances - (((shares * spent).sum(1) - limit) / slope)[:, None, None] * slopes


def _price(
    logits: np.ndarray, shares: np.ndarray, costs: np.ndarray, limit: np.ndarray
) -> np.ndarray:
    """By Newton's method on the logarithm of the cost, in steps that halve when they overshoot."""
    odds, powers = np.exp(logits).transpose(0, 2, 1), costs ** np.arange(3)[:, None]
    price, step, reach = np.zeros(len(shares)), 0, 4
    while True:
        sums = (np.exp(-price[:, None, None] * costs) * powers) @ odds
        means, squares = sums[:, 1] / sums[:, 0], sums[:, 2] / sums[:, 0]
        spent, slope = (shares * means).sum(1), (shares * (squares - means**2)).sum(1)
        wanted = np.log(spent / limit) * spent / slope
        if not np.abs(wanted).max() > 0.01:
            return price
        reach = np.where(wanted * step < 0, reach / 2, reach)
        step = np.clip(wanted, -reach, reach)
        price += step
