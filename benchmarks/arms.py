"""The ways of training that are compared. Each takes the same step on the same batches."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import hyper_parallel as hp
from benchmarks.cases import Case
from benchmarks.models import build_model, make_batch, next_token_loss
from benchmarks.products import multiply_in_fp32
from hyper_parallel.comm.shared.connect import SWITCH

ADAMW: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}
MAX_NORM = 1.0
LIBRARIES: dict[str, Any] = {"ours": hp, "fsdp2": fsdp}


def mesh_of(case: Case) -> DeviceMesh:
    return _mesh(case.device, case.mesh)


@functools.cache
def _mesh(device: str, shape: tuple[int, ...]) -> DeviceMesh:
    return init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


@functools.cache
def _second_mesh(device: str, shape: tuple[int, ...]) -> DeviceMesh:
    """On groups of its own, since a group has one transport."""
    if len(shape) == 1:  # `init_device_mesh` would take the default group again
        return DeviceMesh.from_group(dist.new_group(), device)
    return _mesh.__wrapped__(device, shape)


def shard(library: Any, model: Any, mesh: DeviceMesh, **options: Any) -> None:
    for module in (*model.blocks, model):
        library.fully_shard(module, mesh=mesh, **options)


class Trainer:
    """Forward, backward, clip and fused AdamW on the plain model. Arms override what differs."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.batches = torch.Generator().manual_seed(dist.get_rank())
        self.losses: list[torch.Tensor] = []
        model = build_model(case.model, case.size)
        if case.fp32_products:
            multiply_in_fp32(model)
        self.model = self.wrap(model)
        self.parameters = list(self.stepped_parameters())
        self.optimizer = self.make_optimizer()

    def wrap(self, model: nn.Module) -> Any:
        return model.to(self.case.device)

    def stepped_parameters(self) -> Iterable[torch.Tensor]:
        return self.model.parameters()

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters, **ADAMW, fused=True)

    def clip(self) -> None:
        nn.utils.clip_grad_norm_(self.parameters, MAX_NORM)

    def forward(self) -> torch.Tensor:
        batch = make_batch(self.case.size, self.batches).to(self.case.device)
        loss = next_token_loss(self.model, batch)
        self.losses.append(loss.detach())
        return loss

    def compute_gradients(self) -> None:
        self.forward().backward()

    def update(self) -> None:
        self.clip()
        self.optimizer.step()

    def step(self) -> None:
        self.compute_gradients()
        self.update()
        self.optimizer.zero_grad()


class Limit(Trainer):
    """No communication: the whole model's arithmetic, then a step of one shard of each weight."""

    def stepped_parameters(self) -> Iterable[torch.Tensor]:
        self.weights = list(self.model.parameters())
        return (self.shard_of(weight.detach()) for weight in self.weights)

    def shard_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor[: -(-len(tensor) // self.case.mesh[-1])]

    def compute_gradients(self) -> None:
        super().compute_gradients()
        for part, weight in zip(self.parameters, self.weights, strict=True):
            part.grad, weight.grad = self.shard_of(weight.grad), None


class OneFlatTensor(Trainer):
    """The limit for clip and step: a rank's share of the weights, as a single tensor."""

    def stepped_parameters(self) -> Iterable[torch.Tensor]:
        return [self.flat_share(weight.detach() for weight in self.model.parameters())]

    def flat_share(self, tensors: Iterable[torch.Tensor]) -> torch.Tensor:
        return torch.cat([tensor.flatten().chunk(self.case.mesh[-1])[0] for tensor in tensors])

    def compute_gradients(self) -> None:
        super().compute_gradients()
        self.parameters[0].grad = self.flat_share(weight.grad for weight in self.model.parameters())
        self.model.zero_grad()


class DDP(Trainer):
    def wrap(self, model: nn.Module) -> Any:
        return nn.parallel.DistributedDataParallel(
            super().wrap(model), gradient_as_bucket_view=True, broadcast_buffers=False
        )


class FSDP2(Trainer):
    library: Any = fsdp

    def wrap(self, model: nn.Module) -> Any:
        options: dict[str, Any] = {} if self.case.reshard else {"reshard_after_forward": False}
        if self.case.bf16_offload:
            options["mp_policy"] = self.library.MixedPrecisionPolicy(param_dtype=torch.bfloat16)
            options["offload_policy"] = self.offload_policy(pin_memory=self.case.device != "cpu")
        shard(self.library, model, self.mesh(), **options)
        return model

    def mesh(self) -> DeviceMesh:
        return mesh_of(self.case)

    def offload_policy(self, **options: Any) -> Any:
        return self.library.CPUOffloadPolicy(**options)


class Ours(FSDP2):
    library = hp

    def clip(self) -> None:
        hp.clip_grad_norm_(self.parameters, MAX_NORM)


class OursWithFlatAdamW(Ours):
    def make_optimizer(self) -> torch.optim.Optimizer:
        return hp.optim.AdamW(self.parameters, **ADAMW)


class OursOnGloo(OursWithFlatAdamW):
    """What a job across hosts gets."""

    def mesh(self) -> DeviceMesh:
        return _second_mesh(self.case.device, self.case.mesh)

    def wrap(self, model: nn.Module) -> Any:
        with mock.patch.dict(os.environ, {SWITCH: "0"}):
            model = super().wrap(model)
            state: Any = hp.get_hsdp_state(model)
            state.lazy_init()
        return model


class OursCastingOnDevice(Ours):
    def offload_policy(self, **options: Any) -> Any:
        return super().offload_policy(**options, cast_on_device=True)


class OursCastingOnHost(Ours):
    def offload_policy(self, **options: Any) -> Any:
        return super().offload_policy(**options, cast_on_device=False)


class DeepSpeed(Trainer):
    """ZeRO-3, with its default prefetch and persistence, around the same fused AdamW."""

    def __init__(self, case: Case) -> None:
        import deepspeed

        super().__init__(case)
        # The default bucket, of 2 GB, holds a whole model too, and would only inflate the peak.
        bucket = sum(parameter.numel() for parameter in self.parameters)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": MAX_NORM,
            "zero_optimization": {"stage": 3, "reduce_bucket_size": bucket},
        }
        self.model, *_ = deepspeed.initialize(
            model=self.model, optimizer=self.optimizer, config=config
        )

    def step(self) -> None:
        self.model.backward(self.forward())
        self.model.step()


ARMS: dict[str, Callable[[Case], Trainer]] = {
    "ours": Ours,
    "ours-adamw": OursWithFlatAdamW,
    "ours-gloo": OursOnGloo,
    "ours-host-cast": OursCastingOnHost,
    "ours-device-cast": OursCastingOnDevice,
    "fsdp2": FSDP2,
    "ddp": DDP,
    "deepspeed": DeepSpeed,
    "limit": Limit,
    "flat": OneFlatTensor,
}


def check_losses_agree(case: Case, trainers: Mapping[str, Trainer], in_bf16: bool = False) -> None:
    """Speed counts only if the arms trained alike, at every step that all of them took."""
    losses = {
        arm: [loss.item() for loss in trainer.losses]
        for arm, trainer in trainers.items()
        if not isinstance(trainer, Limit | OneFlatTensor)
    }
    tolerance = 2e-2 if in_bf16 or case.bf16_offload else 1e-3
    for step, values in enumerate(zip(*losses.values(), strict=False), start=1):
        if not all(abs(value - values[0]) <= tolerance for value in values):
            found = dict(zip(losses, values, strict=True))
            raise RuntimeError(f"The arms' losses differ at step {step} of {case.label}: {found}")
