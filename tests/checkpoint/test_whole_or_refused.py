"""A save holds whole steps, and a load gives what was saved. Otherwise they raise.

CI samples the calls at which a step is interrupted. `HP_INTERRUPT_EVERY=1` takes each one.
"""

import cProfile
import gc
import os
import pstats
import signal
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor

import hyper_parallel as hp
from tests.checkpoint.state_twins import assert_same, local_copy, mesh_of
from tests.ranks import ACCELERATORS, on_ranks

EVERY = os.environ.get("HP_INTERRUPT_EVERY")
PATIENCE = 3600 if EVERY else 600
GENERATOR = 0x20


def net(seed=0, depth=2, **options):
    torch.manual_seed(seed)
    return hp.fully_shard(nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth))), **options)


def backward(model, device="cpu"):
    model(torch.ones(2, 4, device=device)).square().mean().backward()


def refused(cause):
    return pytest.raises(RuntimeError, match=f"half changed.*{cause}")


@on_ranks(2)
def test_half_a_step_is_refused_however_it_came_about(tmp_path):
    model = net()

    def update_by_hand(write):
        backward(model)
        for index, param in enumerate(model.parameters()):
            if index:
                with refused("but not"):
                    hp.save_checkpoint(tmp_path, model)
            with torch.no_grad():
                write(index, param)
        hp.save_checkpoint(tmp_path, model)

    update_by_hand(lambda index, p: (p.data if index % 2 else p).add_(p.grad, alpha=-0.1))
    try:
        raise KeyboardInterrupt  # as between a pass of decay and one of descent
    except KeyboardInterrupt:
        with refused("by hand has ended"):
            hp.save_checkpoint(tmp_path, model)
        model.zero_grad()
        hp.save_checkpoint(tmp_path, model)
    update_by_hand(lambda _, p: p.to_local().add_(p.grad.to_local(), alpha=-0.1))

    optimizer = torch.optim.AdamW(model.parameters())
    backward(model)
    if dist.get_rank() == 0:
        optimizer.step()
    with refused("only some ranks"):
        hp.save_checkpoint(tmp_path, model, optimizer)
    with refused("only some ranks"):
        hp.export_safetensors(model, tmp_path / "export")
    optimizer.zero_grad(set_to_none=False)
    with refused("only some ranks"):
        hp.save_checkpoint(tmp_path, model, optimizer)
    if dist.get_rank() == 1:
        optimizer.step()
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: backward(model) or 1 / 0)
    hp.save_checkpoint(tmp_path, model, optimizer)  # the closure's failure changed nothing
    optimizer.state[model[1].weight]["exp_avg"] = None
    with pytest.raises((AttributeError, TypeError)):
        optimizer.step(closure=lambda: backward(model))
    with refused("cut AdamW"):
        hp.save_checkpoint(tmp_path, model)

    model = net()
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in model]
    backward(model)
    optimizers[0].step()
    hp.save_checkpoint(tmp_path, model, optimizers)  # from the loop, as in a GAN
    earlier = signal.signal(
        signal.SIGUSR2, lambda *_: hp.save_checkpoint(tmp_path, model, optimizers)
    )
    with refused("but not 1.bias"):
        signal.raise_signal(signal.SIGUSR2)
    signal.signal(signal.SIGUSR2, earlier)

    def step_then_fail(param):
        optimizers[1].step()
        model[0][0].weight.grad = model[0][0].bias.grad = None
        raise KeyboardInterrupt

    model = nn.Sequential(net(depth=1), net(depth=1))
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in hp.fully_shard(model)]
    model[1][0].bias.register_post_accumulate_grad_hook(step_then_fail)
    with refused("but not 0.0.bias"):
        try:
            backward(model)
        finally:
            hp.save_checkpoint(tmp_path, model, optimizers)


def save_in_handler(*arguments):
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        hp.save_checkpoint(*arguments)


