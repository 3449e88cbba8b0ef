"""Fitted Q-iteration as one would write it with other libraries: a regression per action and step."""

import math
import time
from importlib.util import find_spec

import numpy as np
import torch
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from bench.embedding import with_scikit_learn

CENTRES = 500
NOISE = 1.0  # n * ridge. Of the powers of ten, it gave scikit-learn its best policy.


def dense(populations):
    return populations.values.reshape(len(populations), -1, populations.width)


def median_distance(points):
    return float(np.median(pdist(points[:1000])))


class Peer:
    """Stops early once its steps have taken `patience` seconds. `skipped` estimates the rest."""

    most_rows = math.inf

    def __init__(self, gamma, iterations=100, features=512, seed=0, patience=math.inf):
        self.gamma, self.iterations, self.features = gamma, iterations, features
        self.seed, self.patience = seed, patience

    def fit(self, data):
        states, next_states = dense(data.states), dense(data.next_states)
        self.describe = self.describer(states)
        return self.fit_described(data, self.describe(states), self.describe(next_states))

    def fit_described(self, data, states, next_states):
        self.lift = self.lifter(states)
        states, next_states = self.lift(states), self.lift(next_states)
        self.actions_, targets = np.unique(data.actions), data.rewards
        takers = [data.actions == action for action in self.actions_]
        inputs = [states[rows] for rows in takers]
        start = time.perf_counter()
        for step in range(1, self.iterations + 1):
            self.fits = [
                self.regress(x, targets[rows]) for x, rows in zip(inputs, takers, strict=True)
            ]
            targets = data.rewards + self.gamma * ~data.terminals * self._q(next_states).max(axis=1)
            self.steps, spent = step, time.perf_counter() - start
            if step == 1:
                first = spent  # It may include work that later steps reuse.
            elif spent > self.patience:
                break
        self.skipped = (spent - first) / max(self.steps - 1, 1) * (self.iterations - self.steps)
        return self

    def q_values(self, populations):
        return self._q(self.lift(self.describe(populations)))

    def predict(self, populations):
        return self.actions_[self.q_values(populations).argmax(axis=1)]

    def _q(self, inputs):
        return np.column_stack([fit(inputs) for fit in self.fits])

    def describer(self, states):
        """From populations to vectors: `RBFSampler` in float32, in blocks that suit the cache."""
        sample = states[:, :32].reshape(-1, states.shape[2])
        scaler = StandardScaler().fit(sample)
        shuffled = np.random.default_rng(self.seed).permutation(scaler.transform(sample))
        gamma = 0.5 / median_distance(shuffled) ** 2
        sampler = RBFSampler(gamma=gamma, n_components=self.features, random_state=self.seed).fit(
            shuffled
        )
        # Scaling the frequencies spares a scaled copy of the agents.
        sampler.random_weights_ /= scaler.scale_[:, None]
        return lambda populations: with_scikit_learn(sampler, populations, 2048)

    def lifter(self, vectors):
        """All that need be done to the vectors only once."""
        scale = median_distance(vectors)
        return lambda given: torch.from_numpy(given / scale)

    def regress(self, inputs, targets):
        """The fitted function."""
        raise NotImplementedError


class ScikitLearn(Peer):
    """Nystroem features computed once, then `Ridge`, in float32."""

    def lifter(self, vectors):
        gamma = 0.5 / median_distance(vectors) ** 2
        centres = min(CENTRES, len(vectors))
        return (
            Nystroem(gamma=gamma, n_components=centres, random_state=self.seed)
            .fit(vectors)
            .transform
        )

    def regress(self, inputs, targets):
        return Ridge(NOISE).fit(inputs, targets).predict


def summarise(populations):
    """Per column, the mean, spread, skew, kurtosis and five quantiles. One agent stays as it is."""
    if populations.shape[1] == 1:
        return populations[:, 0]
    values = np.sort(populations.transpose(0, 2, 1).astype(np.float64, order="C"), axis=2)
    mean, spread = values.mean(axis=2), values.std(axis=2)
    standard = (values - mean[:, :, None]) / np.maximum(spread, 1e-12)[:, :, None]
    square = standard * standard
    ranks = (np.array([0.05, 0.25, 0.5, 0.75, 0.95]) * values.shape[2]).astype(int)
    shape = [(square * standard).mean(axis=2), (square * square).mean(axis=2)]
    return np.column_stack([mean, spread, *shape, values[:, :, ranks].reshape(len(values), -1)])


