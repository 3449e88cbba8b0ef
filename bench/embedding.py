"""Mean embeddings at D = 512, beside torch and scikit-learn."""

import math
from functools import partial

import numpy as np
import torch
from sklearn.kernel_approximation import RBFSampler

import mf_scale as mf
from bench.common import best_times, print_table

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
    sums = np.zeros((len(states), sampler.n_components), dtype=np.float32)
    for row, block in blocks(states, size):
        features = sampler.transform(block.reshape(-1, block.shape[2]))
        sums[row : row + len(block)] += features.reshape(*block.shape[:2], -1).sum(axis=1)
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
    torch_peer = partial(with_torch, (2 * math.pi * ours.fitted_.embedder.frequencies).float())
    sklearn_peer = partial(with_scikit_learn, sampler.fit(states[0]))

    # All three must approximate the same kernel. scikit-learn's features are another random draw.
    few = states[:4, :500]
    mine, *theirs = ours.transform(few), torch_peer(few, 512), sklearn_peer(few, 512)
    for other, tolerance in zip(theirs, (1e-4, 0.1), strict=True):
        np.testing.assert_allclose(mine @ mine.T, other @ other.T, atol=tolerance)

    exact = mf.MeanEmbedding(FEATURES, inner=inner, device="cpu", dtype="float64").fit(states)
    # In units of one agent's cosine.
    some = states[: max(1, 2**17 // agents)]
    error = np.abs(ours.transform(states)[: len(some)] - exact.transform(some)).max() * math.sqrt(
        FEATURES / 2
    )

    work = {"mf_scale": partial(ours.transform, states)}
    for name, peer in (("torch", torch_peer), ("scikit-learn", sklearn_peer)):
        work[f"plain {name}"] = partial(peer, states, PLAIN_BLOCK)
        work[f"tuned {name}"] = partial(peer, states, best_block(peer, states))
    own, *others = best_times(work, rounds).values()
    rate = f"{count * agents / own / 1e6:.1f}"
    return [
        f"{count:,} x {agents:,}",
        width,
        rate,
        f"{error:.0e}",
        *(f"{other / own:.1f}" for other in others),
    ]


def report(total: int, rounds: int) -> None:
    print("## Embedding\n")
    peers = [f"x {use} {name}" for name in ("torch", "scikit-learn") for use in ("plain", "tuned")]
    shapes = [(total // 1000, 1000, 2), (total // 1000, 1000, 8), (1, total, 8)]
    shapes += [(count, total // 20, width) for count, width in ((1, 2), (20, 2), (20, 1))]
    print_table(
        ["Populations x agents", "d", "Million agents a second", "Error", *peers],
        [compare(*shape, rounds) for shape in shapes],
    )
