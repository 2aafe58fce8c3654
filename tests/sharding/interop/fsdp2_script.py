"""A training script written for torch's FSDP2. test_drop_in.py changes only its imports."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(19, 6)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(6, 2, 11, dropout=0.0, batch_first=True) for _ in range(3)
        )
        self.head = nn.Linear(6, 19)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)

    def best_tokens(self, x):
        return (x @ self.head.weight.T).argmax(-1)


def build(mesh, pretrained):
    with torch.device("meta"):
        model = Model()
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    for layer in model.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    assert isinstance(model, FSDPModule)
    assert all(isinstance(param, DTensor) for param in model.parameters())
    for earlier, later in zip(model.layers, model.layers[1:], strict=False):
        earlier.set_modules_to_forward_prefetch([later])
        later.set_modules_to_backward_prefetch([earlier])
    register_fsdp_forward_method(model, "best_tokens")
    model.to_empty(device=mesh.device_type)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, dict(pretrained), options=options)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)


def train(model, optimizer, steps, log):
    for step in steps:
        model.unshard()
        for micro in range(2):
            model.set_requires_gradient_sync(micro == 1)
            torch.manual_seed(100 * step + 10 * micro + dist.get_rank())
            tokens = torch.randint(19, (3, 6))
            logits = model(tokens[:, :-1])
            targets = tokens[:, 1:].flatten().to(logits.device)
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), targets)
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        log.append((loss.item(), norm.full_tensor().item()))


def main(folder, mesh_shape, device="cpu"):
    names = ("replicate", "shard")[-len(mesh_shape) :]
    mesh = init_device_mesh(device, mesh_shape, mesh_dim_names=names)
    torch.manual_seed(0)
    pretrained, log = Model().state_dict() if dist.get_rank() == 0 else {}, []

    model, optimizer = build(mesh, pretrained)
    train(model, optimizer, range(2), log)
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)

    model, optimizer = build(mesh, pretrained)
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    train(model, optimizer, range(2, 4), log)

    with torch.no_grad():
        best = model.best_tokens(torch.eye(6))
    return log, best, get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
