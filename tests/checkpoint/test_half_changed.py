"""A model in the middle of a change is not saved, and a signal becomes a save between steps."""

import concurrent.futures
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from hyper_parallel.checkpoint.model.loading import ModelLoad
from tests.checkpoint.state_twins import mesh_of, train, trained
from tests.ranks import ALL_DEVICES, on_ranks


class Interrupted(torch.optim.SGD):
    """Calls `midway` between two parameters."""

    midway = staticmethod(lambda: None)

    @torch.no_grad()
    def step(self):
        first, *others = self.param_groups[0]["params"]
        first.add_(1)
        self.midway()
        for param in others:
            param.add_(1)


def fail():
    raise KeyboardInterrupt


@on_ranks(2, devices=ALL_DEVICES)
def test_a_save_in_the_middle_of_a_step_is_refused(device, tmp_path):
    def save():
        with pytest.raises(RuntimeError, match=r"half changed.*Preemption"):
            hp.save_checkpoint(tmp_path, model, optimizer, keep=1)
        with pytest.raises(RuntimeError, match="half changed"):
            hp.export_safetensors(model, tmp_path / "export")

    model, *_ = trained(mesh_of(device))
    optimizer = Interrupted(model.parameters())
    hp.save_checkpoint(tmp_path, model, optimizer)
    signal.signal(signal.SIGUSR2, lambda *_: save())
    optimizer.midway = lambda: signal.raise_signal(signal.SIGUSR2)
    optimizer.step()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        optimizer.midway = lambda: pool.submit(save).result()
        optimizer.step()
    if dist.get_rank() == 1:  # only one rank is inside its step
        optimizer.midway = save
        optimizer.step()
    else:
        save()
    optimizer.midway = fail
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    save()
    assert os.listdir(tmp_path) == ["save-000001"]

    hp.load_checkpoint(tmp_path, model, optimizer)
    assert hp.save_checkpoint(tmp_path, model, optimizer).name == "save-000002"


@on_ranks(1)
def test_only_what_replaces_the_torn_values_lifts_a_refusal(tmp_path, monkeypatch):
    def refused(*optimizers):
        with pytest.raises(RuntimeError, match="half changed"):
            hp.save_checkpoint(tmp_path / "run", model, list(optimizers))

    def tear():
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        refused()

    model, other = nn.Linear(2, 2), nn.Linear(2, 2)  # which are not even sharded
    optimizer = Interrupted(model.parameters())
    optimizer.midway = fail
    hp.export_safetensors(model, tmp_path / "export")
    tear()
    torch.optim.SGD(other.parameters()).step()
    refused()
    hp.load_pretrained(model, tmp_path / "export")
    refused(optimizer)
    hp.save_checkpoint(tmp_path / "run", model)
    tear()
    (successor := torch.optim.SGD(model.parameters())).step()
    hp.save_checkpoint(tmp_path / "run", model, successor)

    state = hp.get_model_state_dict(model)
    for load in (
        lambda: hp.load_pretrained(model, tmp_path / "export"),
        lambda: hp.set_model_state_dict(model, state),
    ):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ModelLoad, "commit", lambda _: fail())
            load()
        refused()
        load()
        hp.save_checkpoint(tmp_path / "run", model)


@on_ranks(2)
def test_a_hook_after_the_step_may_save(tmp_path):
    mesh = mesh_of("cpu")
    model, optimizer, *_ = trained(mesh)
    optimizer.register_step_post_hook(lambda *_: hp.save_checkpoint(tmp_path, model, optimizer))
    train(model, optimizer, mesh=mesh)
    assert sorted(os.listdir(tmp_path)) == ["save-000001", "save-000002"]


def test_a_save_inside_a_save_or_a_load_is_refused(tmp_path):
    class Saving(nn.Linear):
        def get_extra_state(self):
            with pytest.raises(RuntimeError, match="interrupts another save or load"):
                hp.save_checkpoint(tmp_path, nn.Linear(1, 1))

        def set_extra_state(self, state):
            fail()

    hp.save_checkpoint(tmp_path, model := Saving(1, 1))
    with pytest.raises(KeyboardInterrupt):
        hp.load_checkpoint(tmp_path, model)
    with pytest.raises(RuntimeError, match="cut a load short"):
        hp.save_checkpoint(tmp_path, model, keep=1)
    assert os.listdir(tmp_path) == ["save-000001"]


@on_ranks(3, devices=ALL_DEVICES)
def test_a_signal_to_one_rank_stops_all_at_one_step(device, tmp_path):
    mesh, heard = mesh_of(device), []
    model, optimizer, *_ = trained(mesh)
    signal.signal(signal.SIGUSR1, lambda *_: heard.append(step))
    preemption = hp.Preemption()
    for step in range(10):
        if (dist.get_rank(), step) == (2, 3):
            os.kill(os.getpid(), signal.SIGUSR1)
        train(model, optimizer, [step], mesh)
        if preemption.requested():
            break
    assert step == 4 and preemption.requested()
    assert heard == [3] * (dist.get_rank() == 2)
    hp.save_checkpoint(tmp_path, model, optimizer, extra=step)
    assert hp.load_checkpoint(tmp_path, model, optimizer) == 4


@on_ranks(1)
def test_preemption_alone_and_in_a_forked_child():
    for signals in "SIGTERM", [signal.SIGKILL], [0]:
        with pytest.raises(ValueError, match="signals must be"):
            hp.Preemption(signals)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    preemption = hp.Preemption()
    if not (child := os.fork()):
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    assert not preemption.requested()
    signal.raise_signal(signal.SIGTERM)
    assert preemption.requested()


@on_ranks(1)
def test_a_loaders_workers_survive_the_signal_that_torchrun_passes_on():
    preemption, seen = hp.Preemption(), []
    for item in torch.utils.data.DataLoader(range(8), num_workers=1, prefetch_factor=1):
        if item == 1:
            os.killpg(os.getpid(), signal.SIGTERM)  # each test's rank leads a group of its own
        seen.append(item)
    assert len(seen) == 8 and preemption.requested()


@on_ranks(2)
def test_a_buffer_that_was_filled_and_replaced_is_not_taken_for_blank(tmp_path):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8)))
        for block in model:
            block.register_buffer("table", torch.ones(4, dtype=torch.cfloat), persistent=False)
    hp.auto_shard(model).to_empty(device="cpu")
    for block in model:
        block.table = torch.ones(4, dtype=torch.cfloat)
        block.table = block.table * 2  # often at the address of the first, which is dead
    hp.save_checkpoint(tmp_path, model)
    hp.load_checkpoint(tmp_path, model)
    assert all((block.table == 2).all() for block in model)