@on_ranks(2)
def test_an_interrupted_loop_must_have_made_its_usual_writes_or_none(tmp_path):
    def step():
        backward(model)
        optimizer.step()
        optimizer.zero_grad()

    def shift(params, by):
        for param in params:
            param.data.add_(by)

    model = net()
    optimizer = torch.optim.SGD(params := list(model.parameters()), lr=0.1)
    for _ in range(2):  # sharpness-aware training perturbs the weights, and restores them
        step()
        shift(params, 1)
        with refused("writes by hand"):
            save_in_handler(tmp_path, model)
        shift(params, -1)
    save_in_handler(tmp_path, model)
    step()
    save_in_handler(tmp_path, model)
    shift(params[:1] * 2, 1)
    with refused("writes by hand.*0.weight"):
        save_in_handler(tmp_path, model)
    hp.load_checkpoint(tmp_path, model)
    save_in_handler(tmp_path, model)
    for _ in range(2):  # as an average is taken every few steps
        step(), step(), shift(params[1:], 0.5)
    save_in_handler(tmp_path, model)
    fresh = torch.optim.SGD((resumed := net()).parameters(), lr=0.1)
    hp.load_checkpoint(tmp_path, resumed)
    backward(resumed)
    shift(resumed.parameters(), 1)
    with refused("writes by hand"):
        save_in_handler(tmp_path, resumed, fresh)

    step()
    other = {**net(seed=1).state_dict(), "1.bias": torch.ones(5)}
    with refused("writes by hand"):
        try:
            model.load_state_dict(other)
        finally:
            hp.save_checkpoint(tmp_path, model)

    backward(model := net())
    model[0].weight.data.to_local().add_(1)  # which no version counter shows
    with refused("0.weight by hand has ended"):
        save_in_handler(tmp_path, model)


def interrupt(action, at, then):
    """Raise at the `at`th call within `action`, and call `then` in `finally`. Returns the count."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        # Python swallows what a finalizer raises, or a generator that it is closing.
        code = frame.f_code
        if not (code.co_flags & GENERATOR or "weakref" in code.co_filename):
            count += 1
            if count == at:
                raise KeyboardInterrupt

    earlier = sys.gettrace()
    try:
        try:
            sys.settrace(trace)
            action()
        finally:
            sys.settrace(earlier)
            torch.set_grad_enabled(True)  # the interrupt may have hit the exit of `no_grad`
            then()
    except KeyboardInterrupt:
        pass
    return count


def sweep(folder, device, make, **options):
    model = net(mesh=mesh_of(device), **options)
    optimizers, outcomes = make(model), []

    def state():
        moments = hp.get_optimizer_state_dict(model, optimizers)["state"]
        return local_copy([model.state_dict(), moments])

    def step():
        for optimizer in optimizers:
            optimizer.step()

    def rewind():
        hp.load_checkpoint(folder / "start", model, optimizers)
        model.zero_grad()
        backward(model, device)

    def save():
        try:
            hp.save_checkpoint(folder / "run", model, optimizers, keep=1)
        except RuntimeError as error:
            assert "half changed" in str(error)
            outcomes.append("refused")
            return
        hp.load_checkpoint(folder / "run", model, optimizers)
        found = state()
        alike = [n for n, s in wholes.items() if all(torch.equal(found[k], s[k]) for k in s)]
        dist.all_gather_object(on_all := [None] * dist.get_world_size(), alike)
        assert on_all[0] == on_all[1] != []
        outcomes.extend(alike)

    backward(model, device)
    step()
    hp.save_checkpoint(folder / "start", model, optimizers)
    rewind()
    step()  # or the count would include the filling of caches
    rewind()
    gc.collect()
    wholes = {"before": state()}
    dist.broadcast_object_list(calls := [interrupt(step, None, tuple)])
    wholes["after"] = state()
    for at in (*range(1, calls[0], int(EVERY or calls[0] // 5)), 10**9):
        rewind()
        interrupt(step, at, save)
    assert set(outcomes) == {"before", "refused", "after"}, (calls, outcomes)
    print(f"{calls[0]} calls:", {each: outcomes.count(each) for each in set(outcomes)})


@on_ranks(2, timeout=PATIENCE)
def test_an_exception_at_any_call_of_a_step(tmp_path):
    sweep(tmp_path / "1", "cpu", lambda model: [torch.optim.AdamW(model.parameters())])
    sweep(tmp_path / "2", "cpu", lambda model: [torch.optim.Adam(m.parameters()) for m in model])


@on_ranks(2, devices=ACCELERATORS, timeout=PATIENCE)
def test_an_exception_at_any_call_of_an_overlapped_step(device, tmp_path):
    def make(model):
        return [hp.optim.AdamW(model.parameters(), overlap=True)]

    sweep(tmp_path, device, make, offload_policy=hp.CPUOffloadPolicy())


class NeedsWidth(torch.optim.Optimizer):
    """Refuses tiny tensors, as quantized optimizers do."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.shape[-1] % 4:
                raise RuntimeError("rows must be multiples of 4")
            moment = self.state[param].setdefault("moment", torch.zeros_like(param))
            param.sub_(moment.lerp_(param.grad, 0.5))


