"""Optimizers that need whole tensors, and their training beside the plain model's."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import hyper_parallel as hp
from hyper_parallel.comm.regions import region_of, sharded_like
from tests.support.oracle import Net, Twins, mlp


class Shampoo(torch.optim.Optimizer):
    """A preconditioner for each dimension. It counts steps in its groups, as many optimizers do."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for param in group["params"]:
                if (update := param.grad) is None:
                    continue
                state = self.state[param]
                if not state:
                    state["factors"] = [torch.eye(n, device=param.device) for n in param.shape]
                    state["start"], state["kind"] = param.clone(), "inverse"
                for dim, factor in enumerate(state["factors"]):
                    rows = param.grad.movedim(dim, 0).reshape(len(factor), -1)
                    factor.addmm_(rows, rows.T)
                    inverse = factor.cpu().inverse().to(param.device)
                    update = (update.movedim(dim, -1) @ inverse).movedim(-1, dim)
                param.lerp_(state["start"], 0.1).sub_(update, alpha=group["lr"] / group["count"])


def matrices(net):
    return [param for param in net.parameters() if param.ndim == 2]


def muon(net, **settings):
    is_sharded = isinstance(net, hp.HSDPModule)
    return (hp.optim.Muon if is_sharded else torch.optim.Muon)(matrices(net), lr=0.05, **settings)


def whole_tensor(optimizer_class, **settings):
    def make(net):
        first, *others = net.parameters()
        groups = [{"params": [first], "lr": 0.03}, {"params": others}]
        if isinstance(net, hp.HSDPModule):
            return hp.optim.WholeTensorOptimizer(groups, optimizer_class, **settings)
        return optimizer_class(groups, **settings)

    return make


MAKERS = {
    "muon": muon,
    "adafactor": whole_tensor(torch.optim.Adafactor, weight_decay=0.1),
    "shampoo": whole_tensor(Shampoo),
}


def small_net():
    """Wide and tall matrices, which no mesh cuts evenly, and a head with a single row."""
    net = Net(lambda: mlp(10), 2)
    net.head = torch.nn.Linear(7, 1)
    return net


def give_gradients(twins, step, missing=()):
    """The same bits on both sides: Muon's bf16 would magnify the rounding of a real backward."""
    generator = torch.Generator().manual_seed(step)
    for name, got, want in twins.pairs():
        grad = torch.randn(want.shape, generator=generator).to(want.dtype)
        got.grad = want.grad = None
        if name not in missing:
            local = got.to_local() if isinstance(got, DTensor) else got
            shard = region_of(got).of(grad).to(local.device, copy=True).contiguous()
            got.grad, want.grad = sharded_like(got, shard), grad


def check_weights(twins):
    for name, got, want in twins.pairs():
        local = got.to_local() if isinstance(got, DTensor) else got
        torch.testing.assert_close(
            local.detach().cpu(),
            region_of(got).of(want.detach()),
            msg=lambda m, n=name: f"{n}: {m}",
        )


def train(twins, steps, missing=lambda step: ()):
    for step in steps:
        give_gradients(twins, step, missing(step))
        for optimizer in twins.optimizers:
            optimizer.step()
        check_weights(twins)


def check_state(twins):
    got = hp.consolidate_optimizer_state(twins.model, twins.optimizers[0], recipient_rank=None)
    assert_same_state(got, twins.optimizers[1].state_dict())


def assert_same_state(got, want):
    assert got["param_groups"] == want["param_groups"]
    assert got["state"].keys() == want["state"].keys()
    for key, entry in want["state"].items():
        assert got["state"][key].get("kind") == entry.get("kind")
        torch.testing.assert_close(
            *({k: v for k, v in e.items() if k != "kind"} for e in (got["state"][key], entry))
        )


def pair(make, mesh, net=small_net, **options):
    twins = Twins(net, rank=dist.get_rank()).sharded(mesh, **options)
    twins.optimizers = twins.both(make)
    return twins
