"""The timings of `bench.gpu`. Rows are printed one at a time, so a step that is cut off keeps them."""

import math
import os
import sys
from functools import partial

import numpy as np
import torch
from sklearn.base import clone

import mf_scale as mf
from bench.common import best_times, print_row
from bench.engine.regression import LIBRARIES, rms, smooth
from mf_scale.backends.products.choose import BACKENDS, Shape, product_fault
from mf_scale.backends.products.products_torch import TiledProduct, _with_norms
from mf_scale.backends.setup.checks import Unavailable
from mf_scale.backends.setup.keops_setup import lazy_tensor, require_keops
from mf_scale.backends.sums import features_torch
from mf_scale.backends.sums.choose import name_sums
from mf_scale.envs.crowds import Charging
from mf_scale.kernels.base import KERNELS
from mf_scale.runtime.blocks import spans
from mf_scale.runtime.threads import in_parallel

FEATURES = 512


def sized(device, on_gpu, on_cpu):
    return on_gpu if device.type == "cuda" else on_cpu


def header(*names):
    print_row(names)
    print_row(["---"] * len(names))


def timed(device, work, rounds=3):
    """Each entry's best time, until the device has finished."""

    def finished(run):
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    return best_times({name: partial(finished, run) for name, run in work.items()}, rounds)


def ratios(seconds, own, others):
    return [f"{seconds[name] / seconds[own]:.1f}" if name in seconds else "" for name in others]


def normal(device, *shape):
    return torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(0))


def keops_sums(states, angular):
    lazy = lazy_tensor()
    phases = lazy(states[:, None]) | lazy(angular[None, :, None])
    backend = "GPU" if states.is_cuda else "CPU"
    return phases.cos().concat(phases.sin()).sum(dim=2, backend=backend).transpose(1, 2).flatten(1)


def torch_sums(states, angular):
    phases = (states[rows] @ angular.T for rows in spans(len(states), 256))
    return torch.cat([torch.cat([each.cos().sum(1), each.sin().sum(1)], 1) for each in phases])


