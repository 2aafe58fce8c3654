"""Muon's step alone: ours, against torch's on FSDP2."""

from typing import Any

import torch

import hyper_parallel as hp
from benchmarks.arms import FSDP2, check_losses_agree
from benchmarks.cases import Case, Result
from benchmarks.timing import Timed, interleave


class TorchMuon(FSDP2):
    """Trains the blocks' matrices, which are what Muon is for."""

    optimizers: Any = torch.optim

    def stepped_parameters(self) -> list[torch.Tensor]:
        return [param for param in self.model.blocks.parameters() if param.ndim == 2]

    def make_optimizer(self) -> torch.optim.Optimizer:
        return self.optimizers.Muon(self.parameters)

    def new_gradients(self) -> None:
        self.model.zero_grad()
        self.compute_gradients()


class OurMuon(TorchMuon):
    library, optimizers = hp, hp.optim


def measure_muon(case: Case) -> Result:
    trainers = {arm: {"ours": OurMuon, "fsdp2": TorchMuon}[arm](case) for arm in case.arms}
    arms = {arm: Timed(t.optimizer.step, t.new_gradients) for arm, t in trainers.items()}
    result = Result(case.label, interleave(arms, case.rounds, case.device))
    check_losses_agree(case, trainers, in_bf16=True)
    return result
