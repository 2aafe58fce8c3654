"""What goes wrong on one rank is an error on all, and nothing is lost."""

import errno
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from hyper_parallel.checkpoint.format import tensor_files, version_2
from tests.checkpoint.state_twins import (
    OPTIMIZERS,
    assert_same,
    assert_same_weights,
    local_copy,
    mesh_of,
    train,
    trained,
    twins,
    two_groups,
)
from tests.ranks import ALL_DEVICES, on_ranks


def fill_the_disk(patch):
    def write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch.setattr(tensor_files, "write_tensor", write)


@on_ranks(2, devices=ALL_DEVICES)
def test_failed_saves(device, tmp_path, monkeypatch):
    model, optimizer, *_ = trained(mesh_of(device))
    rank, path = dist.get_rank(), tmp_path / "saves"
    hp.save_checkpoint(path, model, optimizer, extra="good")
    with pytest.raises(TypeError, match=r"rank 1.*extra\.loader, a builtins\.object"):
        hp.save_checkpoint(path, model, extra={"loader": object() if rank else 0}, blocking=False)
    with pytest.raises(FileNotFoundError, match=r"rank 1.*same path"):
        hp.save_checkpoint(tmp_path / "other" if rank else path, model)
    with pytest.raises(ValueError, match="blocking=False"):
        hp.save_checkpoint(path, model, blocking=bool(rank))
    with monkeypatch.context() as patch:
        if rank == 1:
            fill_the_disk(patch)
        with pytest.raises(OSError, match=r"rank 1.*No space left") as caught:
            hp.save_checkpoint(path, model, optimizer, keep=1)
        assert caught.value.errno == errno.ENOSPC
        with pytest.raises(OSError, match="No space left"):
            hp.save_checkpoint(path, model, optimizer, keep=1, blocking=False).result()
        with pytest.raises(OSError, match="No space left"):  # after a failure, it blocks
            hp.save_checkpoint(path, model, optimizer, keep=1, blocking=False)
    with pytest.warns(RuntimeWarning, match="last non-blocking save failed"):
        assert hp.load_checkpoint(path, model, optimizer) == "good"
    assert os.listdir(path) == ["save-000001"]
    with pytest.warns(RuntimeWarning, match="the one before it failed.*No space left"):
        assert hp.save_checkpoint(path, model, optimizer).name == "save-000002"


@on_ranks(2)
def test_failed_loads_change_nothing(device, tmp_path):
    mesh = mesh_of(device)
    model, optimizer, plain, _ = trained(mesh)
    first = hp.save_checkpoint(tmp_path, model, optimizer, extra=1)
    train(model, optimizer, mesh=mesh)
    second = hp.save_checkpoint(tmp_path, model, optimizer, extra=2)
    if dist.get_rank() == 0:
        file = second / "optimizer-00001.safetensors"
        data = file.read_bytes()
        file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    dist.barrier()

    model, _ = twins(mesh, seed=1)
    optimizer = OPTIMIZERS["adamw"](two_groups(model))
    before = local_copy([model.state_dict(), optimizer.state_dict()])
    with pytest.raises(RuntimeError, match=r"optimizer-00001\.safetensors does not match"):
        hp.load_checkpoint(second, model, optimizer)
    with pytest.raises(RuntimeError, match="rank 1 does not"):
        hp.load_checkpoint(tmp_path / "nothing" if dist.get_rank() else first, model, optimizer)
    with pytest.raises(ValueError, match=r"saved with AdamW.*momentum"):
        hp.load_checkpoint(first, model, OPTIMIZERS["momentum"](two_groups(model)))
    if dist.get_rank() == 1:
        model.register_buffer("stray", torch.zeros(1))
    with pytest.raises(ValueError, match=r"another model.*'stray'"):
        hp.load_checkpoint(first, model, optimizer)
    if dist.get_rank() == 1:
        del model.stray
    assert_same(local_copy([model.state_dict(), optimizer.state_dict()]), before, 0)

    assert hp.load_checkpoint(tmp_path, model) == 2  # the model alone needs no optimizer file
    with pytest.warns(RuntimeWarning, match=r"DAMAGED.*optimizer-00001.*save-000001"):
        assert hp.load_checkpoint(tmp_path, model, optimizer) == 1
    assert_same_weights(model, plain)


@on_ranks(2, isolated=True)
def test_training_and_even_the_process_group_end_before_the_write(device, tmp_path, monkeypatch):
    def write_later(*arguments, write=version_2.write_pieces):
        assert go.wait(60)
        return write(*arguments)

    go, mesh = threading.Event(), mesh_of(device)
    model, optimizer, plain, reference = trained(mesh)
    futures = [hp.save_checkpoint(tmp_path, model, extra=n, blocking=False) for n in range(2)]
    assert [future.result().name for future in futures] == ["save-000001", "save-000002"]
    monkeypatch.setattr(version_2, "write_pieces", write_later)
    future = hp.save_checkpoint(tmp_path, model, optimizer, blocking=False, keep=1)
    train(model, optimizer, mesh=mesh)
    assert not future.done() and not future.cancel()
    dist.destroy_process_group()
    go.set()
    expected = local_copy([plain.state_dict(), reference.state_dict()])
    train(plain, reference)
    hp.load_checkpoint(tmp_path, plain, reference)
    assert future.done() and os.listdir(tmp_path) == ["save-000003"]
    assert_same(local_copy([plain.state_dict(), reference.state_dict()]), expected)


def test_what_a_pending_save_does_to_an_exit_and_that_it_needs_no_numpy(tmp_path):
    """One job exits during a save. Another forks during one, which then fails."""
    script = """
import atexit, multiprocessing, os, sys, threading, time
sys.modules["numpy"] = sys.modules["safetensors"] = None
atexit.register(print, "handlers ran")
import torch, hyper_parallel as hp
from hyper_parallel.checkpoint.format import version_2
seal, _ = version_2.seal, hp.save_checkpoint
if not (pid := os.fork()):  # which spares it the imports
    version_2.seal = lambda *arguments: time.sleep(0.5) or seal(*arguments)
    hp.save_checkpoint(sys.argv[1], torch.nn.Linear(2, 2), extra="last", blocking=False)
    sys.exit()
assert os.waitpid(pid, 0)[1] == 0
go = threading.Event()
version_2.seal = lambda *arguments: go.wait() and 1 / 0
hp.save_checkpoint(sys.argv[1], torch.nn.Linear(2, 2), blocking=False)
(child := multiprocessing.get_context("fork").Process(target=int)).start()
child.join(30)
print("child:", child.exitcode)
child.kill()
go.set()
"""
    command = [sys.executable, "-c", script, tmp_path]
    job = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (job.returncode, job.stdout) == (1, "handlers ran\nchild: 0\nhandlers ran\n"), job.stderr
    assert "the last save failed" in job.stderr
    assert hp.load_checkpoint(tmp_path, nn.Linear(2, 2)) == "last"


@pytest.mark.parametrize("store", ["folder", *["s3"] * ("HP_KILLS" in os.environ)])
def test_killed_ranks_lose_no_save(tmp_path, store):
    """`HP_KILLS=100` makes that many, and on an object store too."""
    kills = os.environ.get("HP_KILLS", "3")
    where = "--moto" if store == "s3" else f"--folder={tmp_path}"
    command = [sys.executable, "-m", "tests.kill_while_saving", f"--kills={kills}", where]
    root = Path(__file__).parents[2]
    result = subprocess.run(
        command, cwd=root, capture_output=True, text=True, timeout=100 * int(kills)
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith(f"{kills} kills")
