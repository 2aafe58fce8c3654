"""`AdamW(overlap=True)`: the same bits as without, whatever looks meanwhile."""

import copy
import io
import os
import signal

import pytest
import torch
import torch.distributed as dist

import hyper_parallel as hp
from hyper_parallel.optim import adamw_step, norm
from tests.ranks import ACCELERATORS, ALL_DEVICES, on_ranks
from tests.support.late_worker import LateWorker
from tests.support.oracle import Net, Twins, batch, mesh_of, shard, squares, whole
from tests.support.record import no_races
from tests.support.sampling import IS_QUICK

BF16 = hp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)


class Run:
    """A short training, which notes all that `meanwhile` sees right after each step."""

    def __init__(self, mesh, overlap, *, lr=0.01, fused=None, depth=3, **options):
        torch.manual_seed(0)
        self.model = shard(Net(depth=depth), mesh, offload_policy=hp.CPUOffloadPolicy(), **options)
        self.weight = self.model.blocks[1][0].weight
        params = self.model.parameters()
        self.optimizer = hp.optim.AdamW(params, copy.deepcopy(lr), fused=fused, overlap=overlap)
        self.seen = []

    def backward(self, step):
        squares(self.model, step, dist.get_rank()).backward()

    def clip(self):
        self.seen.append(hp.clip_grad_norm_(self.model.parameters(), 0.05))

    def train(self, meanwhile=lambda run: None, backward=backward, steps=3):
        for step in range(steps):
            backward(self, step)
            self.clip()
            self.optimizer.step()
            self.seen.append(meanwhile(self))
            self.optimizer.zero_grad()
        return self.result()

    def result(self):
        return snapshot([self.seen, self.model.state_dict(), self.optimizer.state_dict()["state"]])


def snapshot(value):
    return hp.sharding.map_tensors(lambda t: getattr(t, "_local_tensor", t).detach().clone(), value)


def assert_same(got, want, what=""):
    torch.testing.assert_close(got, want, rtol=0, atol=0, msg=lambda text: f"{what}: {text}")


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@torch.no_grad()
def evaluate(run):
    return run.model(batch(9, 0, run.model)).cpu()


def scale(tensor):
    with torch.no_grad():
        tensor.mul_(0.5)


def give_device_back(run):
    with hp.offloaded(run.model, run.optimizer):
        return snapshot(run.weight)


def unsharded(run):
    run.model.unshard()
    seen = run.model.head.weight.detach().cpu()
    run.model.reshard()
    return seen


def reload(run):
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    run.model.load_state_dict(run.model.state_dict())


MEANWHILE = {
    "nothing": lambda run: None,
    "reads a weight": lambda run: whole(run.weight),
    "reads through data": lambda run: snapshot(run.weight.data),
    "reads a gradient": lambda run: snapshot(run.weight.grad),
    "reads a moment": lambda run: snapshot(run.optimizer.state[run.weight]["exp_avg"]),
    "writes a weight": lambda run: scale(run.weight),
    "writes a gradient": lambda run: scale(run.weight.grad),
    "writes a moment": lambda run: scale(run.optimizer.state[run.weight]["exp_avg_sq"]),
    "replaces data": lambda run: setattr(run.weight, "data", torch.ones(run.weight.shape)),
    "zeroes gradients": lambda run: run.optimizer.zero_grad(set_to_none=False),
    "drops gradients": lambda run: run.model.zero_grad(),
    "steps again": lambda run: run.optimizer.step(),
    "clips again": Run.clip,
    "runs a backward": lambda run: run.backward(7) or snapshot(run.weight.grad),
    "evaluates": evaluate,
    "unshards": unsharded,
    "copies": lambda run: snapshot(copy.deepcopy(run.model).state_dict()),
    "pickles": lambda run: snapshot(saved_and_loaded(run.optimizer.state_dict())["state"]),
    "consolidates": lambda run: (
        hp.consolidate_optimizer_state(run.model, run.optimizer) or {}
    ).get("state"),
    "reloads": reload,
    "gives the device back": give_device_back,
    "changes the rate": lambda run: run.optimizer.param_groups[0]["lr"].mul_(0.5).clone(),
}


