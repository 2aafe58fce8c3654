"""Kills ranks with SIGKILL at random moments of saving.

Each round starts 1 to 3 ranks. They resume, check every value against the step that the save
claims, and then save in a loop until they are killed. The step must never be older than one whose
save had returned on any rank, and every save that is visible must pass its checksums.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import random
import secrets
import signal
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it; here it is paid once, before the forks
import torch.distributed as dist
from torch import nn

from hyper_parallel import fully_shard, init_device_mesh, load_checkpoint, save_checkpoint
from hyper_parallel.checkpoint.format.folder import saves_under
from hyper_parallel.checkpoint.format.opening import open_save
from hyper_parallel.checkpoint.storage.paths import locate
from hyper_parallel.comm.regions import region_of
from tests.support.object_store import object_store

FORK = multiprocessing.get_context("fork")
PATIENCE_SECONDS = 120


def shards_and_values(model, optimizer, step):
    """Each shard, with the values that it has at `step`: different in every element."""
    for number, param in enumerate(model.parameters()):
        state = optimizer.state[param]
        for kind, tensor in enumerate((param, state["exp_avg"], state["exp_avg_sq"])):
            whole = torch.arange(param.numel()).view(param.shape) + 7.0 * step + 3 * number + kind
            yield tensor.detach().to_local(), region_of(tensor).of(whole)
        yield state["step"], torch.tensor(float(step))


def run_rank(rank, world_size, rendezvous, path, blocking, keep, pipe):
    warnings.filterwarnings("error", "DAMAGED")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=world_size)
    model = nn.Sequential(nn.Linear(301, 203), nn.Linear(203, 101))
    fully_shard(model, mesh=init_device_mesh("cpu", (world_size,)))
    optimizer = torch.optim.AdamW(model.parameters())
    try:
        step = load_checkpoint(path, model, optimizer)["step"]
    except FileNotFoundError:
        step = 0
        model(torch.ones(1, 301)).sum().backward()
        optimizer.step()
    else:
        for shard, value in shards_and_values(model, optimizer, step):
            assert torch.equal(shard, value), f"the save of step {step} is torn"
    pipe.send(("resumed", step))

    def advance(step):
        for shard, value in shards_and_values(model, optimizer, step):
            shard.copy_(value)

    advance(step + 1)
    while True:
        step += 1
        result = save_checkpoint(
            path, model, optimizer, extra={"step": step}, blocking=blocking, keep=keep
        )
        if not blocking:
            advance(step + 1)  # while the save is being written
            result.result()
        pipe.send(("saved", step))
        advance(step + 1)


def report_errors(*arguments):
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115  # survivors complain of their dead peers
    try:
        run_rank(*arguments)
    except BaseException:
        arguments[-1].send(("failed", traceback.format_exc()))


def receive(pipe, expected):
    assert wait([pipe], PATIENCE_SECONDS), f"a rank hangs before it has {expected}"
    kind, value = pipe.recv()
    assert kind == expected, value
    return value


def run_round(rng, rendezvous, path, acknowledged, seconds_a_save):
    """Returns the newest acknowledged step, and how long a save takes if this round timed one."""
    world_size, blocking, keep = rng.randint(1, 3), rng.random() < 0.5, rng.choice([1, 1, 2])
    ranks, pipes = [], []
    try:
        for rank in range(world_size):
            ours, theirs = FORK.Pipe(duplex=False)
            arguments = (rank, world_size, rendezvous, path, blocking, keep, theirs)
            ranks.append(FORK.Process(target=report_errors, args=arguments))
            ranks[-1].start()
            theirs.close()
            pipes.append(ours)
        (resumed,) = {receive(pipe, "resumed") for pipe in pipes}
        assert resumed >= acknowledged, f"step {acknowledged} was lost: resumed at {resumed}"
        acknowledged = resumed
        if seconds_a_save is None or rng.random() < 0.5:
            start = time.monotonic()
            acknowledged = receive(pipes[0], "saved")
            seconds_a_save = time.monotonic() - start
        time.sleep(rng.uniform(0, 2 * seconds_a_save))
        for pipe in pipes:
            while pipe.poll():
                acknowledged = max(acknowledged, receive(pipe, "saved"))
        os.kill(rng.choice(ranks).pid, signal.SIGKILL)
        time.sleep(rng.choice([0, rng.uniform(0, seconds_a_save)]))  # the others may go on a while
    finally:
        for process in ranks:
            process.kill()
        for process in ranks:
            process.join()
    for pipe in pipes:
        try:
            while True:
                kind, value = pipe.recv()
                acknowledged = max(acknowledged, value) if kind == "saved" else acknowledged
        except (EOFError, OSError):
            pipe.close()
    return acknowledged, seconds_a_save


def check_saves(path, pipe):
    """In a process of its own, since a store's driver does not survive a fork."""
    try:
        root, names = locate(path), []
        with contextlib.suppress(FileNotFoundError):  # killed before the first save began
            names = root.names()
        faults = [
            f for save in (saves_under(root) if names else ()) for f in open_save(save).faults()
        ]
        assert not faults, faults
        pipe.send(("checked", [name for name in names if name.startswith(".")]))
    except BaseException:
        pipe.send(("failed", traceback.format_exc()))


def marks_after_checking(path):
    ours, theirs = FORK.Pipe(duplex=False)
    (checker := FORK.Process(target=check_saves, args=(path, theirs))).start()
    marks = receive(ours, "checked")
    checker.join()
    return marks


def main():
    parser = argparse.ArgumentParser(prog="kill-while-saving", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--folder", help="test this file system (default: the temporary one)")
    where.add_argument("--url", help="test this store, in a new folder, where the last saves stay")
    where.add_argument("--moto", action="store_true", help="test S3 on a server on the loopback")
    args = parser.parse_args()
    rng, acknowledged, seconds_a_save, unfinished = random.Random(args.seed), 0, None, set()
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch, contextlib.ExitStack() as stack:
        if args.moto:
            os.environ.update(stack.enter_context(object_store()))
            importlib.import_module("s3fs")  # once, before the forks
            args.url = "s3://bucket"
        path = f"{args.url or scratch}/kills-{secrets.token_hex(4)}"
        for kill in range(args.kills + 1):  # the last round resumes after the last counted kill
            rendezvous = Path(scratch, f"rendezvous-{kill}").absolute()
            acknowledged, seconds_a_save = run_round(
                rng, rendezvous, path, acknowledged, seconds_a_save
            )
            new = set(marks_after_checking(path)) - unfinished
            if new and kill < args.kills:
                unfinished.add(max(new))
    print(
        f"{args.kills} kills, of which {len(unfinished)} left a save half written or half deleted. "
        f"{acknowledged} saves were acknowledged; none was lost, and none was torn."
    )


if __name__ == "__main__":
    main()
