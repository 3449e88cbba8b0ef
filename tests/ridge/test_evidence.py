"""Block ridge regression against dense formulas and scikit-learn."""

import numpy as np
import torch
from numpy.testing import assert_allclose
from sklearn.linear_model import BayesianRidge

from mf_scale.ridge.evidence import BlockRidge, Posterior, maximise_evidence


def problem(seed=0):
    rng = np.random.default_rng(seed)
    useful, useless = rng.normal(size=(2, 400, 20))
    return useful, useless, useful @ rng.normal(size=20) + 2 * rng.normal(size=400)


def test_one_block_gives_scikit_learns_bayesian_ridge():
    useful, _, y = problem()
    fit = BlockRidge.fit([torch.tensor(useful)], torch.tensor(y)[:, None])
    peer = BayesianRidge(fit_intercept=False).fit(useful, y)
    assert_allclose(fit.posteriors[0].mean, peer.coef_, atol=5e-3)
    assert_allclose(fit.left_out_variances, 1 / peer.alpha_, rtol=0.06)


def test_a_useless_block_is_shrunk_far_more_than_a_useful_one():
    useful, useless, y = map(torch.tensor, problem())
    priors = BlockRidge.fit([useful, useless], y[:, None]).posteriors[0].priors
    assert priors[1] < 0.03 * priors[0]


def test_targets_that_share_a_prior_recover_their_weights_variance():
    rng, design = np.random.default_rng(1), problem()[0]
    targets = design @ rng.normal(0, 0.05, (20, 100)) + rng.normal(size=(400, 100))
    gram, moment = torch.tensor(design.T @ design), torch.tensor(design.T @ targets)
    fit = maximise_evidence(gram, moment, torch.zeros(20).long(), steps=30)
    # The prior's own weight is that of one parameter, which shrinks it by about a fifth here.
    assert 0.7 < fit.priors / 0.05**2 < 1.05
    assert_allclose(
        fit.mean, torch.linalg.solve(gram + torch.eye(20).double() / fit.priors, moment), atol=1e-6
    )


def test_draws_have_the_posteriors_covariance():
    useful, _, y = map(torch.tensor, problem())
    gram, blocks, priors = useful.T @ useful, torch.arange(20) // 10, torch.tensor([0.5, 0.01])
    posterior = Posterior.of(gram, useful.T @ y, blocks, priors.double(), y.var())
    root = posterior.deviations(torch.eye(20).double())
    assert_allclose(root @ root.T, (gram + (1 / priors[blocks]).diag()).inverse(), atol=1e-8)