class ExtraTrees(Peer):
    """30 trees on summary statistics."""

    def describer(self, states):
        # Sampled agents are noisy and need averaging; a fully observed one does not.
        self.leaf = 2 if states.shape[1] == 1 else 5
        return summarise

    def lifter(self, vectors):
        return lambda given: given.astype(np.float32)

    def regress(self, inputs, targets):
        forest = ExtraTreesRegressor(
            30, min_samples_leaf=self.leaf, random_state=self.seed, n_jobs=torch.get_num_threads()
        )
        return forest.fit(inputs, targets).predict


class KeOps(Peer):
    """The exact system by `LazyTensor.solve`, on 16 principal components, since KeOps slows with width."""

    most_rows = 3000

    def lifter(self, vectors):
        components, scale = PCA(16, random_state=self.seed).fit(vectors), median_distance(vectors)
        return lambda given: (
            torch.from_numpy(components.transform(given) / scale).float().contiguous()
        )

    def regress(self, inputs, targets):
        from pykeops.torch import LazyTensor

        def kernel(x):
            return (-LazyTensor(x[:, None]).sqdist(LazyTensor(inputs[None])) / 2).exp()

        level = targets.mean()
        centred = torch.from_numpy(targets - level).float()[:, None]
        coefficients = kernel(inputs).solve(centred, alpha=NOISE, eps=1e-4)
        return lambda x: level + (kernel(x) @ coefficients)[:, 0].numpy()


class GPyTorch(Peer):
    """A sparse Gaussian process with fixed settings, and no variances."""

    def regress(self, inputs, targets):
        import gpytorch

        level, likelihood = targets.mean(), gpytorch.likelihoods.GaussianLikelihood()
        likelihood.noise = NOISE

        class Process(gpytorch.models.ExactGP):
            def forward(self, x):
                return gpytorch.distributions.MultivariateNormal(
                    x.new_zeros(len(x)), self.kernel(x)
                )

        process, rbf = (
            Process(inputs, torch.from_numpy(targets - level).float(), likelihood),
            gpytorch.kernels.RBFKernel(),
        )
        rbf.lengthscale = 1.0
        process.kernel = gpytorch.kernels.InducingPointKernel(rbf, inputs[:CENTRES], likelihood)

        def predict(x):
            settings = gpytorch.settings
            with (
                torch.no_grad(),
                settings.skip_posterior_variances(),
                settings.sgpr_diagonal_correction(False),
            ):
                return level + process.eval()(x).mean.numpy()

        return predict


class Falkon(Peer):
    """Each action keeps its centres, preconditioner, kernel blocks and last solution."""

    def lifter(self, vectors):
        self.solvers, self.blocks = {}, {}
        return super().lifter(vectors)

    def regress(self, inputs, targets):
        import falkon

        level = targets.mean()
        centred = torch.from_numpy(targets - level).float()[:, None]
        if id(inputs) not in self.solvers:
            options = falkon.FalkonOptions(
                use_cpu=True, keops_active="no", store_kernel_d_threshold=0, cg_tolerance=1e-4
            )
            kernel, centres = falkon.kernels.GaussianKernel(1.0, options), min(CENTRES, len(inputs))
            model = falkon.Falkon(
                kernel, NOISE / len(inputs), centres, seed=self.seed, options=options
            )
            model.fit(inputs, centred)
            self.solvers[id(inputs)] = model, model.init_kernel_matrix(inputs, model.ny_points_)
        model, stored = self.solvers[id(inputs)]
        with torch.inference_mode():
            alpha, model.beta_ = model.run_solver(
                False, stored, inputs, centred, model.ny_points_, model.beta_, None
            )

        def predict(x):
            if self.blocks.get(id(inputs), [None])[0] is not x:
                self.blocks[id(inputs)] = x, model.kernel(x, model.ny_points_)
            return level + (self.blocks[id(inputs)][1] @ alpha)[:, 0].numpy()

        return predict


PEERS = {
    "scikit-learn": ScikitLearn,
    "extra trees": ExtraTrees,
    "gpytorch": GPyTorch,
    "pykeops": KeOps,
}
if find_spec("falkon"):
    PEERS["Falkon"] = Falkon
