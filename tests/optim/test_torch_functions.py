"""torch's own AdamW and clipping take the flat path on our shards, and stay torch's."""

import copy

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_  # imported before any patch
from torch.utils._python_dispatch import TorchDispatchMode

import hyper_parallel as hp
from tests.ranks import ALL_DEVICES, on_ranks
from tests.support.oracle import Twins, mesh_of
from tests.support.record import no_races


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))


def adamw(net, kind=torch.optim.AdamW, **options):
    params = list(net.parameters())
    groups = [{"params": params[::2]}, {"params": params[1::2], "weight_decay": 0.3}]
    return kind(groups, lr=0.01, eps=1e-3, **options)


@on_ranks(2, devices=ALL_DEVICES)
def test_they_train_as_on_the_plain_model(device):
    for options, offload in ({}, False), ({"amsgrad": True}, True), ({"fused": True}, True):
        twins, calls = Twins(), []
        plain = adamw(twins.plain, **options)  # so torch has hooked the class before the patch
        policy = hp.CPUOffloadPolicy() if offload else hp.OffloadPolicy()
        ours = adamw(twins.sharded(mesh_of(device), offload_policy=policy).model, **options)
        ours.register_step_post_hook(lambda *_, calls=calls: calls.append(None))
        schedulers = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (ours, plain)]
        with no_races(device):
            for step, order in enumerate((2, torch.inf, 2)):
                twins.backward(step=step)
                got, want = twins.both(
                    lambda net, p=order: clip_grad_norm_(net.parameters(), 0.1, p)
                )
                twins.close("norm", got.full_tensor(), want)
                assert abs(got.item() - want.item()) < 1e-5
                for optimizer, scheduler in zip((ours, plain), schedulers, strict=True):
                    optimizer.step()
                    optimizer.zero_grad()
                    scheduler.step()
                if step == 0:
                    ours.load_state_dict(copy.deepcopy(ours.state_dict()))
        twins.check_weights()
        assert type(ours) is torch.optim.AdamW and len(calls) == 3
        for index, state in plain.state_dict()["state"].items():
            for key, want in state.items():
                twins.close(key, ours.state_dict()["state"][index][key], want)


class Subclass(torch.optim.AdamW):
    pass


@on_ranks(2)
def test_only_torchs_adamw_on_our_shards_is_taken_over():
    twins = Twins().sharded(mesh_of("cpu"))
    twins.backward()
    for net, kind, options, is_flat in (
        (twins.model, torch.optim.AdamW, {}, True),
        (twins.model, Subclass, {}, False),
        (twins.model, torch.optim.Adam, {}, False),
        (twins.plain, torch.optim.AdamW, {}, False),
    ):
        optimizer = kind(net.parameters(), **options)
        with Operators() as operators:
            assert optimizer.step(lambda: 7) == 7
        assert operators.names.count("aten::_fused_adamw_") == is_flat
    assert type(nn.utils.clip_grad_norm_(twins.plain.parameters(), 1.0)) is torch.Tensor
