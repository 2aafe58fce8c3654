"""A sharded model beside its plain twin, for the tests of optimizer state and state dicts."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp
from hyper_parallel.layout.nesting import leaves
from hyper_parallel.torch_internals.dtensor import local_or_self

OPTIMIZERS = {
    "adam": lambda p: torch.optim.Adam(p, lr=0.01, eps=1e-4, amsgrad=True),
    "adamw": lambda p: torch.optim.AdamW(p, lr=0.01, eps=1e-4),
    "fused": lambda p: torch.optim.AdamW(p, lr=0.01, eps=1e-4, fused=True),
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1),
    "momentum": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, dampening=0.5, weight_decay=0.1),
    "rmsprop": lambda p: torch.optim.RMSprop(p, lr=0.01, eps=1e-4, momentum=0.5, centered=True),
    "adagrad": lambda p: torch.optim.Adagrad(p, lr=0.1, initial_accumulator_value=0.3),
    "nadam": lambda p: torch.optim.NAdam(p, lr=0.01, eps=1e-4),
}


class Net(nn.Module):
    """Uneven and empty shards, a tie, a frozen bias, a buffer, and a layer that starts unused."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, 7)
        self.narrow = nn.Linear(7, 1)
        self.late = nn.Linear(7, 3)
        self.tied = nn.Linear(5, 7, bias=False)
        self.tied.weight = self.first.weight
        self.narrow.bias.requires_grad_(False)
        self.register_buffer("scale", torch.rand(7))
        self.uses_late = False

    def forward(self, x):
        hidden = (self.first(x) * self.scale + self.tied(x.flip(1))).tanh()
        loss = (self.narrow(hidden) - 1).square().mean()
        return loss + self.late(hidden).square().mean() if self.uses_late else loss


def plain_net(seed=0):
    torch.manual_seed(seed)
    return Net()


def mesh_of(device, *shape):
    names = ("replicate", "shard")[-len(shape) :] if shape else ("shard",)
    return hp.init_device_mesh(device, shape or (dist.get_world_size(),), mesh_dim_names=names)


def twins(mesh, *, seed=0, dtype=torch.float32, shard=None, offload=False, **options):
    plain = plain_net(seed).to(dtype)
    model = copy.deepcopy(plain)
    if offload:
        options["offload_policy"] = hp.CPUOffloadPolicy(pin_memory=mesh.device_type != "cpu")
    for module in (model.narrow, model):
        (shard or hp.fully_shard)(module, mesh=mesh, **options)
    return model, plain


def two_groups(model):
    """In another order than the model's."""
    params = list(model.parameters())[::-1]
    matrices = [p for p in params if p.ndim > 1]
    return [{"params": [p for p in params if p.ndim <= 1], "lr": 0.02}, {"params": matrices}]


def train(model, optimizer, steps=(0, 1), mesh=None):
    """With a mesh, each rank takes its rows of the batch that the plain model takes whole."""
    for step in steps:
        x = torch.randn(12, 5, generator=torch.Generator().manual_seed(step))
        if mesh is not None:
            mine = mesh.mesh.flatten().tolist().index(dist.get_rank())
            x = x.chunk(mesh.size())[mine].to(mesh.device_type)
        model(x).backward()
        optimizer.step()
        optimizer.zero_grad()


def trained(mesh, name="adamw", **options):
    model, plain = twins(mesh, **options)
    optimizer, reference = (OPTIMIZERS[name](two_groups(net)) for net in (model, plain))
    train(model, optimizer, mesh=mesh)
    train(plain, reference)
    return model, optimizer, plain, reference


def assert_same(found, expected, tolerance=1e-5):
    found, expected = leaves(found), leaves(expected)
    assert found.keys() == expected.keys()
    for path, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(
                found[path].cpu(),
                value.cpu(),
                rtol=tolerance,
                atol=tolerance,
                msg=lambda text, path=path: f"{path}: {text}",
            )
        else:
            assert found[path] == value, path


def assert_same_weights(model, plain):
    whole = hp.get_model_state_dict(model, options=hp.StateDictOptions(full_state_dict=True))
    assert_same(whole, plain.state_dict())


def local_copy(state):
    """This rank's part of a state dict, frozen as it is now."""
    return {
        path: local_or_self(x).detach().cpu().clone() if isinstance(x, torch.Tensor) else x
        for path, x in leaves(state).items()
    }