def embedding(device):
    """`MeanEmbedding` on agents that are on the GPU, beside the bare sums in KeOps and torch."""
    peers = {"KeOps": keops_sums, "torch": torch_sums}
    try:
        require_keops(device)
    except Unavailable as error:
        del peers["KeOps"]
        print(f"KeOps is left out: {error}.\n")
    header(
        "Populations x agents",
        "d",
        "Backend",
        "Billion agents a second",
        "Error",
        "x KeOps",
        "x torch",
    )
    large = [
        (100_000, 1000, 8),
        (100_000, 1000, 2),
        (20_000, 1000, 40),
        (100, 10**6, 8),
        (10**6, 32, 4),
    ]
    for count, agents, width in sized(device, large, [(20, 100, 2)]):
        states = normal(device, count, agents, width)
        ours = mf.MeanEmbedding(FEATURES, inner="rbf", device=device).fit(states[:8, :1000])
        centre, frequencies = (
            each.to(device)
            for each in (ours.fitted_.embedder.centre, ours.fitted_.embedder.frequencies)
        )
        some = states[:16]
        offsets = np.arange(len(some) + 1) * agents
        exact = features_torch.feature_sums(some.flatten(0, 1), offsets, None, centre, frequencies)
        error = (ours.transform(some) * math.sqrt(FEATURES / 2) - exact / agents).abs().max()
        centred = (states - centre.float()).view(-1, min(agents, 1000), width)
        angular = (2 * math.pi * frequencies).T.float().contiguous()
        for peer in peers.values():
            sums = peer(centred[: some.numel() // centred[0].numel()], angular)
            found = sums.view(len(some), -1, FEATURES).sum(1).double()
            torch.testing.assert_close(found / agents, exact / agents, atol=1e-4, rtol=0)
        work = {name: partial(peer, centred, angular) for name, peer in peers.items()}
        seconds = timed(device, work | {"ours": partial(ours.transform, states)}, 2)
        rate = f"{count * agents / seconds['ours'] / 1e9:.2g}"
        row = [f"{count:,} x {agents:,}", width, name_sums(device, torch.float32), rate]
        print_row([*row, f"{error:.0e}", *ratios(seconds, "ours", ["KeOps", "torch"])])


class Float32Tiles(TiledProduct):
    """Tiled torch as a user would write it. The library's own tiles are float64 on a GPU."""

    def __call__(self, x, vectors):
        left, vectors = _with_norms(x, self._centre).float(), vectors.float()
        tiles = (left[rows] @ self._right.T for rows in spans(len(x), 1024))
        return torch.cat([self._kernel.profile(tile) @ vectors for tile in tiles]).double()


def products(device):
    """One product of an n x n kernel matrix with three vectors."""
    header(
        "n",
        "Width",
        "Kernel",
        "dtype",
        "Triton, s",
        "Error",
        "x KeOps",
        "x torch",
        "x float32 torch",
    )
    single, double = torch.float32, torch.float64
    large = [(10**5, 512, "rbf", single)]
    large += [(50_000, w, "matern32", t) for t in (single, double) for w in (8, 32, 96)]
    for count, width, name, dtype in sized(device, large, [(200, 4, "rbf", single)]):
        points, vectors = (
            normal(device, count, width).double() / width**0.5,
            normal(device, count, 3).double(),
        )
        kernel = KERNELS[name]()
        exact = TiledProduct(kernel, points)(points[:64], vectors)
        work, errors = {}, {}
        for backend in ("keops", "triton", "torch", "float32"):
            make = BACKENDS.get(backend, Float32Tiles)
            if backend == "float32" and dtype == double:
                continue
            if backend in BACKENDS and product_fault(
                backend, Shape(kernel, width, 3, dtype, device)
            ):
                continue  # The doctor has said why.
            work[backend] = partial(make(kernel, points, dtype), points, vectors)
            errors[backend] = float((work[backend]()[:64] - exact).norm() / exact.norm())
            assert errors[backend] < 1e-4, errors
        seconds = timed(device, work, 2)
        row = [f"{count:,}", width, name, str(dtype)[6:], f"{seconds['triton']:.3g}"]
        others = ratios(seconds, "triton", ["keops", "torch", "float32"])
        print_row([*row, f"{errors['triton']:.0e}", *others])


def round_trips(device):
    """A step of Nystrom's solver with Triton: two products, or one whose entries are kept."""
    header("Width", "Kept, s", "x two products")
    rows, centres = sized(device, (10**6, 4096), (200, 20))
    for width in sized(device, (16, 32, 64, 128, 512), (4,)):
        x = normal(device, rows, width).double() / width**0.5
        make = partial(BACKENDS["triton"], KERNELS["rbf"](), dtype=torch.float64)
        there, vectors, factors = make(x[:centres]), x[:centres, :1], x[:, :1]

        def twice(x=x, make=make, there=there, vectors=vectors, factors=factors):
            return make(x)(x[:centres], factors * there(x, vectors))

        kept = partial(there.round_trip, x, vectors, factors)
        torch.testing.assert_close(kept(), twice())
        seconds = timed(device, {"kept": kept, "twice": twice}, 1)
        print_row([width, f"{seconds['kept']:.3g}", *ratios(seconds, "kept", ["twice"])])


def herding_log(device, count, agents):
    """Herding, with each agent made of four so that d = 4."""
    env = mf.envs.make("herding")
    states, next_states = torch.empty(2, count, agents, 4, device=device)
    actions, rewards = np.empty(count, np.int64), np.empty(count)
    for rows in spans(count, 50_000):
        part = env.sample(rows.stop - rows.start, 4 * agents, rows.start, device)
        for whole, populations in ((states, part.states), (next_states, part.next_states)):
            whole[rows] = torch.as_tensor(populations.values).view(-1, agents, 4)
        actions[rows], rewards[rows] = part.actions, part.rewards
    return env, mf.Transitions(states, actions, rewards, next_states)


def loss(env, model, agents):
    def policy(states):
        return model.predict(states.reshape(len(states), agents, 4))

    return env.regret(policy, episodes=32, agents=4 * agents)


def whole_fit(device):
    """`MFFQI` on agents that are on the GPU. Each backend's first fit includes compiling."""
    count, agents = sized(device, (10**6, 1000), (150, 20))
    env, data = herding_log(device, count, agents)
    print(f"n = {count:,}, N = {agents:,}, d = 4.\n")
    header("Asked", "Ran", "Seconds", "Embed, tune, prepare, iterate", "Products", "Loss")
    backends = sized(device, ["triton", "triton", "keops", "keops"], [])
    for backend in ["auto"] * sized(device, 2, 1) + backends:
        backup = "auto" if backend == "auto" else "log"  # The backend then works on every row.
        model = mf.MFFQI(env.gamma, backup=backup, backend=backend, device=device)
        seconds = timed(device, {"fit": partial(model.fit, data)}, 1)["fit"]
        summary = model.summary()
        ran = "{embedding}, {solver}, {backend}, {centers} centres".format(**summary["engine"])
        stages = ", ".join(f"{stage:.1f}" for stage in summary["seconds"].values())
        products = summary["engine"]["kernel_products"]
        print_row(
            [backend, ran, f"{seconds:.1f}", stages, products, f"{loss(env, model, agents):.3f}"]
        )


def streaming(device):
    """From the host's memory, beside one copy of the same agents."""
    count = sized(device, 100_000, 20)
    states = normal(device, count, 1000, 8).cpu()
    ours = mf.MeanEmbedding(FEATURES, device=device).fit(states[:8])
    work = {"ours": partial(ours.transform, states), "copy": partial(states.to, device, copy=True)}
    seconds = timed(device, work)
    header("GB", "GB a second", "x a plain copy")
    size = states.nbytes / 1e9
    print_row([f"{size:.2g}", f"{size / seconds['ours']:.1f}", *ratios(seconds, "ours", ["copy"])])


def cg(device):
    """The exact iteration over all rows, to convergence. The first fits compile."""
    env, data = herding_log(device, *sized(device, (10**5, 100), (150, 20)))
    batch, options = mf.embed(data, device=device), {"backup": "log", "solver": "cg", "rank": 8}
    header("Rows", "Backend", "Seconds", "Steps", "Products", "dtype")
    for backend in sized(device, ["triton", "keops"], ["keops"]):
        model = mf.MFFQI(env.gamma, backend=backend, device=device, **options)
        clone(model).set_params(iterations=2).fit(batch[: len(batch) // 20 + 100])
        seconds = timed(device, {"fit": partial(model.fit, batch)}, 1)["fit"]
        engine, steps = model.summary()["engine"], model.summary()["iteration"]["steps"]
        cells = f"{seconds:.1f}", steps, engine["kernel_products"], engine["dtype"]
        print_row([f"{len(batch):,}", backend, *cells])


def regression(device):
    """`KernelRidge` from the host's memory, beside Falkon if that is installed."""
    header("Rows", "Library", "Seconds", "x mf_scale", "Error")
    part, centres = sized(device, (10**6, 2000), (200, 20))
    parts = in_parallel(lambda seed: smooth(part, 10, seed)[:2], range(3, sized(device, 103, 4)))
    x, y = map(np.concatenate, zip(*parts, strict=True))
    new, _, clean = smooth(10_000, 10, 2)
    for rows in sorted({part, len(x)}):
        seconds = {}
        for name in (each for each in LIBRARIES if each != "EigenPro"):
            fit, predict = LIBRARIES[name](x[:rows], y[:rows], 10**0.5, centres, 1e-7, device.type)
            seconds |= timed(device, {name: fit}, 1)
            cells = f"{seconds[name]:.2g}", *ratios(seconds, "mf_scale", [name])
            print_row([f"{rows:,}", name, *cells, f"{rms(np.ravel(predict(new)) - clean):.4f}"])


def estimators(device):
    """The other estimators, from the host's memory."""
    steps, agents = sized(device, (200, 10_000), (4, 50))
    log = Charging().sample(steps, agents)
    sets = log.states.values.reshape(steps, agents, -1)
    works = {
        "MeanFieldControl": lambda where: mf.MeanFieldControl(0, device=where).fit(log),
        "DistributionRidge": lambda where: mf.DistributionRidge(device=where).fit(
            sets.reshape(10 * steps, agents // 10, -1), sets[:, :: agents // 10, 0].ravel()
        ),
        "mmd_test": lambda where: mf.mmd_test(*np.split(log.states.values, 2), device=where),
    }
    header("Estimator", "Agent rows", "Seconds", "x the CPU")
    for name, work in works.items():
        seconds = timed(device, {k: partial(work, k) for k in {device.type, "cpu"}}, 2)
        cells = f"{seconds[device.type]:.2g}", *ratios(seconds, device.type, ["cpu"])
        print_row([name, f"{steps * agents:,}", *cells])


if __name__ == "__main__":
    step, device = sys.argv[1:]
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    print(f"{globals()[step].__doc__}\n")
    globals()[step](torch.device(device))
