"""One job over several processes: the same answer, and no rank left waiting."""

import json
import os
import signal
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import mf_scale as mf
from bench.costs import Job
from mf_scale.data import readers, shards
from mf_scale.fqi import bellman
from mf_scale.ridge import plan
from mf_scale.ridge.solvers import nystrom
from tests import alarms, sample_table, samples
from tests.parallel.ranks import free_port, run
from tests.shards import PROBES, fit, write_shards


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("log"))


@pytest.fixture(scope="module")
def expected(log):
    return fit(log, centers=64)[0]


def assert_all_give(outcomes, expected, tolerance=1e-5):
    """Solves are good to 1e-5, as a share of Q's spread."""
    for outcome in outcomes:
        assert isinstance(outcome, tuple), outcome
        assert np.abs(outcome[0] - expected).max() <= tolerance * expected.std()
        assert np.array_equal(outcome[0], outcomes[0][0])


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "nystrom", "centers": 64, "view": "auto"},
        {"solver": "cg"},
        {"solver": "nystrom", "centers": 64, "iterations": 30, "variant": "paper"},
        {"solver": "cg", "dtype": "float32", "ridge": 1e-2, "gamma": 0.5},
        {"solver": "direct", "initial_q": np.arange(900).reshape(300, 3) / 900, "iterations": 2},
        {"solver": "cg", "initial_q": np.arange(900).reshape(300, 3) / 900, "iterations": 2},
    ],
    ids=["nystrom", "cg", "plain steps", "float32", "direct", "initial_q"],
)
def test_one_two_and_three_ranks_agree(log, options):
    expected, _ = fit(log, **options)
    for size in (2, 3):
        outcomes = run(size, fit, log, **options)
        assert_all_give(outcomes, expected)
        assert outcomes[0][1]["job"]["ranks"] == size


def fit_iteratively(log):
    plan._MOST_FACTORED = 16
    return fit(log, centers=64)


def test_nystrom_by_conjugate_gradients(log):
    (alone,), shared = run(1, fit_iteratively, log), run(3, fit_iteratively, log)
    assert alone[1]["engine"]["cg_steps"] > 0
    assert_all_give(shared, alone[0])


def fit_with_float32_blocks(log):
    plan._FLOAT32_FROM = 0
    return fit(log, centers=64, ridge=1e-3)


def test_blocks_that_are_stored_in_float32(log):
    shared = run(2, fit_with_float32_blocks, log)
    assert shared[0][1]["engine"]["stored_blocks"] == ["float32", "float32"]
    assert_all_give(shared, fit(log, centers=64, ridge=1e-3)[0], 1e-3)


def fit_with_other_rounding(log, **options):
    """As on a host with another processor, and a program that has made float32 coarser."""
    plan._MOST_FACTORED = 16
    if dist.get_rank():
        torch.set_float32_matmul_precision("medium")
        exact = nystrom._scaled_system
        nystrom._scaled_system = lambda *given: exact(*given) * (1 + 1e-9)
    return fit(log, **options)


@pytest.mark.parametrize("options", [{"centers": 64}, {"solver": "cg", "dtype": "float32"}])
def test_ranks_that_round_differently_stay_in_step(log, options):
    expected, _ = fit(log, **options | {"dtype": "auto"})
    assert_all_give(run(2, fit_with_other_rounding, log, **options), expected, 1e-3)


def fit_with_uneven_storage(log):
    if dist.get_rank():
        plan.SolverPlan.storage = lambda *_: plan.Storage(torch.float64, 0)
    return fit(log, centers=64)


def test_one_rank_may_store_what_another_streams(log, expected):
    assert_all_give(run(2, fit_with_uneven_storage, log), expected)


def trajectories():
    shards._FEWEST_AGENTS, rng = 500, np.random.default_rng(0)
    agents = samples.ragged(120)
    populations = mf.Populations(
        agents,
        weights=[rng.random(len(each)) + 0.1 for each in agents],
        context=rng.random(120),
        allowed=np.c_[np.ones((120, 2)), np.arange(120) % 3 > 0],
    )
    actions = np.array(["a", "b", "c"])[np.arange(120) % 3]
    rewards = [each[:, 0].mean() for each in agents]
    ends = np.arange(120) % 10 == 8
    return mf.Transitions.from_trajectories(
        populations, actions, rewards, episodes=np.arange(120) // 10, terminals=ends
    )


