"""Ranks that do different things: it works, it is an error within seconds, or a wait says why."""

import gc
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import hyper_parallel as hp
from hyper_parallel.comm import watchdog
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import Net, Twins, mesh_of, sgd, shard, squares
from tests.support.record import logged, no_races


@on_ranks(4, devices=ALL_DEVICES)
def test_unequal_micro_batches_that_send_nothing(device):
    for mesh in mesh_of(device), mesh_of(device, (2, 2)):
        twins = Twins().sharded(mesh, reshard_after_forward=False)
        for step in range(3):
            counts = [2 + (step + rank) % 3 for rank in range(4)]
            for rank, count in enumerate(counts):
                sum(squares(twins.plain, micro, rank) / 4 for micro in range(count)).backward()
            for micro in range(counts[twins.rank]):
                twins.model.set_requires_gradient_sync(micro == counts[twins.rank] - 1)
                twins.model.set_reshard_after_backward(micro == counts[twins.rank] - 1)
                squares(twins.model, micro, twins.rank).backward()
            twins.step()


@on_ranks(4, devices=ALL_DEVICES)
def test_join_serves_ranks_with_more_batches(device):
    for shape, options in (
        ((4,), {}),
        ((4,), {"reshard_after_forward": 2}),
        ((2, 2), {"offload_policy": hp.CPUOffloadPolicy(), "reshard_after_forward": False}),
    ):
        twins = Twins().sharded(mesh_of(device, shape), **options)
        with no_races(device):
            for mode in torch.no_grad, torch.inference_mode:
                with mode(), hp.join(twins.model):
                    steps = range(twins.rank)
                    losses = [squares(twins.model, step, twins.rank) for step in steps]
                for step, loss in enumerate(losses):
                    twins.close("loss", loss, squares(twins.plain, step, twins.rank))
                twins.train(steps=1)


@on_ranks(2)
def test_join_refuses_a_backward_and_lets_the_others_finish():
    twins = Twins().sharded(mesh_of("cpu"))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"backward.*hp\.join"), hp.join(twins.model):
            squares(twins.model, 0, 0).backward()
    else:
        with torch.no_grad(), hp.join(twins.model):
            losses = [squares(twins.model, step, 1) for step in range(3)]
        twins.close("loss", losses[2], squares(twins.plain, 2, 1))
    twins.train(steps=2)
    with pytest.raises(ValueError, match="not sharded"), hp.join(twins.plain):
        pass


@on_ranks(2)
def test_one_rank_alone_may_evaluate_what_is_gathered():
    twins = Twins().sharded(mesh_of("cpu"), reshard_after_forward=False).train(steps=1)
    for unit in (twins.model, *twins.model.blocks):
        unit.unshard()
    if dist.get_rank() == 0:
        with torch.no_grad():
            twins.close("loss", *twins.both(lambda net: squares(net, 0, 0)))
    twins.train(steps=2)


@pytest.mark.parametrize("call", ["save", "export", "clip", "state dict"])
@on_ranks(2, isolated=True, timeout=60)
def test_a_collective_call_against_a_step_is_an_error(call, tmp_path):
    model = shard(Net(), mesh_of("cpu"))
    optimizer = sgd(model)
    with pytest.raises(RuntimeError, match=r"Ranks disagree.*runs Net"):
        for _ in range(3 + dist.get_rank()):
            optimizer.zero_grad()
            squares(model, 0, 0).backward()
            optimizer.step()
        {
            "save": lambda: hp.save_checkpoint(tmp_path, model, optimizer),
            "export": lambda: hp.export_safetensors(model, tmp_path),
            "clip": lambda: hp.clip_grad_norm_(model.parameters(), 1.0),
            "state dict": lambda: hp.get_model_state_dict(model),
        }[call]()


@on_ranks(2, isolated=True)
def test_a_long_wait_says_once_what_the_others_did_and_points_to_join(monkeypatch):
    monkeypatch.setattr(watchdog, "ASK_SECONDS", 0.5)
    monkeypatch.setattr(watchdog, "EXPLAIN_SECONDS", 3.0)
    model, signal = shard(Net(), mesh_of("cpu")), dist.group.WORLD.get_group_store().clone()

    def tell_when_explained():
        while not any("has waited" in line for line in lines):
            time.sleep(0.05)
        signal.set("explained", "")

    with torch.no_grad(), logged() as lines:
        for step in range(4):
            if step == 3 and dist.get_rank() == 0:
                threading.Thread(target=tell_when_explained, daemon=True).start()
            elif step == 3:
                signal.wait(["explained"])
            squares(model, step, 0)
    explanations = [line for line in lines if "has waited" in line]
    assert len(explanations) == (dist.get_rank() == 0)
    for line in explanations:
        assert "rank 1 ends the forward of Net without gradients" in line and "hp.join" in line


@on_ranks(2, isolated=True)
def test_a_destroyed_group_leaves_no_thread_behind():
    before = set(threading.enumerate())
    group = dist.new_group()
    squares(shard(Net(), DeviceMesh.from_group(group, "cpu")), 0, 0).backward()
    (thread,) = (each for each in set(threading.enumerate()) - before if "watchdog" in each.name)
    dist.barrier()
    dist.destroy_process_group(group)
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()
