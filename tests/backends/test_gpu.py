"""The GPU path: on a GPU where there is one, and otherwise on the stand-in."""

import json
import os
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.overrides import TorchFunctionMode

import mf_scale as mf
from mf_scale.backends.products import choose as products
from mf_scale.backends.products.choose import BACKENDS, Shape, checked, choose_backend
from mf_scale.backends.sums import choose as features
from mf_scale.cli import main
from mf_scale.dynamics.learning import learn
from mf_scale.dynamics.learning.em import ChainFit
from mf_scale.dynamics.model.chains import Chains
from mf_scale.embedding.options import EmbeddingOptions
from mf_scale.errors import report_fallback
from mf_scale.kernels.base import KERNELS
from mf_scale.parallel import job
from mf_scale.parallel.partition import UNSHARED
from mf_scale.ridge.plan import SolverPlan
from mf_scale.ridge.solvers.krylov import Krylov
from mf_scale.runtime.transfers import send
from tests import alarms, oracle, samples
from tests.dynamics import walks
from tests.fake_gpu import CUDA, FakeGpu
from tests.parallel.ranks import free_port
from tests.precision import only_float64_products
from tests.shards import shorten_long_logs

pytest.importorskip("triton")
from mf_scale.backends.products import products_triton
from mf_scale.backends.sums import features_triton

pytestmark = alarms.few_agents  # Triton's interpreter could not afford more.

HAS_GPU = torch.cuda.is_available()
LOG = samples.log(count=60, agents=8)
OPTIONS = {"gamma": 0.5, "rank": 3, **samples.FIXED, "ridge": 1e-3}
PROBES = samples.gaussians(5, 8, seed=99)


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    for remembered in (features.sums_fault, products.product_fault, report_fallback):
        remembered.cache_clear()
    monkeypatch.setattr(features, "_FALLEN_BACK", set())
    if HAS_GPU:
        yield None
    else:
        with FakeGpu(monkeypatch) as fake:
            yield fake
    products.product_fault.cache_clear()


@pytest.fixture
def waits(gpu):
    """Counts how often a function makes the host wait for all of the GPU's work."""

    def count(function):
        if gpu is not None:
            before = gpu.waits
            function()
            return gpu.waits - before
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    return count


class Cramped(TorchFunctionMode):
    """Runs out of memory at any new tensor over `most` bytes that one of `functions` makes."""

    def __init__(self, most, *functions):
        super().__init__()
        self.most, self.functions, self.refusals = most, functions, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.__name__ in self.functions and result.is_cuda and result.nbytes > self.most:
            self.refusals += 1
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return result


def fit(device="cuda", data=None, **options):
    return mf.MFFQI(**OPTIONS | options, device=device).fit(data or mf.Transitions(**LOG))


def assert_same_q(model, other):
    assert_allclose(model.q_values(PROBES), other.q_values(PROBES), atol=5e-4, rtol=0)


def test_fitted_dynamics_give_the_cpus_answer():
    batch = mf.embed(mf.Transitions(**samples.log(300)), features=16, device="cpu")
    model, other = (mf.MFFQI(0.5, device=each).fit(batch) for each in ("cuda", "cpu"))
    assert (model.settings_["view"], model.summary()["engine"]["solver"]) == ("latent", "direct")
    assert_same_q(model, other)
    assert_array_equal(model.decide(PROBES).action, other.predict(PROBES))


@pytest.mark.parametrize("hidden", [0, 1])
def test_the_pass_over_a_long_logs_states_runs_on_the_gpu(hidden):
    """Single steps are taken as they were seen, and with a hidden cause they are smoothed."""
    rng = np.random.default_rng(0)
    before, shocks = rng.normal(size=(2, 120, 2))
    log = walks.observed(
        before, 0.8 * before + shocks, rng.integers(2, size=120), before[:, 0], 0.3
    )
    chains = Chains.of(log, torch.ones(120).bool(), torch.ones(120, 2).double())
    guess = torch.tensor(rng.normal(size=(120, hidden)))
    parts = [chains.take(rows) for rows in torch.arange(120).chunk(2)]
    first = ChainFit.first(parts[0], 0, walks.even_noise(log.noise), guess).improved(1)
    with patch.object(learn, "with_weights", wraps=learn.with_weights) as solves:
        found, expected = (
            learn._last_pass(first, parts, torch.device(k))[2] for k in ("cuda", "cpu")
        )
    assert solves.call_args_list[0].args[1].is_cuda
    assert_allclose(found, expected, atol=1e-8)


