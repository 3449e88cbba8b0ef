"""The states behind a linear system, against dense algebra and the textbook recursions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal

from mf_scale.dynamics.learning.banded import ChainPosterior
from mf_scale.dynamics.learning.smoothing import smooth
from mf_scale.dynamics.model.chains import Chains, are_first
from mf_scale.dynamics.model.features import Features
from mf_scale.dynamics.model.observed import Layout
from mf_scale.dynamics.model.regressions import Dynamics
from mf_scale.dynamics.model.state_space import StateSpace
from mf_scale.dynamics.planning.filtering import Filter
from mf_scale.dynamics.planning.geometry import Metric
from tests.dynamics.walks import even_noise, observed

# Two columns are seen, and one is hidden. An action works at once, and again a step later.
LAYOUT, STEPS = Layout(seen=2, hidden=1, lags=1), 60
MOVE = np.array([[0.8, 0.1, 0.3], [-0.2, 0.6, 0.0], [0.0, 0.0, 0.9]])
NOW, LATE = np.array([[-0.2, 0, 0], [0.2, 0.1, 0]]), np.array([[0, -0.3, 0], [0.1, 0.3, 0]])
SHOCKS = np.array([[0.05, 0.01, 0], [0.01, 0.04, 0], [0, 0, 0.1]])
NOISE, SHOWN = np.array([[0.09, 0.03], [0.03, 0.16]]), np.eye(2, 3)
PAYS, REWARD_NOISE = np.array([1.0, -0.5, 0.4]), 0.3
START = np.array([0.2, -0.1, 0.0]), np.diag([1.0, 0.7, 0.5])


def episode(seed):
    """What is seen of each step, its agents' number, its action, that action's push and the reward."""
    rng = np.random.default_rng(seed)
    sizes, actions = rng.integers(1, 4, STEPS + 1), rng.integers(2, size=STEPS + 1)
    pushes = NOW[actions] + np.vstack([np.zeros(3), LATE[actions[:-1]]])
    x, seen, rewards = rng.multivariate_normal(*START), [], []
    for size, push in zip(sizes, pushes, strict=True):
        seen.append(rng.multivariate_normal(SHOWN @ x, NOISE / size))
        rewards.append(PAYS @ x + REWARD_NOISE**0.5 * rng.normal())
        x = rng.multivariate_normal(MOVE @ x + push, SHOCKS)
    return np.array(seen), sizes, actions, pushes, np.array(rewards[:-1])


def kalman(seen, sizes, pushes, rewards=()):
    """The filter's means and covariances, and the log likelihood."""
    (mean, covariance), found, likelihood = START, [], 0.0
    for step, (look, size, push) in enumerate(zip(seen, sizes, pushes, strict=True)):
        paid = [([each], PAYS[None], [[REWARD_NOISE]]) for each in rewards[step : step + 1]]
        for value, loadings, noise in [(look, SHOWN, NOISE / size), *paid]:
            spread = loadings @ covariance @ loadings.T + noise
            likelihood += multivariate_normal.logpdf(value, loadings @ mean, spread)
            gain = covariance @ loadings.T @ np.linalg.inv(spread)
            mean = mean + gain @ (value - loadings @ mean)
            covariance = covariance - gain @ loadings @ covariance
        found.append((mean, covariance))
        mean, covariance = MOVE @ mean + push, MOVE @ covariance @ MOVE.T + SHOCKS
    return *map(np.array, zip(*found, strict=True)), likelihood


def rauch_tung_striebel(seen, sizes, pushes, rewards):
    means, covariances, likelihood = kalman(seen, sizes, pushes, rewards)
    for step in reversed(range(STEPS)):
        ahead = MOVE @ covariances[step] @ MOVE.T + SHOCKS
        gain = covariances[step] @ MOVE.T @ np.linalg.inv(ahead)
        means[step] += gain @ (means[step + 1] - MOVE @ means[step] - pushes[step])
        covariances[step] += gain @ (covariances[step + 1] - ahead) @ gain.T
    return means, covariances, likelihood


def chains_of(episodes):
    rows = [
        (seen[:-1], seen[1:], actions[:-1], rewards, np.c_[sizes[:-1], sizes[1:]])
        for seen, sizes, actions, _, rewards in episodes
    ]
    *columns, sizes = map(np.concatenate, zip(*rows, strict=True))
    log = observed(*columns, noise=0.3)
    is_first = are_first(log.before, log.after, np.zeros(len(log), bool))
    return Chains.of(log, is_first, torch.tensor(sizes).double())


@pytest.fixture(scope="module")
def true_model():
    chains = chains_of([episode(0), episode(1)])
    nodes = torch.tensor(np.random.default_rng(0).normal(size=(len(chains.seen), 3)))
    rows = chains.states(LAYOUT, nodes)
    rows.before[::3, 3:] = 0  # Enough unknown actions to pin down what happens after them.
    features = Features.fit(rows, len(rows), is_coarse=True)
    x, past = np.split(rows.before.numpy(), [3], axis=1)
    exact = np.c_[x @ MOVE.T - x + NOW[rows.action] + past @ LATE, x @ PAYS]
    weights = np.linalg.lstsq(features(rows.before, rows.taken).numpy(), exact, rcond=1e-10)[0]
    rough = Dynamics.rough(rows, features)
    fits = zip(rough.posteriors, torch.tensor(weights).T, strict=True)
    covariance = torch.block_diag(torch.tensor(SHOCKS), torch.tensor([[REWARD_NOISE]]).double())
    dynamics = replace(
        rough,
        posteriors=[fit._replace(mean=mean) for fit, mean in fits],
        variance=replace(rough.variance, covariance=covariance, slopes=0 * rough.variance.slopes),
        mean_reward=0.0,
    )
    start = tuple(map(torch.tensor, START))
    return StateSpace(
        dynamics, even_noise(torch.tensor(NOISE)), start, torch.zeros(2).double(), True
    )