def chunks():
    return mf.Transitions.from_chunks(lambda: (samples.log(60, seed=seed) for seed in range(2)))


def table():
    return sample_table.read(sample_table.frame())


def embedded():
    return mf.embed(chunks(), features=32, device="cpu")[10:]


def two_rows():
    return mf.Transitions(**samples.log(2))


def beyond_the_samples():
    return mf.Transitions(**samples.log(4500, agents=3))


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(trajectories, marks=alarms.few_agents),
        chunks,
        pytest.param(table, marks=[alarms.few_agents, alarms.rare_actions]),
        embedded,
        pytest.param(two_rows, marks=alarms.rare_actions),
        pytest.param(beyond_the_samples, marks=alarms.few_agents),
    ],
)
def test_every_source_with_ranks_that_have_nothing_to_read(source):
    options = {"centers": 64, "view": "raw", "gamma": 0.5, "q_bounds": (-9, 9)}
    (alone,) = run(1, decide, source, **options)
    assert_all_give(run(3, decide, source, **options), alone[0])


def decide(source, **options):
    data = source()
    model = mf.MFFQI(features=32, device="cpu", **options).fit(data)
    probes = data.states if source in (trajectories, table) else PROBES
    return (np.c_[model.q_values(probes), model.decide(probes).uncertainty],)


def files_read(log):
    opened, read = set(), readers.read_arrays
    readers.read_arrays = lambda path, *rest: opened.add(path.name) or read(path, *rest)
    fit(log, centers=64)
    return sorted(opened)


def test_each_rank_opens_only_its_own_shards(log):
    assert run(2, files_read, log) == [["part0.npz"], ["part1.npz", "part2.npz", "part3.npz"]]


def embed(log, out):
    batch = mf.embed(mf.Transitions.from_chunks(log), features=32, device="cpu", out=out)
    return (np.asarray(batch._summaries.embeddings).copy(),)


@pytest.mark.parametrize("to_file", [False, True])
def test_every_rank_gets_the_whole_embedding(log, tmp_path, to_file):
    (expected,), out = embed(log, None), tmp_path / "batch.mf"
    assert_all_give(run(3, embed, log, out if to_file else None), expected)
    if to_file:
        assert list(tmp_path.iterdir()) == [out]
        assert np.allclose(mf.load(out)._summaries.embeddings, expected, atol=1e-7)


def test_nystrom_steps_exchange_nothing_that_grows_with_the_log(log, tmp_path):
    larger = write_shards(tmp_path, (900, 300))
    options = {"centers": 64, "iterations": 3, "view": "moments", "ridge": 1e-3}
    small, large = (
        run(2, fit, each, **options)[0][1]["job"]["exchanged_bytes"] for each in (log, larger)
    )
    assert 3 * 64 * 8 < small["iterate"] == large["iterate"]
    assert small["prepare"] < large["prepare"]


def test_the_cost_model_gives_the_bytes_exchanged(log):
    _, summary = run(2, fit, log, centers=64, view="moments")[0]
    model = Job(
        300, 40, 2, 2, width=4, centres=64, steps=summary["iteration"]["steps"], features=32
    )
    for stage, size in model.exchanged().items():
        assert summary["job"]["exchanged_bytes"][stage] == pytest.approx(size, rel=0.25), stage


def fail_and_go_on(bad, good):
    with pytest.raises(mf.InputError) as caught:
        fit(bad)
    return str(caught.value), fit(good, centers=64)


@pytest.mark.parametrize("key", ["rewards", "next_states"])
def test_bad_input_on_one_rank_stops_all_with_its_message(log, expected, tmp_path, key):
    bad, arrays = write_shards(tmp_path), samples.log(120)
    arrays[key][7] = np.nan
    (bad / "part4").mkdir()  # Mapped agents are checked only when they are embedded.
    for name, array in arrays.items():
        np.save(bad / "part4" / name, array)
    with pytest.raises(mf.InputError, match="part4") as alone:
        fit(bad)
    messages, later = zip(*run(3, fail_and_go_on, bad, log), strict=True)
    assert messages[1] == str(alone.value)
    assert messages[0] == messages[2] == f"on rank 1: {alone.value}"
    assert_all_give(later, expected)