@pytest.mark.parametrize(
    ("options", "ran"),
    [
        ({}, ("direct", "torch", "float64")),
        ({"solver": "cg"}, ("cg", "triton", "float32")),
        ({"centers": 60}, ("nystrom", "triton", "float64")),
        ({"backend": "keops"}, ("cg", "keops", "float32")),
        ({"backend": "keops", "centers": 60}, ("nystrom", "keops", "float64")),
        ({"backend": "torch"}, ("cg", "torch", "float64")),
        ({"backend": "torch", "centers": 60, "iterations": 30}, ("nystrom", "torch", "float64")),
    ],
)
def test_every_engine_gives_the_cpus_answer(options, ran):
    model = fit(**options)
    engine = model.summary()["engine"]
    assert (engine["solver"], engine["backend"], engine["dtype"]) == ran
    assert (engine["embedding"], engine["device"]) == ("triton", "cuda:0")
    assert_same_q(model, fit("cpu", dtype="float64"))


@pytest.mark.parametrize("variant", ["default", "paper"])
def test_tuning_context_masks_and_weights(variant):
    rng = np.random.default_rng(0)
    extras = {
        "weights": rng.random((60, 8)),
        "context": rng.random(60),
        "allowed": np.ones((60, 3)),
    }
    log = LOG | {key: mf.Populations(LOG[key], **extras) for key in ("states", "next_states")}
    on_gpu, on_cpu = (
        samples.on_the_log(
            0.5, features=16, variant=variant, backend="torch", dtype="float64", device=device
        )
        .fit(mf.Transitions(**log))
        .q_values(PROBES, context=np.zeros(5))
        for device in ("cuda", "cpu")
    )
    assert_allclose(on_gpu, on_cpu, atol=1e-3, rtol=0)


def test_the_regression_alone():
    on_gpu, on_cpu = (
        mf.DistributionRidge(features=16, backend="torch", dtype="float64", device=device)
        .fit(LOG["states"], LOG["rewards"])
        .predict(PROBES)
        for device in ("cuda", "cpu")
    )
    assert_allclose(on_gpu, on_cpu, atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{"solver": "cg"}, {"centers": 30}])
def test_the_regression_on_plain_rows(options):
    x = torch.tensor(LOG["states"][:, 0], device="cuda")
    on_gpu, on_cpu = (
        mf.KernelRidge(backend="torch", device=device, **options)
        .fit(x, x[:, 0].sin() + x[:, 1].round(), 1 + np.arange(len(x)) % 2)
        .predict(PROBES[0], return_std=True)
        for device in ("cuda", "cpu")
    )
    assert_allclose(on_gpu, on_cpu, atol=1e-3, rtol=0)


@pytest.mark.parametrize("options", [{"solver": "cg"}, {"centers": 30}])
def test_the_regression_with_a_general_kernel(options):
    from gpytorch.kernels import PeriodicKernel, RQKernel, ScaleKernel

    x, kernel = LOG["states"][:, 0], PeriodicKernel(active_dims=[0]) + ScaleKernel(RQKernel())
    on_gpu, on_cpu = (
        mf.KernelRidge(kernel, 1e-3, calibrate=True, backend="torch", device=device, **options)
        .fit(x, np.sin(x[:, 0]))
        .predict(PROBES[0], return_std=True)
        for device in ("cuda", "cpu")
    )
    assert_allclose(on_gpu, on_cpu, atol=1e-3, rtol=0)


