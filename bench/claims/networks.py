"""Neural fitted Q-iteration, on the concatenated agents or through deep sets."""

import time
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

import mf_scale as mf
from bench.peers import dense

_BLOCK = 32  # Populations at a time, outside training.
_HEAD_WIDTH = 64


@dataclass(eq=False)
class Network:
    """Trains by AdamW for `seconds` of CPU time, split evenly between `sweeps` Bellman steps."""

    gamma: float
    seconds: float
    sweeps: int
    seed: int
    rate: float = 0.01
    decay: float = 0.0
    width: int = 16
    batch: int = 32

    def fit(self, data: mf.Transitions) -> Self:
        start = time.process_time()
        torch.manual_seed(self.seed)
        states = dense(data.states)
        self._centre, self._scale = states.mean((0, 1)), states.std((0, 1)).clip(min=1e-6)
        states, next_states = self._standard(states), self._standard(dense(data.next_states))
        # Neither the rewards' origin nor their unit changes the policy, and both slow training.
        rewards = torch.tensor((data.rewards - data.rewards.mean()) / data.rewards.std()).float()
        actions = torch.tensor(data.actions)[:, None]
        self.net = nn.Sequential(
            self.encoder(*states.shape[1:]),
            nn.Linear(self.width, _HEAD_WIDTH),
            nn.ReLU(),
            nn.Linear(_HEAD_WIDTH, int(actions.max()) + 1),
        )
        optimiser = torch.optim.AdamW(self.net.parameters(), weight_decay=self.decay, fused=True)
        for sweep in range(1, self.sweeps + 1):
            later = self._q(self.for_training(next_states)).max(dim=1).values
            # A constant in Q decides nothing, so the network need not chase it.
            targets = rewards + self.gamma * (later - later.mean())
            optimiser.param_groups[0]["lr"] = self.rate * (1 - (sweep - 1) / self.sweeps)
            while time.process_time() - start < self.seconds * sweep / self.sweeps:
                rows = torch.randint(len(states), (self.batch,))
                q = self.net(self.for_training(states[rows])).gather(1, actions[rows])[:, 0]
                optimiser.zero_grad()
                nn.functional.mse_loss(q, targets[rows]).backward()
                optimiser.step()
        return self

    def predict(self, populations: np.ndarray) -> np.ndarray:
        return self._q(self._standard(populations)).argmax(dim=1).numpy()

    def encoder(self, agents: int, columns: int) -> nn.Module:
        """From (m, agents, columns) to (m, width)."""
        raise NotImplementedError

    def for_training(self, populations: Tensor) -> Tensor:
        """The agents that one update sees, in the order that it sees them."""
        raise NotImplementedError

    def _standard(self, populations: np.ndarray) -> Tensor:
        return torch.from_numpy((populations - self._centre) / self._scale).float()

    @torch.no_grad()
    def _q(self, populations: Tensor) -> Tensor:
        return torch.cat([self.net(block) for block in populations.split(_BLOCK)])


@dataclass(eq=False)
class Concatenated(Network):
    """One input for each column of each agent. `shuffle` reorders the agents for every batch."""

    shuffle: bool = True

    def encoder(self, agents: int, columns: int) -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.Linear(agents * columns, self.width), nn.ReLU())

    def for_training(self, populations: Tensor) -> Tensor:
        return populations[:, torch.randperm(populations.shape[1])] if self.shuffle else populations


@dataclass(eq=False)
class DeepSets(Network):
    """The mean of a network over the agents. It trains on at most `most_agents` of them at a time."""

    depth: int = 1
    most_agents: int = 1000

    def encoder(self, agents: int, columns: int) -> nn.Module:
        layers = []
        for inputs in (columns, *[self.width] * (self.depth - 1)):
            layers += [nn.Linear(inputs, self.width), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers, _MeanOfAgents())

    def for_training(self, populations: Tensor) -> Tensor:
        if populations.shape[1] <= self.most_agents:
            return populations
        return populations[:, torch.randperm(populations.shape[1])[: self.most_agents]]


class _MeanOfAgents(nn.Module):
    """Means differ little between populations, so they are rescaled as the first batch suggests.

    Without that the network learns far more slowly, and batch normalisation adds too much noise.
    """

    centre: Tensor | None = None

    def forward(self, features: Tensor) -> Tensor:
        means = features.mean(dim=1)
        if self.centre is None:
            self.centre, self.scale = means.detach().mean(dim=0), means.detach().std(dim=0).mean()
        return (means - self.centre) / self.scale
