"""What saving and loading take: one model or a pipeline's stages, and any number of optimizers."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from hyper_parallel.checkpoint.model.access import shard_of
from hyper_parallel.checkpoint.model.names import (
    check_is_model,
    check_is_optimizer,
    parameter_names,
)
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.sharding import shards_on_all_ranks

Models = nn.Module | Sequence[nn.Module]
Optimizers = Optimizer | Sequence[Optimizer] | None

LIST_HINT = "If ranks hold different stages of a pipeline, pass each rank's as a list."


def is_list_of_stages(model: object) -> bool:
    return isinstance(model, list | tuple)


@dataclass(frozen=True)
class Stages:
    modules: Sequence[nn.Module]
    is_part: bool
    """Whether other ranks may hold other layers."""

    @staticmethod
    def of(model: Any) -> "Stages":
        given = model if is_list_of_stages(model) else [model]
        # A `PipelineStage` keeps its module in `submod`.
        modules = [s if isinstance(s, nn.Module) else getattr(s, "submod", s) for s in given]
        for module in modules:
            check_is_model(module)
        return Stages(list(dict.fromkeys(modules)), is_list_of_stages(model))

    def parameter_names(self) -> dict[torch.Tensor, list[str]]:
        """By shard, whichever form the modules hold."""
        found: dict[torch.Tensor, list[str]] = {}
        for module in self.modules:
            for param, names in parameter_names(module).items():
                shard = shard_of(param)
                found[shard] = list(dict.fromkeys([*found.get(shard, ()), *names]))
        return found

    def places(self) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
        """Each module that holds a parameter, with its name there and its shard."""
        for module in (module for stage in self.modules for module in stage.modules()):
            for leaf, param in module.named_parameters(recurse=False, remove_duplicate=False):
                yield module, leaf, shard_of(param)

    @contextlib.contextmanager
    def showing_shards(self, *, writing: bool = False) -> Iterator[None]:
        """All ranks of each stage's mesh must enter."""
        with contextlib.ExitStack() as stack:
            for module in self.modules:
                stack.enter_context(shards_on_all_ranks(module, writing=writing))
            yield

    def ranks_holding(self, tensors: Iterable[torch.Tensor]) -> RankSet:
        """Those that work together on some of this rank's tensors, in a call that all make."""
        if not self.is_part:
            return RankSet.world()
        return RankSet.of_mesh(widest_mesh(tensors))


def meshes_of(tensors: Iterable[torch.Tensor]) -> list[DeviceMesh]:
    return list(dict.fromkeys(t.device_mesh for t in tensors if isinstance(t, DTensor)))


def widest_mesh(tensors: Iterable[torch.Tensor]) -> DeviceMesh | None:
    return max(meshes_of(tensors), key=DeviceMesh.size, default=None)


def listed(optimizer: Any) -> list[Optimizer]:
    if optimizer is None:
        return []
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    for each in given:
        check_is_optimizer(each)
    return list(dict.fromkeys(given))
