"""Shards and gradients that the program writes to, at any point of a step."""

import contextlib
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import hyper_parallel as hp
from hyper_parallel.sharding.group.residency import Registration
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import DIM, Net, Twins, batch, mesh_of, mlp, shard, squares
from tests.support.record import no_races

FOLLOWERS = [
    lambda slow, fast: slow.lerp_(fast, 0.3),
    lambda slow, fast: slow.data.mul_(0.7).add_(fast.data, alpha=0.3),
    lambda slow, fast: slow.copy_(0.7 * slow + 0.3 * fast),
    lambda slow, fast: setattr(slow, "data", 0.7 * slow.data + 0.3 * fast.data),
    lambda slow, fast: torch._foreach_lerp_([slow], [fast], 0.3),
    lambda slow, fast: torch.lerp(slow, fast, 0.3, out=slow),
    lambda slow, fast: slow.detach().__isub__(0.3 * (slow - fast)),
]


class Distilling(nn.Module):
    def __init__(self, follow):
        super().__init__()
        self.student, self.teacher, self.follow = mlp(), mlp().requires_grad_(False), follow

    def forward(self, x):
        guess = self.student(x)
        with torch.no_grad():
            for pair in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                self.follow(*pair)
            return guess, self.teacher(x.flip(1))


@on_ranks(2, devices=ALL_DEVICES)
def test_a_teacher_follows_from_inside_the_forward(device):
    mesh = mesh_of(device)
    for follow in FOLLOWERS:
        for units in ("student", "teacher"), ("student",), ("teacher",):
            twins = Twins(lambda follow=follow: Distilling(follow))
            for name in (*units, ""):
                hp.fully_shard(twins.model.get_submodule(name), mesh)
            with no_races(device):
                for step in range(3):
                    rows = torch.cat([batch(step, rank, twins.plain) for rank in range(2)])
                    F.mse_loss(*twins.plain(rows)).backward()
                    F.mse_loss(*twins.model(batch(step, twins.rank, twins.model))).backward()
                    twins.step()


@on_ranks(3, devices=ALL_DEVICES)
def test_an_average_is_updated_while_backward_is_pending(device):
    for follow in FOLLOWERS:
        twins = Twins().sharded(mesh_of(device))
        averages = twins.both(lambda net: [p.detach().clone() for p in net.parameters()])
        for step in range(2):
            mean = sum(squares(twins.plain, step, rank) for rank in range(3)) / 3
            losses = [squares(twins.model, step, twins.rank), mean]
            for net, kept, loss in zip((twins.model, twins.plain), averages, losses, strict=True):
                with torch.no_grad():
                    for pair in zip(kept, net.parameters(), strict=True):
                        follow(*pair)
                loss.backward()
            twins.step()
        for got, want in zip(*averages, strict=True):
            twins.close("average", got, want)


WRITES = [
    lambda w: w[5].zero_(),
    lambda w: w.data[2:6].fill_(3.0),
    lambda w: w.__setitem__((slice(None), 1), 2.0),
    lambda w: w.__setitem__(torch.tensor([0, 6]), torch.ones(2, DIM)),
    lambda w: w.view(-1)[30:40].mul_(2),
    lambda w: w.t()[3].add_(1),
    lambda w: w.chunk(2)[1].neg_(),
    lambda w: w[-2:].copy_(w[:2].mean(0)),
    lambda w: w.copy_(torch.arange(49.0).view(DIM, DIM)),
    lambda w: w.masked_fill_(torch.eye(DIM, dtype=torch.bool), 0),
    lambda w: w.fill_diagonal_(1),
    lambda w: w.bernoulli_(0.5),
    lambda w: w.add_(torch.randn_like(w)),
    lambda w: w[1:5].normal_(),
    lambda w: F.relu(w.data[1], inplace=True),
    lambda w: F.dropout(w.data, 0.5, inplace=True),
    lambda w: w.renorm_(2, 0, 0.5),
    lambda w: w.cumsum_(0),
    nn.init.normal_,
    nn.init.xavier_uniform_,
    nn.init.kaiming_normal_,
    nn.init.trunc_normal_,
    lambda w: nn.init.trunc_normal_(w, a=1, b=2),
    nn.init.orthogonal_,
    lambda w: nn.init.orthogonal_(w[:3]),
    nn.init.eye_,
]


@on_ranks(3)
def test_writes_and_initialisers_give_the_plain_model():
    twins = Twins().sharded(mesh_of("cpu"))
    for index, write in enumerate(WRITES):
        for net in twins.model, twins.plain:
            torch.manual_seed(index)
            with torch.no_grad():
                write(net.stem.weight)
        twins.close(f"write {index}", twins.model.stem.weight, twins.plain.stem.weight)


@on_ranks(2)
def test_ranks_with_one_seed_initialise_the_plain_model():
    with torch.device("meta"):
        model = shard(Net(), mesh_of("cpu")).to_empty(device="cpu")
    twins = Twins()
    twins.model = model
    for net in model, twins.plain:
        torch.manual_seed(1)
        for module in net.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()
    twins.check_weights()
    twins.train(steps=1)


@on_ranks(2)
def test_masks_apply_to_gradients():
    twins, mask = Twins().sharded(mesh_of("cpu")), torch.eye(DIM)
    twins.both(lambda net: net.stem.weight.register_hook(lambda grad: grad * mask))
    twins.backward()
    for weight in twins.both(lambda net: net.blocks[0][2].weight):
        weight.grad = weight.grad * mask[0, :, None]
    twins.step()


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        torch.manual_seed(3)
        for param in self.param_groups[0]["params"]:
            param.add_(param.grad + torch.randn_like(param), alpha=-0.1)