@pytest.mark.parametrize(("count", "width", "keep"), [(1, 2, 0.5), (9, 1, 0.5), (150, 3, 0.97)])
def test_the_banded_posterior_is_the_dense_one(count, width, keep):
    rng, size = np.random.default_rng(0), count * width
    root = np.eye(size)
    for node in range(1, count):
        turn = np.linalg.qr(rng.normal(size=(width, width)))[0] * (node != 5)  # A new chain begins.
        root.reshape(count, width, count, width)[node, :, node - 1] = -keep * turn
    precision, pulls = root.T @ root + np.diag(rng.uniform(0, 0.01, size)), rng.normal(size=size)
    nodes = np.arange(count)

    def blocks(matrix, down=0, right=0):
        padded = np.pad(matrix, (0, width)).reshape(count + 1, width, count + 1, width)
        return torch.tensor(padded[nodes + down, :, nodes + right])

    found = ChainPosterior.of(
        blocks(precision), blocks(precision, down=1), torch.tensor(pulls).view(count, width)
    )
    covariance = np.linalg.inv(precision)
    assert_allclose(found.means.flatten(), covariance @ pulls, atol=1e-9)
    assert_allclose(found.covariances, blocks(covariance), atol=1e-9)
    assert_allclose(found.cross, blocks(covariance, right=1), atol=1e-9)
    assert found.log_determinant == pytest.approx(np.linalg.slogdet(precision)[1])


def test_the_smoother_is_that_of_rauch_tung_and_striebel(true_model):
    episodes = [episode(seed) for seed in range(2, 8)]
    chains = chains_of(episodes)
    found = smooth(true_model, chains, torch.zeros(len(chains.seen), 3).double())
    means, covariances, likelihoods = zip(
        *(rauch_tung_striebel(*each[:2], *each[3:]) for each in episodes), strict=True
    )
    assert_allclose(found.path.means, np.concatenate(means), atol=1e-5)
    assert_allclose(found.path.covariances, np.concatenate(covariances), atol=1e-5)
    constant = (chains.seen.numel() + len(chains)) * np.log(2 * np.pi) / 2
    assert found.likelihood - constant == pytest.approx(sum(likelihoods), abs=1e-3)


def filtered(model, seen, sizes, actions):
    tracker = Filter.of(model, Metric(torch.eye(5).double()))
    beliefs = [torch.zeros(1, tracker.width).double()]
    for step in zip(seen, sizes.astype(float), np.r_[-1, actions[:-1]], strict=True):
        beliefs.append(tracker(beliefs[-1], *(torch.tensor(each)[None] for each in step)))
    beliefs = torch.cat(beliefs[1:])
    return tracker.states(beliefs), tracker.covariances(beliefs)


def test_the_filter_is_kalmans(true_model):
    seen, sizes, actions, pushes, _ = episode(2)
    states, covariances = filtered(true_model, seen, sizes, actions)
    expected = kalman(seen, sizes, pushes)
    assert_allclose(states[:, :3], expected[0], atol=1e-6)
    assert_allclose(covariances, expected[1], atol=1e-6)
    assert_array_equal(states[:, 3:], np.vstack([[0, 0], np.eye(2)[actions[:-1]]]))


def test_after_a_jump_the_filter_believes_the_agents(true_model):
    seen, sizes, actions, pushes, _ = episode(2)
    seen[-1, 0] += 10
    states, _ = filtered(true_model, seen, sizes, actions)
    assert states[-1, 0] == pytest.approx(seen[-1, 0], abs=0.2)
    assert kalman(seen, sizes, pushes)[0][-1, 0] < seen[-1, 0] - 1


def test_chains_break_at_gaps_and_endings_and_forget_the_actions_before():
    before, after = np.array([[0.0, 1, 2, 7, 8, 9], [1, 2, 3, 8, 9, 10]])[:, :, None]
    log = observed(before, after, np.array([1, 0, 1, 1, 0, 1]), np.zeros(6), 0.1)
    is_first = are_first(log.before, log.after, np.arange(6) == 4)
    chains = Chains.of(log, is_first, torch.ones(6, 2))
    assert chains.seen[:, 0].tolist() == [0, 1, 2, 3, 7, 8, 9, 9, 10]
    assert chains.past[:, :2].T.tolist() == [[-1, 1, 0, -1, 1, -1], [-1, -1, 1, -1, -1, -1]]
    part = chains.take(torch.tensor([1, 2, 4]))
    assert part.seen[:, 0].tolist() == [1, 2, 3, 8, 9]
    assert part.past[:, 0].tolist() == [1, 0, 1]