@on_ranks(2)
def test_a_load_gives_what_was_saved_or_raises(tmp_path, monkeypatch):
    monkeypatch.setattr("hyper_parallel.sharding.module.overrides._PATIENCE_SECONDS", 60)
    model, rank = net(), dist.get_rank()
    backward(model)
    (optimizer := NeedsWidth(model.parameters())).step()
    dcp.save(hp.get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path / "dcp")
    template = hp.get_optimizer_state_dict(model, fresh := NeedsWidth(model.parameters()))
    dcp.load(template, checkpoint_id=tmp_path / "dcp")
    hp.set_optimizer_state_dict(model, fresh, template)
    assert_same(local_copy(fresh.state_dict()), local_copy(optimizer.state_dict()), 0)

    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / f"{rank}.pt")
    dist.barrier()
    (resumed := net(seed=1)).load_state_dict(torch.load(tmp_path / f"{rank}.pt")[0])
    assert_same(local_copy(resumed.state_dict()), local_copy(model.state_dict()), 0)
    weights, moments = torch.load(tmp_path / f"{1 - rank}.pt")
    with pytest.raises(RuntimeError, match="another rank's shard"):
        resumed.load_state_dict(weights)
    with pytest.raises(RuntimeError, match="another rank's shard"):
        hp.set_model_state_dict(resumed, weights)
    with pytest.raises(RuntimeError, match="another rank's shard"):  # on the writer's rank too
        resumed.load_state_dict(torch.load(tmp_path / "0.pt")[0])
    for loaded in NeedsWidth(model.parameters()), optimizer:  # the second has stepped before
        loaded.load_state_dict(moments)
        with pytest.raises(RuntimeError, match="another rank's shard"):
            loaded.step()

    hp.export_safetensors(model, tmp_path / "export")
    with torch.device("meta"):
        deeper = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    hp.fully_shard(deeper).to_empty(device="cpu")
    with pytest.raises(ValueError, match=r"lacks '2\.weight'.*to_empty"):
        hp.load_pretrained(deeper, tmp_path / "export", strict=False)
    deeper[2].reset_parameters()
    hp.load_pretrained(deeper, tmp_path / "export", strict=False)
    assert_same(local_copy(deeper[:2].state_dict()), local_copy(model.state_dict()), 0)


@on_ranks(2)
def test_a_frozen_parameter_that_a_resume_would_lack_is_kept(tmp_path):
    def job(seed=0, first=2):
        model = net(seed, depth=6)
        model[:first].requires_grad_(False)
        return model

    def held(model, folder):
        save = hp.save_checkpoint(tmp_path / folder, model, frozen=False, keep=1)
        data = b"".join(file.read_bytes() for file in save.glob("*.safetensors"))
        return [n for n in range(6) if f'"model.{n}.weight"'.encode() in data]

    model = job(first=4)
    model[0].weight.data.mul_(2)  # as the script would again
    model[3].register_forward_pre_hook(lambda layer, _: (layer.weight.data.mul_(0.5), None)[1])
    backward(model)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model[4].requires_grad_(False)
    model[1].weight.data.lerp_(model[5].weight.data, 0.5)  # an averaged teacher
    if dist.get_rank() == 1:
        model[2].weight.data.to_local().add_(1)
    assert held(model, "run") == [1, 2, 3, 4, 5]
    hp.load_checkpoint(tmp_path / "run", model)
    assert held(model, "run") == [1, 2, 3, 4, 5]
    hp.load_checkpoint(tmp_path / "run", resumed := job(first=5))
    assert held(resumed, "elsewhere") == [1, 2, 3, 4, 5]

    hp.save_checkpoint(tmp_path / "base", job(seed=1))
    hp.load_checkpoint(tmp_path / "base", tuned := job(first=5))
    backward(tuned)
    assert held(tuned, "adapter") == [5]
    tuned.unshard()
    tuned[0].weight.data.mul_(2)
    assert held(tuned, "adapter") == [0, 5]
    assert held(tuned, "base") == [0, 1, 2, 3, 4, 5]  # it has just deleted the save that had them

    model = job(first=5)
    cached = model[0].weight.data.to_local()
    optimizer = torch.optim.Adam(model.parameters())
    hp.save_checkpoint(tmp_path / "last", model, optimizer)
    backward(model)
    cached.add_(1)
    for index, assign in (1, False), (2, True):
        value = model[5].weight.detach().clone()
        model.load_state_dict({f"{index}.weight": value}, strict=False, assign=assign)
    assert held(model, "best") == [0, 1, 2, 5]
    hp.load_checkpoint(tmp_path / "best", resumed := job(first=5))
    resumed[3].weight.data.mul_(2)  # before the first backward, but after the resume
    assert held(resumed, "best") == [0, 1, 2, 3, 5]
    resumed = job(first=5)
    hp.load_checkpoint(tmp_path / "last", resumed, torch.optim.Adam(resumed.parameters()))
    assert held(resumed, "best of another") == [0, 1, 2, 3, 4, 5]


