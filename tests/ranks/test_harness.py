"""The harness itself: a test on ranks must be able to fail, and must say why."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import assume
from hypothesis import strategies as st

from tests.ranks import ALL_DEVICES, client, decorator, given_on_ranks, on_ranks, rank, server
from tests.ranks.client import ROOT, torchrun_variables
from tests.ranks.sampling import left_out_of_sample
from tests.support.sampling import not_in_quick_runs


@pytest.fixture
def own_ranks(monkeypatch):
    """For tests that start ranks from their own body."""
    monkeypatch.delenv("HP_TEST_DEVICES", raising=False)
    if torchrun_variables():
        pytest.skip("starts its own ranks")


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@on_ranks(2, devices=ALL_DEVICES)
def test_the_group_is_up_on_the_device(device):
    total = torch.tensor([dist.get_rank() + 1.0], device=device)
    dist.all_reduce(total)
    assert total.item() == 3
    assert torch.get_num_threads() == 1
    assert hasattr(torch, "sim") == (device == "sim")


@on_ranks(2, devices=("sim",), backend="cpu:gloo,sim:simccl")
def test_the_backend_can_be_chosen():
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == 2


@on_ranks(3)
def test_tmp_path_is_shared_and_seeds_are_not(tmp_path):
    assert gathered(tmp_path) == [tmp_path] * 3
    assert len(set(gathered(torch.initial_seed()))) == 3


@pytest.mark.parametrize(("function", "result"), [(lambda x: x + 1, 3), (lambda x: -x, -2)])
@on_ranks(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_parameters_arrive_and_nothing_is_left_over(function, result, dtype, monkeypatch):
    assert function(torch.tensor(2, dtype=dtype)).item() == result
    assert not hasattr(torch, "left_over")
    monkeypatch.setattr(torch, "left_over", True, raising=False)


@on_ranks(2)
@given_on_ranks(sizes=st.lists(st.integers()), data=st.data())
def test_ranks_draw_the_same_examples(device, sizes, data):
    assume(len(sizes) != 1)
    example = (device, sizes, data.draw(st.text()))
    assert gathered(example) == [example] * 2


def misbehave(how):
    if dist.get_rank() == 1:
        how()
    dist.barrier()


def wrong_sum():
    total = 1 + 1
    assert total == 3


FAULTS = {
    "assertion": (wrong_sum, r"^--- rank 1 failed.*assert 2 == 3.*rank 0"),
    "exit": (lambda: os._exit(0), r"rank 1 crashed ---\nexit code 0"),
    "signal": (lambda: os.kill(os.getpid(), signal.SIGKILL), r"rank 1 crashed ---\nKilled"),
}


@on_ranks(2)
def faulty(fault):
    misbehave(FAULTS[fault][0])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_one_rank_fails_the_test(own_ranks, fault):
    with pytest.raises(pytest.fail.Exception, match="(?s)" + FAULTS[fault][1]):
        faulty(device="cpu", fault=fault)


@on_ranks(2, timeout=3)
def hanging():
    misbehave(lambda: time.sleep(600))


def test_a_hang_shows_where_each_rank_is(own_ranks):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)0 stopped.*barrier.*1 stopped.*<lambda>"):
        hanging(device="cpu")


@on_ranks(2)
def skipping():
    misbehave(lambda: pytest.skip("not today"))


def test_a_rank_can_skip(own_ranks):
    with pytest.raises(pytest.skip.Exception, match="not today"):
        skipping(device="cpu")


@on_ranks(2)
@given_on_ranks(st.integers(0, 100))
def falsified(number):
    dist.barrier()
    assert dist.get_rank() == 0 or number < 10


def test_a_falsifying_example_is_reported(own_ranks):
    with pytest.raises(pytest.fail.Exception, match=r"Falsifying example: {'number': \d\d"):
        falsified(device="cpu")


def test_a_sample_keeps_first_devices_and_some_repeats_of_every_file():
    def case(path, device, repeats):
        mark = pytest.mark.ranks(device=device, repeats=repeats).mark
        return mock.Mock(path=Path(path), get_closest_marker=lambda _: mark)

    first, alone = [case("a", "cpu", False) for _ in range(4)], case("b", "cuda", True)
    sim, cuda = ([case("a", device, True) for _ in range(4)] for device in ("sim", "cuda"))
    plain = mock.Mock(get_closest_marker=lambda _: None)
    left_out = left_out_of_sample([plain, *first, *sim, *cuda, alone], 2)
    assert left_out in ({sim[1], sim[3], *cuda}, {*sim, cuda[0], cuda[2]})


def test_devices_can_be_narrowed(own_ranks, monkeypatch):
    monkeypatch.setenv("HP_TEST_DEVICES", "sim")
    with pytest.raises(pytest.skip.Exception, match="leaves out cpu"):
        skipping(device="cpu")
    monkeypatch.setenv("HP_TEST_DEVICES", "cdua")
    with pytest.raises(ValueError, match="cdua"):
        skipping(device="cpu")


@pytest.mark.parametrize(
    ("sharing", "world_size", "expected"),
    [
        ("", 3, "needs 3 cuda devices, and there are 2"),
        ("nccl", 3, {"backend": "nccl", "shared_devices": 2}),
        ("gloo", 3, {"backend": "cpu:gloo,cuda:gloo", "shared_devices": 2}),
        ("gloo", 2, {"backend": None, "shared_devices": 0}),
    ],
)
def test_ranks_share_gpus_only_if_allowed_and_needed(
    own_ranks, monkeypatch, sharing, world_size, expected
):
    monkeypatch.setattr(decorator, "ALL_DEVICES", ("cpu", "sim", "cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setenv("HP_TEST_SHARING", sharing)
    reason = decorator.skip_reason(world_size, "cuda", False)
    assert (reason or decorator.placement(world_size, "cuda", None)) == expected


@on_ranks(3)
def posing_as_hosts():
    assert gathered(os.environ["LOCAL_RANK"]) == ["0", "1", "0"]
    assert len(set(gathered(os.environ["NCCL_HOSTID"]))) == 3


def test_ranks_that_share_devices_pose_as_hosts(own_ranks, monkeypatch):
    shared = {"backend": "cpu:gloo,cuda:gloo", "shared_devices": 2}
    monkeypatch.setattr(decorator, "placement", lambda *_: shared)
    posing_as_hosts(device="cpu")


@on_ranks(1)
def test_ranks_start_afresh_if_a_forked_one_cannot_have_the_device(monkeypatch):
    """This rank plays the server. What it patches reaches a forked child, but not a fresh one."""
    ours, _theirs = multiprocessing.Pipe()
    monkeypatch.setattr(rank, "_start_device", mock.Mock(side_effect=RuntimeError))
    monkeypatch.setattr(client, "_submit", lambda job: server.run_job(job, ours)[0])
    test_the_group_is_up_on_the_device(device="cpu")


@not_in_quick_runs
def test_the_same_tests_run_under_torchrun(own_ranks):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    chosen = "(is_up and cpu) or is_shared or parameters_arrive"
    command = [*torchrun, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", chosen]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("5 passed, 1 skipped") == 2, result.stdout