@on_ranks(2, devices=ACCELERATORS)
def test_whatever_looks_sees_what_it_would_without_overlap(device, monkeypatch):
    mesh, _ = mesh_of(device), LateWorker(monkeypatch)
    for index, (name, meanwhile) in enumerate(MEANWHILE.items()):
        options = {"lr": torch.tensor(0.01)} | ({"mp_policy": BF16} if index % 2 else {})
        with no_races(device):
            runs = (Run(mesh, on, depth=2, **options) for on in (False, True))
            plain, overlapped = (run.train(meanwhile, steps=3 - IS_QUICK) for run in runs)
        assert_same(overlapped, plain, name)


def accumulate(run, step):
    for micro in range(3):
        run.backward(3 * step + micro)


def accumulate_without_sync(run, step):
    for micro in range(2):
        run.model.set_requires_gradient_sync(micro == 1)
        run.backward(2 * step + micro)


def leave_the_head_out(run, step):
    """On one rank, and then on all."""
    hidden = []
    with run.model.blocks[-1].register_forward_hook(lambda *args: hidden.append(args[-1])):
        output = run.model(batch(step, dist.get_rank(), run.model))
    (hidden[0] if dist.get_rank() < step * 3 else output).float().square().mean().backward()


def edit_before_clipping(run, step):
    run.backward(step)
    scale(run.weight.grad)


@on_ranks(4, devices=ACCELERATORS)
def test_the_same_bits_under_hsdp_and_accumulation(device, monkeypatch):
    mesh = mesh_of(device, (2, 2))
    for backward in accumulate, accumulate_without_sync, leave_the_head_out, edit_before_clipping:
        with no_races(device), monkeypatch.context() as patch:
            plain = Run(mesh, False, depth=2, mp_policy=BF16).train(backward=backward)
            assert_same(Run(mesh, True, depth=2, mp_policy=BF16).train(backward=backward), plain)
            LateWorker(patch)
            assert_same(Run(mesh, True, depth=2, mp_policy=BF16).train(backward=backward), plain)


@on_ranks(2, devices=ALL_DEVICES)
def test_it_trains_as_the_plain_model_does(device):
    twins = Twins().sharded(mesh_of(device), offload_policy=hp.CPUOffloadPolicy())
    ours = hp.optim.AdamW(twins.model.parameters(), 0.01, eps=1e-3, overlap=True)
    theirs = torch.optim.AdamW(twins.plain.parameters(), 0.01, eps=1e-3)
    for step in range(4):
        for micro in range(1 + step // 2):
            twins.backward(step=2 * step + micro)
        if step == 2:  # which the norm that came with the gradient knows nothing of
            twins.both(lambda net: scale(net.head.weight.grad))
        norm = hp.clip_grad_norm_(twins.model.parameters(), 0.05)
        twins.close("norm", norm, torch.nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.05))
        for optimizer in ours, theirs:
            optimizer.step()
            optimizer.zero_grad()
    twins.check_weights()


def count_updates(monkeypatch):
    launches, launch = [], adamw_step._launch
    monkeypatch.setattr(adamw_step, "_launch", lambda *args: launches.append(1) or launch(*args))
    return launches


@on_ranks(2, devices=ACCELERATORS)
def test_the_step_returns_at_once_and_a_gather_waits_only_for_its_own_update(device, monkeypatch):
    LateWorker(monkeypatch)
    run, launches, done = Run(mesh_of(device), True), count_updates(monkeypatch), []
    run.train(steps=2)
    run.seen.clear()
    for block in run.model.blocks:
        block.register_forward_pre_hook(lambda *_: done.append(len(launches)))
    measured, host_norm = [], norm.host_norm
    monkeypatch.setattr(norm, "host_norm", lambda t, *a: measured.extend(t) or host_norm(t, *a))
    run.backward(0)
    launches.clear()
    run.clip()
    run.optimizer.step()
    run.optimizer.zero_grad()
    assert not launches and not any(tensor.ndim for tensor in measured)
    run.backward(1)
    assert done[-3:] == [3, 4, 4]  # the root, the block that runs, and the one prefetched