def test_the_classifier_and_the_two_sample_test():
    steps = np.random.default_rng(0).normal(size=(300, 2))
    walk = np.c_[
        steps[:, 0].cumsum(), np.where(steps[:, 1] > 1, np.nan, steps[:, 1]).repeat(3)[:300]
    ]

    def results(device):
        x, y = LOG["states"][:, 0], LOG["states"][:, 1] + 0.5
        model = mf.DistributionClassifier(features=16, backend="torch", device=device)
        chances = model.fit(LOG["states"], x[:, 0] > 0).predict_proba(PROBES)[:, 0]
        test = mf.mmd_test(x, y, permutations=19, device=device)
        return (
            *chances,
            test.statistic,
            test.p_value,
            mf.mmd_test(walk[:150], walk[150:].astype("f"), permutations=19, device=device).p_value,
            mf.mmd(x, y, method="features", device=device),
        )

    assert_allclose(results("cuda"), results("cpu"), atol=1e-3, rtol=0)


def test_the_regression_is_scored_on_tensors_of_the_gpu():
    states, y = (torch.tensor(LOG[key], device="cuda") for key in ("states", "rewards"))
    model = mf.DistributionRidge(**samples.KERNELS, backend="torch", device="cuda").fit(states, y)
    errors = model.predict(LOG["states"]) - LOG["rewards"]
    assert model.score(states, y) == pytest.approx(1 - np.mean(errors**2) / LOG["rewards"].var())


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_command_predicts_on_the_device_that_is_named(tmp_path, capsys, device):
    (model := fit("cpu")).save(policy := tmp_path / "policy.mf")
    np.save(probes := tmp_path / "probes.npy", PROBES)
    with patch.object(features_triton, "launch", wraps=features_triton.launch) as launch:
        main(["predict", str(policy), str(probes), "--device", device])
    assert launch.called == (device == "cuda")
    assert capsys.readouterr().out.split() == [*map(str, model.predict(PROBES))]


def test_only_large_predictions_are_compiled_and_loading_changes_none(tmp_path, monkeypatch):
    (model := fit(backend="keops")).save(tmp_path / "policy.mf")
    monkeypatch.setattr(products, "_WORTH_COMPILING", 60 * len(PROBES))
    for probes in (PROBES[1:], PROBES):
        with patch.object(products_triton, "launch", wraps=products_triton.launch) as launch:
            found = mf.load(tmp_path / "policy.mf").q_values(probes)
        assert launch.called == (probes is PROBES)
        assert_array_equal(found, model.q_values(probes))
    assert_same_q(model, fit("cpu"))