@on_ranks(2)
def test_the_code_of_users_optimizers_and_step_hooks_sees_whole_tensors():
    def with_hook(net):
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        optimizer.register_step_post_hook(lambda *_: net.stem.weight.data[4].zero_())
        return optimizer

    for make in with_hook, lambda net: Noisy(net.parameters()):
        twins = Twins().sharded(mesh_of("cpu"))
        twins.optimizers = twins.both(make)
        twins.train(steps=2)


@on_ranks(2)
def test_a_row_follows_every_kind_of_write_to_its_weight():
    def zero_a_row(optimizer, *_):
        optimizer.param_groups[0]["params"][0].data[3].zero_()

    register_optimizer_step_post_hook(zero_a_row)  # before the hooks that sharding registers
    twins = Twins().sharded(mesh_of("cpu"))
    rows = twins.both(lambda net: net.stem.weight.detach()[4])
    flat = twins.both(lambda net: net.stem.weight.data.view(-1)[20:])

    def check():
        twins.close("row", *rows)
        twins.close("flat", flat[0].full_tensor(), flat[1])

    twins.train(steps=2)
    check()
    twins.tolerance = 1e-4
    for ours in torch.optim.AdamW, hp.optim.AdamW:
        twins.optimizers = (
            ours(twins.model.parameters()),
            torch.optim.AdamW(twins.plain.parameters()),
        )
        twins.train(steps=1)
        check()
    for write in lambda w: w.mul_(2), lambda w: w[2:5].add_(1), lambda w: w.copy_(torch.eye(DIM)):
        twins.both(lambda net, write=write: write(net.stem.weight.data))
        check()
    twins.close(
        "drawn", *twins.both(lambda n: torch.manual_seed(1) and n.stem.weight.data[0].normal_())
    )


@on_ranks(2, devices=ALL_DEVICES)
def test_a_row_follows_its_gradient_and_its_moment(device):
    twins = Twins(lambda: Net(depth=1), tolerance=1e-4).sharded(mesh_of(device))
    twins.backward()
    rows = twins.both(lambda net: net.stem.weight.grad[4])
    for change in (
        lambda: twins.backward(step=1),
        lambda: twins.both(lambda net: nn.utils.clip_grad_norm_(net.parameters(), 0.1)),
        lambda: twins.both(lambda net: net.stem.weight.grad.data.mul_(3)),
    ):
        change()
        twins.close("gradient", *rows)
    weights = twins.both(lambda net: net.stem.weight)
    for ours, plain, key in (
        (torch.optim.AdamW, torch.optim.AdamW, "exp_avg"),
        (lambda params: hp.swap_optimizer(torch.optim.Adam(params)), torch.optim.Adam, "exp_avg"),
        (hp.optim.Muon, torch.optim.Muon, "momentum_buffer"),
    ):
        pairs, rows = [(ours(weights[:1]), weights[0]), (plain(weights[1:]), weights[1])], None
        for _ in range(2):
            for optimizer, _ in pairs:
                optimizer.step()
            rows = rows or [optimizer.state[weight][key][4] for optimizer, weight in pairs]
        twins.close(key, *rows)
        with pytest.raises(RuntimeError, match="full_tensor"):
            pairs[0][0].state[weights[0]][key].norm().item()


@on_ranks(2)
def test_a_state_dict_of_a_gathered_unit_looks_at_each_parameter_only_a_few_times(monkeypatch):
    def counted(tensor):
        looks.append(None)
        return tensor._version

    model = nn.Identity()
    for index in range(40):
        model.register_parameter(f"w{index}", nn.Parameter(torch.ones(2, 2)))
    hp.fully_shard(model, mesh_of("cpu")).unshard()
    looks, scans, trainable = [], [], Registration.trainable
    monkeypatch.setattr("hyper_parallel.sharding.params.param.version_of", counted)
    monkeypatch.setattr(Registration, "trainable", lambda self: scans.append(0) or trainable(self))
    model.w7.data.mul_(3)
    assert model.state_dict()["w7"].to_local().tolist() == [[3, 3]]
    assert 0 < len(looks) < 5 * 40 and len(scans) < 3


@on_ranks(2)
def test_a_write_to_optimizer_state_or_after_a_failed_step_is_kept():
    twins = Twins(tolerance=1e-4).sharded(mesh_of("cpu"))
    twins.optimizers = (
        hp.optim.AdamW(twins.model.parameters()),
        torch.optim.AdamW(twins.plain.parameters()),
    )
    twins.train(steps=1)
    for net, optimizer in zip((twins.model, twins.plain), twins.optimizers, strict=True):
        with contextlib.suppress(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        net.stem.weight.data[5].zero_()
        optimizer.state[net.stem.weight]["exp_avg"][4].fill_(1.0)
    twins.train(steps=1)


@on_ranks(2)
def test_parts_of_shards_do_not_look_tied_and_write_through():
    twins = Twins().sharded(mesh_of("cpu")).train(steps=1)
    parts = [param.detach().to_local() for param in twins.model.parameters()]
    assert len({part.untyped_storage().data_ptr() for part in parts}) == len(parts)
    with pytest.raises(RuntimeError, match=r"stop following.*clone"):
        ForkingPickler.dumps(parts[0])
    for tensor in *parts, *(param.detach() for param in twins.plain.parameters()):
        tensor.mul_(0.5)
    twins.train(steps=1)


@on_ranks(2)
def test_foreach_writes_that_dtensor_lacks():
    twins = Twins().sharded(mesh_of("cpu"), offload_policy=None)
    for net in twins.model, twins.plain:
        params = [param.data for param in net.parameters()]
        torch._foreach_copy_(params, [param * 0.5 for param in params])
    twins.train(steps=1)