@on_ranks(2, devices=ACCELERATORS)
def test_tensors_that_were_taken_earlier_are_not_left_behind(device, monkeypatch):
    mesh, _ = mesh_of(device), LateWorker(monkeypatch)
    for take in (
        lambda run: run.weight.detach().to_local(),
        lambda run: run.weight._local_tensor,
        lambda run: run.weight.detach().to_local()[1:].numpy(),
        lambda run: run.model.state_dict()["blocks.1.0.weight"].to_local(),
        lambda run: run.weight.grad.to_local(),
        lambda run: run.weight.grad._local_tensor.view(-1),
        lambda run: run.optimizer.state[run.weight]["exp_avg"].to_local(),
    ):
        results = []
        for overlap in False, True:
            run = Run(mesh, overlap)
            run.train(steps=2)
            run.backward(2)
            held = take(run)
            run.clip()
            results.append([torch.as_tensor(held).detach().clone()])
            run.optimizer.step()
            results[-1].append(torch.as_tensor(held).detach().clone())
        assert_same(*results)
        assert (
            not torch.equal(*results[0]) or held.data_ptr() == run.weight.grad.to_local().data_ptr()
        )


@on_ranks(2, devices=ACCELERATORS)
def test_a_scaler_skips_steps_and_a_save_holds_the_finished_step(device, tmp_path, monkeypatch):
    mesh, _ = mesh_of(device), LateWorker(monkeypatch)
    for fused in None, True:
        results = []
        for overlap in False, True:
            run, folder = Run(mesh, overlap, fused=fused), tmp_path / f"{fused}-{overlap}"
            scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=1)
            for step in range(4):
                loss = squares(run.model, step, dist.get_rank()).cpu()
                overflows = step == 1 and dist.get_rank() == 1
                scaler.scale(loss * torch.inf if overflows else loss).backward()
                scaler.step(run.optimizer)
                scaler.update()
                run.optimizer.zero_grad()
                if step == 2:
                    hp.save_checkpoint(folder, run.model, run.optimizer)
            results.append([run.result(), scaler.get_scale()])
            hp.load_checkpoint(folder, run.model, run.optimizer)
            results[-1].append(run.result())
            assert run.optimizer.state[run.weight]["step"] == 2
        assert_same(*results)


@on_ranks(2, devices=ACCELERATORS)
def test_an_error_in_the_update_surfaces_at_the_next_call(device, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    mesh, _ = mesh_of(device), LateWorker(monkeypatch)
    for next_call in (
        lambda run: run.optimizer.wait(),
        lambda run: run.optimizer.step(),
        lambda run: run.backward(1),
        lambda run: run.model.state_dict(),
    ):
        run = Run(mesh, True)
        run.backward(0)
        with monkeypatch.context() as patch:
            patch.setattr(adamw_step, "_update", fail)
            run.optimizer.step()
            with pytest.raises(MemoryError, match="no room"):
                next_call(run)
        run.optimizer.zero_grad()
        run.train(steps=1)


def test_overlap_must_be_a_bool():
    with pytest.raises(TypeError, match="overlap must be True or False"):
        hp.optim.AdamW([torch.nn.Parameter(torch.ones(1))], overlap="false")


@on_ranks(2, devices=ACCELERATORS)
def test_a_child_that_is_forked_after_the_step_sees_the_update(device, monkeypatch):
    def fork(run):
        reading, writing = os.pipe()
        if not (child := os.fork()):
            signal.alarm(20)
            os.write(writing, run.weight.to_local().detach().numpy().tobytes())
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        return list(os.read(reading, 1 << 16))

    mesh, _ = mesh_of(device), LateWorker(monkeypatch)
    assert_same(*(Run(mesh, overlap).train(fork, steps=1) for overlap in (True, False)))


@on_ranks(2, devices=ACCELERATORS)
def test_aliases_from_before_the_first_forward_follow_the_weight(device):
    for take in (
        lambda weight: weight.data,
        lambda weight: weight.detach(),
        lambda weight: weight.to_local(),
    ):
        run = Run(mesh_of(device), True)
        alias = take(run.weight)
        run.train(steps=1)
        assert_same(snapshot(alias), snapshot(run.weight))