@pytest.mark.skipif(not HAS_GPU, reason="the stand-in does not reach other processes")
@pytest.mark.parametrize(("library", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_ranks_on_a_gpu_give_the_cpus_answer(tmp_path, library, ranks):
    """NCCL needs a GPU for each rank, while gloo lets two share one."""
    (script := tmp_path / "job.py").write_text(f"""
import sys, torch, mf_scale as mf
sys.path.insert(0, ".")
from tests import samples
torch.cuda.set_device(0)
torch.distributed.init_process_group({library!r})
data, probes = mf.Transitions(**samples.log(600)), samples.gaussians(5, 20)
for options in {{}}, {{"backup": "log", "solver": "cg"}}, {{"backup": "log", "centers": 64}}:
    model = mf.MFFQI(0.5, features=32, device="cuda", **options).fit(data)
    assert model.summary()["job"]["ranks"] == {ranks}
    with mf.alone():
        expected = mf.MFFQI(0.5, features=32, device="cpu", **options).fit(data).q_values(probes)
    assert abs(model.q_values(probes) - expected).max() < 0.01 * expected.std(), options
torch.distributed.destroy_process_group()
""")
    launcher = "-m", "torch.distributed.run", "--master-addr=127.0.0.1"
    done = samples.run_python(
        *(*launcher, f"--master-port={free_port()}", f"--nproc-per-node={ranks}", script),
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("options", [{"solver": "direct"}, {"backup": "log", "centers": 48}])
@alarms.poor_policy
def test_a_long_log_gives_the_cpus_answer(monkeypatch, options):
    shorten_long_logs(monkeypatch)
    monkeypatch.setattr(SolverPlan, "can_hold", lambda _, size, __: size < 10**6)  # A small GPU.
    data = mf.envs.make("polarisation").sample(1200, 100, seed=11)
    model, other = (
        mf.MFFQI(0.5, features=128, device=each, **options).fit(data) for each in ("cuda", "cpu")
    )
    assert "project" in model.summary()["seconds"]
    assert "solver" in options or model.summary()["iteration"]["steps"] <= 3
    expected = other.q_values(probes := data.states[:20])
    assert_allclose(model.q_values(probes), expected, atol=0.01 * expected.std(), rtol=0)


def test_an_evaluation_gives_the_cpus_answer():
    data = mf.Transitions(**samples.log(300))
    found, expected = (
        mf.evaluate(mf.Constant(1), data, gamma=0.5, device=each).value for each in ("cuda", "cpu")
    )
    assert found == pytest.approx(expected, abs=2e-3)


def test_tensors_stay_on_the_gpu_and_models_and_batches_leave_it(tmp_path):
    log = {key: torch.tensor(array, device="cuda") for key, array in LOG.items()}
    batch = mf.embed(mf.Transitions(**log), features=16, inner=OPTIONS["inner"], device="cuda")
    model = fit(data=batch, backend="triton")
    q = model.q_values(torch.tensor(PROBES, device="cuda"))
    assert q.is_cuda
    model.save(tmp_path / "policy.mf")
    batch[:50].save(tmp_path / "batch.mf")
    loaded = mf.load(tmp_path / "policy.mf")
    assert not loaded.fitted_.function.coefficients.is_cuda
    for device, is_cuda in (("auto", True), ("cpu", False)):
        assert_allclose(
            loaded.set_params(device=device).q_values(PROBES), q.cpu(), atol=2e-5, rtol=0
        )
        assert_array_equal(loaded.decide(PROBES).action, model.predict(PROBES))
        assert loaded.fitted_.function.coefficients.is_cuda == is_cuda
    assert_same_q(
        fit("cpu", batch[:50]), fit("cuda", mf.load(tmp_path / "batch.mf"), solver="direct")
    )


@pytest.mark.parametrize("to_file", [False, True])
def test_blocks_and_chunks_stream_without_a_wait(gpu, waits, tmp_path, to_file, monkeypatch):
    # The interpreter could not afford many blocks of a budget that also holds the sample of agents.
    monkeypatch.setattr(EmbeddingOptions, "setup_bytes", lambda *_: 0)
    results = []

    def embed(memory, chunks):
        parts = [
            {key: array[rows] for key, array in LOG.items()}
            for rows in np.split(np.arange(60), chunks)
        ]
        out = tmp_path / f"{len(results)}.mf" if to_file else None
        data = mf.Transitions.from_chunks(lambda: parts)
        results.append(mf.embed(data, features=4, memory=memory, out=out, device="cuda"))

    embed("1GB", 1)  # The kernels check themselves.
    assert waits(lambda: embed("6kB", 3)) == waits(lambda: embed("1GB", 1))
    whole, streamed = (b._summaries.read(b._steps.next_state, CUDA)[0].cpu() for b in results[:2])
    assert_allclose(streamed, whole, atol=1e-6, rtol=0)
    if gpu is not None:
        assert gpu.uploads > 40


def test_a_pinned_block_may_be_overwritten_once_it_is_sent():
    block, side = torch.ones(2**16).pin_memory(), torch.cuda.Stream(CUDA)
    with torch.cuda.stream(side):
        sent = send(block, CUDA)
    block.zero_()
    torch.cuda.current_stream(CUDA).wait_stream(side)
    assert sent.cpu().all()


def test_a_checkpoint_is_kept_and_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(job, "_WORK_PER_SAVE", 0)
    model = mf.MFFQI(**OPTIONS, backend="torch", device="cuda")
    for _ in range(2):
        model.fit(mf.Transitions(**LOG), checkpoint=tmp_path)
        assert_same_q(model, fit("cpu"))
    assert model.summary()["job"]["resumed_at_step"] > 0


def test_float32_gives_way_quietly_unless_it_was_named():
    hard = {"solver": "cg", "ridge": 1e-6, "tol": 1e-5, "q_bounds": (-9, 9), "iterations": 2}
    assert fit(**hard).summary()["engine"]["switched_to_float64"]
    with pytest.warns(mf.FallbackWarning, match="float64"):
        fit(**hard, dtype="float32")


def test_at_most_two_blocks_are_under_way(gpu):
    if gpu is None:
        pytest.skip("only the stand-in counts them")
    mf.MeanEmbedding(4, device="cuda").fit(PROBES).set_params(memory="4kB").transform(LOG["states"])
    assert gpu.most_under_way == 2


@pytest.mark.parametrize("population", [0, 59])
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_bad_agent_is_named_though_the_verdict_comes_late(population, place):
    states = torch.tensor(LOG["states"], device=place)
    states[population, 3, 1] = torch.inf
    embedding = mf.MeanEmbedding(4, device="cuda").fit(PROBES).set_params(memory="20kB")
    with pytest.raises(mf.InputError, match=f"population {population}, agent 3, column 1 is inf"):
        embedding.transform(states)


def test_cg_steps_neither_wait_nor_waste_a_product(waits):
    counts = {}
    for distinct in (2, 12):  # CG takes as many steps as there are eigenvalues.
        diagonal = 1.0 + torch.arange(24, device="cuda").double()[:, None] % distinct
        calls, targets = [], torch.ones_like(diagonal)

        def apply(vectors, diagonal=diagonal, calls=calls):
            calls.append(1)
            return diagonal * vectors

        krylov = Krylov(apply, lambda residual: residual, UNSHARED)
        counts[distinct] = waits(lambda: krylov.solve(targets, 1e-10, 0))  # noqa: B023
        assert len(calls) == distinct
        assert_allclose(krylov._last.unknowns.cpu(), 1 / diagonal.cpu(), rtol=1e-9)
    assert counts[2] == counts[12]


@contextmanager
def tf32():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize("options", [{"backend": "triton"}, {"backend": "torch"}])
def test_tf32_has_no_product_to_change(options):
    with only_float64_products():
        plain = fit(**options).q_values(PROBES)
    with tf32():
        assert_array_equal(fit(**options).q_values(PROBES), plain)


def test_the_embedding_shrinks_its_blocks_when_memory_runs_out():
    embedding = mf.MeanEmbedding(4, device="cuda").fit(PROBES)
    expected = embedding.transform(LOG["states"])
    with Cramped(1000, "to") as cramped, pytest.warns(mf.FallbackWarning, match="smaller blocks"):
        assert_allclose(embedding.transform(torch.tensor(LOG["states"])), expected, atol=1e-6)
    assert cramped.refusals == 3  # 7,680 bytes are halved three times, and stay so.


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_products_shrink_their_tiles_when_memory_runs_out(backend):
    x, vectors = (np.random.default_rng(c).normal(size=(300, c)) for c in (3, 2))
    points = torch.tensor(x, device="cuda")
    product = BACKENDS[backend](KERNELS["rbf"](), points, torch.float64)
    with Cramped(20_000, "matmul", "pad"), pytest.warns(mf.FallbackWarning, match="smaller blocks"):
        found = product(points, torch.tensor(vectors, device="cuda"))
    assert_allclose(found.cpu(), oracle.kernel("rbf", x, x) @ vectors, atol=1e-10)


def test_a_block_that_does_not_fit_is_recomputed():
    data = mf.Transitions(**samples.log(count=300, agents=2))
    options = {"backend": "torch", "centers": 100, "pessimism": 0, "dtype": "float64", "data": data}

    class NoRoom(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.empty and args[0] == (300, len(stored.fitted_.function.points)):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return func(*args, **kwargs or {})

    stored = fit(**options)
    with NoRoom(), pytest.warns(mf.FallbackWarning, match="recomputes"):
        streamed = fit(**options)
    assert [len(m.summary()["engine"]["stored_blocks"]) for m in (stored, streamed)] == [2, 0]
    assert_same_q(streamed, stored)


def test_what_cannot_shrink_names_the_remedy():
    with Cramped(1000, "empty"), pytest.raises(MemoryError, match="set memory="):
        fit()


def broken_launch(*_, **__):
    raise RuntimeError("ptxas died")


def wrong_launch(kernel, programs, *arguments, **constants):
    arguments[kernel.arg_names.index("out")].fill_(0.5)


FAULTS = [(broken_launch, "failed to compile.*ptxas died"), (wrong_launch, "is off by")]


@pytest.mark.parametrize(("launch", "reason"), FAULTS)
def test_a_faulty_embedding_kernel_falls_back(monkeypatch, launch, reason):
    monkeypatch.setattr(features_triton, "launch", launch)
    with pytest.warns(mf.FallbackWarning, match=f"embedding fell back.*{reason}") as caught:
        model = fit(backend="torch")
    assert [warning.category for warning in caught].count(mf.FallbackWarning) == 1
    assert model.summary()["engine"]["embedding"] == "torch"
    assert_same_q(model, fit("cpu"))


@pytest.mark.parametrize(("launch", "reason"), FAULTS)
def test_a_faulty_product_kernel_falls_back_unless_it_was_named(monkeypatch, launch, reason):
    monkeypatch.setattr(products_triton, "launch", launch)
    with pytest.warns(mf.FallbackWarning, match=f"fell back to KeOps.*{reason}"):
        model = fit(solver="cg")
    assert model.summary()["engine"]["backend"] == "keops"
    assert_same_q(model, fit("cpu"))
    with pytest.raises(mf.InputError, match=f"backend='triton' cannot run.*{reason}"):
        fit(backend="triton")


def test_a_shape_that_comes_up_later_is_checked_too(monkeypatch):
    points = torch.tensor(PROBES[0], device="cuda")
    product = checked("triton")(KERNELS["rbf"](), points, torch.float64)
    product(points, points[:, :1])
    monkeypatch.setattr(products_triton, "launch", wrong_launch)
    with pytest.warns(mf.FallbackWarning, match="is off by"):
        found = product(points, points)
    assert_allclose(found.cpu(), oracle.kernel("rbf", PROBES[0], PROBES[0]) @ PROBES[0])


@pytest.mark.parametrize(
    ("name", "device", "failing", "expected"),
    [
        ("matern32", "cuda", (), "triton"),
        ("rbf", "cuda", ("triton",), "keops"),
        ("rbf", "cuda", ("triton", "keops"), "torch"),
        ("linear", "cuda", (), "torch"),
        ("matern32", "cpu", (), "torch"),
    ],
)
@pytest.mark.filterwarnings("ignore::mf_scale.FallbackWarning")
def test_what_auto_takes(monkeypatch, name, device, failing, expected):
    with monkeypatch.context() as patch:
        patch.setattr(products, "product_fault", lambda backend, _: "no" * (backend in failing))
        shape = Shape(KERNELS[name](), 8, 4, torch.float32, torch.device(device))
        assert choose_backend("auto", shape) == expected


def test_the_doctor_names_what_fails_on_the_gpu(monkeypatch, capsys):
    monkeypatch.setattr(products_triton, "launch", broken_launch)
    monkeypatch.setitem(BACKENDS, "keops", BACKENDS["torch"])  # Spares compiling more formulas.
    assert main(["doctor", "--device", "cuda", "--json"]) == 1
    checks = json.loads(capsys.readouterr().out)["checks"]
    faults = {(check["job"], check["backend"]): check["fault"] for check in checks}
    assert "ptxas died" in faults.pop(("products", "triton"))
    assert list(faults.values()) == [None] * 4