def recover(log):
    with pytest.raises(mf.InputError, match="unmounted does not exist"):
        mf.Transitions.from_chunks(log / "unmounted" if dist.get_rank() else log)
    if dist.get_rank() == 0:
        os.environ["MF_SCALE_TIMEOUT"] = "1"
        with pytest.raises(TimeoutError, match=r"mf\.alone"):
            mf.Transitions.from_chunks(log)
    dist.barrier()
    os.environ["MF_SCALE_TIMEOUT"] = "60"
    return len(mf.Transitions.from_chunks(log))


def test_later_calls_work_after_a_missing_path_and_a_call_on_one_rank(log):
    assert run(2, recover, log) == [300, 300]


def own_seed(log):
    return fit(log, seed=dist.get_rank())


def own_arrays(log):
    return fit(lambda: mf.Transitions(**samples.log(seed=dist.get_rank())))


def own_chunks(log):
    return mf.Transitions.from_chunks(lambda: [samples.log(seed=dist.get_rank())] * 2)


def own_folder(log):
    return mf.Transitions.from_chunks(write_shards(log.with_name(f"copy{dist.get_rank()}")))


@pytest.mark.parametrize(
    ("work", "what"),
    [
        (own_seed, "seed (0 against 1)"),
        (own_arrays, "the data's actions"),
        (own_chunks, "their first chunk"),
        (own_folder, "their files"),
    ],
)
def test_ranks_that_were_given_different_jobs_are_refused(log, work, what):
    for error in run(2, work, log):
        assert isinstance(error, mf.InputError)
        assert f"ranks 0 and 1 differ in {what}" in str(error)


def sweep(log):
    with mf.alone():
        return fit(log, gamma=dist.get_rank() / 2)


def test_alone_lets_each_rank_fit_its_own_model(log):
    for rank, outcome in enumerate(run(2, sweep, log)):
        assert_all_give([outcome], fit(log, gamma=rank / 2)[0])


def lose_a_rank(log, victim, how):
    os.environ["MF_SCALE_TIMEOUT"] = "3"
    if dist.get_rank() == victim:
        if how is None:
            time.sleep(100)
        bellman.Bellman.slopes = lambda *_: os.kill(os.getpid(), how)
    return fit(log, centers=64, view="moments", ridge=1e-3, outer={"name": "rbf", "lengthscale": 1})


@pytest.mark.parametrize(
    ("victim", "how", "message"),
    [
        (1, signal.SIGKILL, "died or cannot be reached"),
        (0, signal.SIGKILL, "died or cannot be reached"),
        (2, signal.SIGSTOP, "rank 2 has been silent for 3 s"),
        (0, signal.SIGSTOP, "has been silent for 3 s"),
        (2, None, "rank 2 has not made the same call for 3 s"),
    ],
    ids=["killed", "leader killed", "frozen", "leader frozen", "absent"],
)
def test_a_lost_rank_ends_the_job(log, victim, how, message):
    for error in run(3, lose_a_rank, log, victim, how, frozen=victim):
        assert isinstance(error, ConnectionError | TimeoutError)
        assert message in str(error)


def dawdle(log):
    os.environ["MF_SCALE_TIMEOUT"] = "2"
    if dist.get_rank():
        read = readers.read_arrays
        readers.read_arrays = lambda *given: time.sleep(1) or read(*given)
    return len(mf.Transitions.from_chunks(log))


def test_a_slow_rank_is_not_taken_for_dead(log):
    assert run(2, dawdle, log) == [300, 300]


def test_the_command_under_torchrun(log, expected, tmp_path):
    done = samples.run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"),
        *(f"--master-port={free_port()}", "-m", "mf_scale", "fit", log, "--gamma=0.9", "--json"),
        *(
            "--features=32",
            "--centers=64",
            "--device=cpu",
            "--view=raw",
            "--out",
            tmp_path / "policy.mf",
        ),
        *("--checkpoint", tmp_path / "work"),
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["job"]["shards"] == {"embedded": 8, "resumed": 0}
    assert done.stderr.count("iterate: ") == 1
    found = mf.load(tmp_path / "policy.mf").q_values(PROBES)
    assert_all_give([(found,)], expected)
