"""Gathering tensor subclasses that say how, through FSDP2's pair of hooks. float8 is one."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from hyper_parallel.comm.pool import Buffer
from hyper_parallel.comm.transport import Transport
from hyper_parallel.device.streams import SideStream, Work
from hyper_parallel.sharding.all_gather.gather import Gather
from hyper_parallel.sharding.params.flat import Flat
from hyper_parallel.sharding.params.param import HSDPParamV2
from hyper_parallel.sharding.policies import Settings
from hyper_parallel.torch_internals.dtensor import contiguous_strides
from hyper_parallel.torch_internals.tensors import keeping_version


class _SubclassParam:
    """One parameter: what its hooks asked to have gathered, and what they made of it."""

    def __init__(self, param: HSDPParamV2) -> None:
        self.param = param
        self.buffers: list[Buffer] = []
        self.outputs: list[torch.Tensor] = []
        self.metadata: Any = None
        self.inner: list[tuple[torch.UntypedStorage, int]] | None = None

    def inputs(self, settings: Settings) -> list[torch.Tensor]:
        """The plain tensors to gather: what `fsdp_pre_all_gather` returns, or else the parts."""
        param, mesh_info = self.param, self.param.mesh_info
        mesh: Any = mesh_info.mesh
        if mesh.ndim > 1 and mesh.mesh_dim_names:
            mesh = mesh[mesh.mesh_dim_names[-1]]
        local: Any = param.local
        if param.policy.offload:
            local = local.to(mesh_info.device)
        if not hasattr(local, "fsdp_pre_all_gather"):
            local = local.to(param.dtypes.compute)
            names, context = local.__tensor_flatten__()
            self.metadata = {name: getattr(local, name) for name in names}, context
            return [part for part in self.metadata[0].values() if part.ndim]
        shape, hook = torch.Size(param.split.shape), local.fsdp_pre_all_gather
        policy = replace(settings.mp_policy, param_dtype=param.policy.param_dtype)
        extra = (shape, contiguous_strides(shape), param.slots[0][0], policy)
        takes_extra = len(inspect.signature(hook).parameters) > 1
        inputs, self.metadata = hook(mesh, *(extra if takes_extra else ()))
        if not all(isinstance(each, torch.Tensor) for each in inputs):
            raise NotImplementedError(
                f"fsdp_pre_all_gather of {param.name} must return plain tensors. torch's "
                "experimental AllGatherInput is not supported."
            )
        return list(inputs)

    def place(self, inputs: Sequence[torch.Tensor]) -> None:
        """Copy each input into this rank's piece of the buffer that it is gathered in."""
        param, world = self.param, self.param.mesh_info.shard_count
        if not self.buffers:
            for tensor in inputs:
                unpadded = tensor.shape == param.local_shape
                shape = (param.split.local_shape(0) if unpadded else tensor.shape) or (1,)
                numel = torch.Size(shape).numel()
                self.buffers.append(Buffer(world * numel, tensor.dtype, tensor.device))
                self.outputs.append(self.buffers[-1].tensor.view(world * shape[0], *shape[1:]))
        for buffer, tensor in zip(self.buffers, inputs, strict=True):
            buffer.acquire()
            own = buffer.tensor.view(world, -1)[param.mesh_info.shard_rank]
            own[: tensor.numel()].copy_(tensor.reshape(-1))
            own[tensor.numel() :].zero_()

    def build(self, dtype: torch.dtype) -> None:
        """Make or refill the unsharded parameter from what was gathered, by its hook."""
        param = self.param
        hook = getattr(param.local, "fsdp_post_all_gather", self._unflatten)
        if self.inner is None or param.unsharded is None:
            full, inner = hook(tuple(self.outputs), self.metadata, dtype)
            ours = [buffer.tensor.untyped_storage() for buffer in self.buffers]
            storages = [tensor.untyped_storage() for tensor in inner]
            self.inner = [(s, s.nbytes()) for s in storages if not any(s is o for o in ours)]
            shape = param.split.shape
            param.set_unsharded(torch.as_strided(full, shape, contiguous_strides(shape), 0))
            return
        for storage, nbytes in self.inner:
            if storage.nbytes() != nbytes:
                storage.resize_(nbytes)
        with keeping_version(param.unsharded):
            hook(tuple(self.outputs), self.metadata, dtype, out=param.unsharded)

    def _unflatten(self, outputs: Any, metadata: Any, dtype: torch.dtype, out: Any = None) -> Any:
        """The hook of a subclass that has none: its parts are gathered, but for the scalars."""
        (parts, context), shape = metadata, torch.Size(self.param.split.shape)
        wholes = iter(outputs)
        if out is not None:
            for name, part in parts.items():
                if not part.ndim:
                    getattr(out, name).copy_(part)
            return None
        parts = {k: next(wholes)[: shape[0]] if v.ndim else v.clone() for k, v in parts.items()}
        kind: Any = type(self.param.local)
        return kind.__tensor_unflatten__(parts, context, shape, contiguous_strides(shape)), ()

    def release(self) -> None:
        for buffer in self.buffers:
            buffer.release()
        for storage, _ in self.inner or ():
            storage.resize_(0)


class SubclassGather(Gather):
    """Gathers each parameter's inner tensors, and has its class put them together."""

    def __init__(
        self, params: Sequence[HSDPParamV2], settings: Settings, dtype: torch.dtype
    ) -> None:
        super().__init__(params)
        self._settings, self._dtype = settings, dtype
        self._hooked = [_SubclassParam(param) for param in params]

    @torch.inference_mode(False)
    @torch.no_grad()
    def start(self, source: Flat, transport: Transport | None, stream: SideStream) -> Work | None:
        self._source = source
        for hooked in self._hooked:
            hooked.place(hooked.inputs(self._settings))
        outputs = [b.tensor for hooked in self._hooked for b in hooked.buffers if b.tensor.numel()]
        return stream.run(transport.plan_gather(outputs)) if transport and outputs else None

    @torch.inference_mode(False)
    @torch.no_grad()
    def finish(self) -> None:
        for hooked in self._hooked:
            hooked.build(self._dtype)

    def release(self, *, keep_storage: bool) -> None:
        for hooked in () if keep_storage else self._hooked:
            hooked.release()

    def forget_source(self) -> None:
        self._source = None
