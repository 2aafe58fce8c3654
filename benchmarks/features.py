"""What each option for accelerators is worth, with bf16 compute and fp32 reductions."""

import os
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh

import hyper_parallel as hp
from benchmarks.arms import ADAMW, MAX_NORM, Trainer, check_losses_agree, mesh_of, shard
from benchmarks.cases import Case, Result
from benchmarks.models import make_batch
from benchmarks.timing import Timed, interleave
from benchmarks.training import peak_mib
from hyper_parallel.sharding.grads import narrow_wire

STEPS = 4
"""In a round. Only the last one's update has no forward to hide behind."""


class FSDP2(Trainer):
    library: Any = fsdp

    def options(self) -> dict[str, Any]:
        options = {"mp_policy": self.library.MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
        if self.case.bf16_offload:
            options["offload_policy"] = self.library.CPUOffloadPolicy(self.case.device != "cpu")
        return options

    def wrap(self, model: nn.Module) -> Any:
        shard(self.library, model, mesh_of(self.case), **self.options())
        return model

    def round(self) -> None:
        for _ in range(STEPS):
            self.step()


class TorchAdamW(FSDP2):
    """Under offload it steps on the caller's thread, and not on all of this rank's cores."""

    library = hp

    def clip(self) -> None:
        hp.clip_grad_norm_(self.parameters, MAX_NORM)


class Default(TorchAdamW):
    overlap = False
    optimizer: hp.optim.AdamW

    def make_optimizer(self) -> torch.optim.Optimizer:
        return hp.optim.AdamW(self.parameters, **ADAMW, overlap=self.overlap)

    def round(self) -> None:
        super().round()
        self.optimizer.wait()


class Overlap(Default):
    overlap = True


class Fp32Wire(Default):
    def wrap(self, model: nn.Module) -> Any:
        # The wire is chosen once for each group.
        mesh = DeviceMesh.from_group(dist.new_group(), self.case.device)
        shard(hp, model, mesh, **self.options())
        with mock.patch.dict(os.environ, {narrow_wire.SWITCH: "0"}):
            hp.get_hsdp_state(model).lazy_init()  # type: ignore[union-attr]
        return model


class AllKept(Default):
    def wrap(self, model: nn.Module) -> Any:
        batch = make_batch(self.case.size, torch.Generator())[:, :-1]
        return hp.auto_shard(model, mesh_of(self.case), memory="1TB", batch=batch, **self.options())


class OffloadedActivations(Default):
    def options(self) -> dict[str, Any]:
        return super().options() | {"offload_activations": True}


class Profiled(Default):
    def round(self) -> None:
        with hp.profile(self.model):
            super().round()


FEATURES: dict[str, type[FSDP2]] = {
    "ours": Default,
    "ours-overlap": Overlap,
    "ours-torch-adamw": TorchAdamW,
    "ours-fp32-wire": Fp32Wire,
    "ours-all-kept": AllKept,
    "ours-activations": OffloadedActivations,
    "ours-profiled": Profiled,
    "fsdp2": FSDP2,
}


def measure_features(case: Case) -> Result:
    peaks = {arm: peak_mib(case, FEATURES[arm]) for arm in case.arms} if case.memory else {}
    trainers = {arm: FEATURES[arm](case) for arm in case.arms}
    arms = {arm: Timed(trainer.round) for arm, trainer in trainers.items()}
    rounds = interleave(arms, case.rounds, case.device, warmup=1)
    if not case.fake_peers:
        check_losses_agree(case, trainers, in_bf16=True)
    return Result(case.label, {arm: [ms / STEPS for ms in rounds[arm]] for arm in arms}, peaks)
