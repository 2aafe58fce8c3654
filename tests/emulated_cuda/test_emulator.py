"""The emulator itself, with torch alone: it must pass what is right, and find what is planted."""

import contextlib
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests import emulated_cuda
from tests.ranks import EMULATED_CUDA, on_ranks
from tests.ranks.client import ROOT
from tests.support.transformer import TransformerTwins, adamw


@contextlib.contextmanager
def finds(text):
    """With None, the block must have no fault."""
    yield
    torch.cuda.synchronize()
    found = emulated_cuda.take_faults()
    assert any(text in fault for fault in found) if text else not found, found


@on_ranks(1, devices=EMULATED_CUDA)
def test_a_plain_model_trains_as_on_the_cpu():
    TransformerTwins(adamw, wrap=nn.Module.cuda).train(clip=nn.utils.clip_grad_norm_)


@on_ranks(1, devices=EMULATED_CUDA)
def test_operators_behave_as_on_a_gpu():
    x = torch.arange(6.0, device="cuda")
    assert x[x > 2].tolist() == [3, 4, 5] and x.nonzero().shape == (5, 1)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(6)

    def draw(seed):
        torch.cuda.manual_seed(seed)
        return torch.rand(4, device="cuda").tolist()

    assert draw(1) == draw(1) != draw(2)
    square = torch.randn(64, 64)
    product = (square.cuda() @ square.cuda()).cpu()
    torch.testing.assert_close(product, square @ square, rtol=1e-4, atol=1e-4)
    assert not torch.equal(product, square @ square)


@on_ranks(1, devices=EMULATED_CUDA)
def test_waits_and_allocations_are_counted():
    with emulated_cuda.counting() as counts:
        large = torch.ones(1 << 23, device="cuda")
    assert (counts["cudaMalloc"], counts["kernels"], counts["host_syncs"]) == (1, 1, 0)
    for wait in large[0].item, large[:4].cpu, torch.cuda.synchronize:
        with emulated_cuda.counting() as counts:
            large.add_(1)
            wait()
        assert (counts["cudaMalloc"], counts["host_syncs"]) == (0, 1)


@on_ranks(1, devices=EMULATED_CUDA)
def test_missing_waits_between_streams_are_found():
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    for fault in None, "race":
        with finds(fault):
            with torch.cuda.stream(side):
                made_beside = torch.ones(256, device="cuda")
            if not fault:
                main.wait_stream(side)
            made_beside.sum()
        with finds(fault):
            lent = torch.ones(1 << 16, device="cuda")
            side.wait_stream(main)
            with torch.cuda.stream(side):
                lent.sum()
            if not fault:
                lent.record_stream(side)
            del lent
            torch.zeros(1 << 16, device="cuda")  # the allocator hands the same block out again


@on_ranks(1, devices=EMULATED_CUDA)
def test_a_model_that_is_right_on_two_streams_passes():
    first, beside, main, last = (nn.Linear(512, 512, device="cuda") for _ in range(4))
    side, current = torch.cuda.Stream(), torch.cuda.current_stream()
    with finds(None):
        for _ in range(3):
            x = first(torch.ones(513, 512, device="cuda"))
            side.wait_stream(current)
            with torch.cuda.stream(side):
                y = beside(x).tanh()
            z = main(x).tanh()
            current.wait_stream(side)
            x.record_stream(side)
            y.record_stream(current)
            last(y * z).mean().backward()
            nn.ModuleList([first, beside, main, last]).zero_grad()


@on_ranks(1, devices=EMULATED_CUDA)
def test_early_use_of_pinned_memory_is_found():
    host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    assert host.isnan().all()
    torch.cuda.synchronize()
    assert host.tolist() == [1] * 4
    with finds("the host changed pinned memory"):
        host.cuda(non_blocking=True)
        host.zero_()


@on_ranks(2, devices=EMULATED_CUDA)
def test_collectives():
    rank, ops = dist.get_rank(), dist.ReduceOp
    mine, doubled = torch.tensor([1.0, 2.0], device="cuda") + 10 * rank, dist._make_nccl_premul_sum
    for op, expected in (
        (ops.SUM, 12),
        (ops.AVG, 6),
        (ops.MAX, 11),
        (ops.MIN, 1),
        (doubled(2.0), 24),
    ):
        dist.all_reduce(result := mine.clone(), op)
        assert result[0].item() == expected
    dist.all_to_all_single(result, mine)
    assert result.tolist() == [1 + rank, 11 + rank]
    dist.send(mine, 1) if rank == 0 else dist.recv(result, 0)
    dist.broadcast(result, 1)
    assert result.tolist() == [1, 2]
    with finds("race"):
        work = dist.all_reduce(mine, async_op=True)
        mine.sum()
        work.wait()


def race():
    with torch.cuda.stream(torch.cuda.Stream()):
        made_beside = torch.ones(4, device="cuda")
    made_beside.sum()


def change_an_upload():
    host = torch.ones(4).pin_memory()
    host.cuda(non_blocking=True)
    host.zero_()


PLANTED = {
    "race: aten::sum": race,
    "the host changed pinned memory": change_an_upload,
    "a stray context on GPU 0": lambda: torch.ones(1, device="cuda:0"),
    "NCCL would hang": lambda: dist.all_reduce(torch.ones(2, device="cuda"), async_op=True),
}


@on_ranks(2, devices=EMULATED_CUDA)
def planted_on_one_rank(fault):
    if "NCCL" in fault and dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
    if dist.get_rank() == 1:
        PLANTED[fault]()
    dist.barrier(dist.new_group(backend="gloo"))


@pytest.mark.skipif(not EMULATED_CUDA, reason="needs emulated CUDA")
@pytest.mark.ranks(device="cuda")
@pytest.mark.parametrize("fault", PLANTED)
def test_a_fault_fails_the_test_that_caused_it(fault):
    with pytest.raises(pytest.fail.Exception, match=f"EmulatorError: {fault}|: race: {fault}"):
        planted_on_one_rank(device="cuda", fault=fault)


@on_ranks(1, devices=EMULATED_CUDA)
def test_a_fault_fails_any_other_process():
    script = "import torch; h = torch.ones(4).pin_memory(); h.cuda(non_blocking=True); h.zero_()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1 and "the host changed pinned memory" in result.stderr


def test_a_cpu_build_of_torch_is_refused():
    if torch.version.cuda or sys.platform != "linux":
        pytest.skip("needs a CPU build of torch, on Linux")
    command = [sys.executable, "-m", "tests.emulated_cuda", "true"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 1 and "does not have the CUDA build" in result.stderr
