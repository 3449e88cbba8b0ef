"""Mean embeddings at D = 512, beside torch and scikit-learn: python -m bench.embedding"""

import argparse
import math
from functools import partial

import numpy as np
import torch
from sklearn.kernel_approximation import RBFSampler

import mf_scale as mf
from bench.common import best_times, print_hardware, print_table

FEATURES = 512
PLAIN_BLOCK = 2**16  # Agents at a time: 128 MiB of features, as one would batch to bound memory.
CACHE_BLOCKS = (256, 512, 2048, 8192)  # A tuned peer gets the best of these.


def blocks(states: np.ndarray, size: int):
    """(first population, a block of about `size` agents)."""
    count, agents, _ = states.shape
    rows = max(1, size // agents)
    for row in range(0, count, rows):
        for start in range(0, agents, size):
            yield row, states[row : row + rows, start : start + size]


def with_torch(frequencies: torch.Tensor, states: np.ndarray, size: int) -> np.ndarray:
    sums = torch.zeros(len(states), FEATURES)
    for row, block in blocks(states, size):
        phases = torch.from_numpy(block) @ frequencies
        sums[row : row + len(block)] += torch.cat([phases.cos().sum(1), phases.sin().sum(1)], 1)
    return sums.numpy() / (states.shape[1] * math.sqrt(FEATURES / 2))


def with_scikit_learn(sampler: RBFSampler, states: np.ndarray, size: int) -> np.ndarray:
    sums = np.zeros((len(states), FEATURES), dtype=np.float32)
    for row, block in blocks(states, size):
        features = sampler.transform(block.reshape(-1, block.shape[2]))
        sums[row : row + len(block)] += features.reshape(len(block), -1, FEATURES).sum(axis=1)
    return sums / states.shape[1]


def best_block(peer, states: np.ndarray) -> int:
    trial = states[: max(1, 2**17 // states.shape[1]), : 2**17]
    seconds = best_times({size: partial(peer, trial, size) for size in CACHE_BLOCKS}, 3)
    return min(seconds, key=seconds.get)


def compare(count: int, agents: int, width: int, rounds: int) -> list[object]:
    states = np.random.default_rng(0).standard_normal((count, agents, width), dtype=np.float32)
    lengthscale = math.sqrt(2 * width)
    inner = {"name": "rbf", "lengthscale": lengthscale}
    ours = mf.MeanEmbedding(FEATURES, inner=inner, device="cpu").fit(states)
    sampler = RBFSampler(gamma=0.5 / lengthscale**2, n_components=FEATURES, random_state=0)
    torch_peer = partial(with_torch, (2 * math.pi * ours._embedder.frequencies).float())
    sklearn_peer = partial(with_scikit_learn, sampler.fit(states[0]))

    # All three must approximate the same kernel. scikit-learn's features are another random draw.
    few = states[:4, :500]
    mine, *theirs = ours.transform(few), torch_peer(few, 512), sklearn_peer(few, 512)
    for other, tolerance in zip(theirs, (1e-4, 0.1), strict=True):
        np.testing.assert_allclose(mine @ mine.T, other @ other.T, atol=tolerance)

    work = {"mf_scale": partial(ours.transform, states)}
    for name, peer in (("torch", torch_peer), ("scikit-learn", sklearn_peer)):
        work[f"plain {name}"] = partial(peer, states, PLAIN_BLOCK)
        work[f"tuned {name}"] = partial(peer, states, best_block(peer, states))
    own, *others = best_times(work, rounds).values()
    rate = f"{count * agents / own / 1e6:.1f}"
    return [f"{count:,} x {agents:,}", width, rate, *(f"{other / own:.1f}" for other in others)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=2_000_000, help="agents in each batch")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    total = arguments.agents
    print_hardware()
    peers = [f"x {use} {name}" for name in ("torch", "scikit-learn") for use in ("plain", "tuned")]
    print_table(
        ["Populations x agents", "d", "Million agents a second", *peers],
        [
            compare(count, total // count, width, arguments.rounds)
            for count in (total // 1000, 1)
            for width in (2, 8)
        ],
    )


if __name__ == "__main__":
    main()