@on_ranks(2)
def test_frozen_parameters_left_out_and_loading_what_both_have(tmp_path):
    model = net(depth=3)
    model[0].requires_grad_(False)
    backward(model)
    (optimizer := torch.optim.Adam(model.parameters())).step()
    model[1].requires_grad_(False)  # but it has state
    save = hp.save_checkpoint(tmp_path, model, optimizer, frozen=False)
    assert all(b'"model.0.' not in file.read_bytes() for file in save.iterdir())
    other = net(seed=1, depth=3)
    expected = local_copy({**model.state_dict(), **other[0].state_dict(prefix="0.")})
    hp.load_checkpoint(tmp_path, other)
    assert_same(local_copy(other.state_dict()), expected, 0)
    with torch.device("meta"):
        blank = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    hp.fully_shard(blank)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"'0\.weight'.*no values"):
            hp.load_checkpoint(tmp_path, blank)
        blank.to_empty(device="cpu")

    hp.save_checkpoint(tmp_path, model, optimizer)
    for depth in 2, 4:
        other = net(seed=1, depth=depth)
        fresh = torch.optim.Adam(other.parameters())
        both = {name: model.state_dict().get(name, own) for name, own in other.state_dict().items()}
        expected = local_copy(both)
        with pytest.raises(ValueError, match="strict=False"):
            hp.load_checkpoint(tmp_path, other, fresh)
        hp.load_checkpoint(tmp_path, other, fresh, strict=False)
        assert_same(local_copy(other.state_dict()), expected, 0)
        assert len(fresh.state) == depth
        moments = fresh.state[other[1].weight], optimizer.state[model[1].weight]
        assert_same(*map(local_copy, moments), 0)
    with pytest.raises(ValueError, match="another model"):
        hp.load_checkpoint(tmp_path, hp.fully_shard(nn.Linear(4, 4)), strict=False)


@on_ranks(1)
def test_work_is_linear_in_the_parameters(tmp_path):
    def calls(action):
        (profile := cProfile.Profile()).runcall(action)
        return pstats.Stats(profile).total_calls

    def work(count):
        model = nn.Identity()
        for index in range(count):
            model.register_parameter(f"p{index}", nn.Parameter(torch.ones(2)))
        hp.fully_shard(model)
        ema = {name: param.detach().clone() for name, param in model.named_parameters()}
        save = calls(lambda: hp.save_checkpoint(tmp_path / str(count), model, extra={"ema": ema}))
        return save, calls(model.state_dict)

    work(2)
    for few, many in zip(work(20), work(200), strict=True):
        assert many < 11 * few


@on_ranks(2)
def test_a_dtensor_whose_spec_has_another_dtype_is_saved_in_its_own(tmp_path):
    weight = (model := net())[0].weight.detach()
    narrow = DTensor(weight.to_local().bfloat16(), weight._spec, requires_grad=False)  # as FSDP2's
    hp.save_checkpoint(tmp_path, model, extra=narrow)
    assert_same(hp.load_checkpoint(tmp_path, model).to_local(), narrow.to_local(), 0)
