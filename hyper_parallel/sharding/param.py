"""One parameter: its shard, its full form, and which of the two its modules show."""

import functools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from hyper_parallel.device.discovery import HOST
from hyper_parallel.sharding import registry
from hyper_parallel.sharding.placement import Distribution
from hyper_parallel.sharding.policies import Dtypes, Storage
from hyper_parallel.torch_internals import dtensor
from hyper_parallel.torch_internals.autograd import accumulation_hooks, gradient_hooks
from hyper_parallel.torch_internals.modules import own_parameters
from hyper_parallel.torch_internals.patches import get_data, set_data, set_wrapper_data

if TYPE_CHECKING:
    from hyper_parallel.sharding.param_group import HSDPParamGroup
    from hyper_parallel.sharding.state import HSDPStateV2

Slot = tuple[nn.Module, str]


def _nothing() -> None:
    return None


def _got_gradient(reference: "weakref.ref[HSDPParamV2]", leaf: torch.Tensor) -> None:
    """Holds the parameter weakly: the garbage collector cannot follow a tensor's hooks."""
    if (param := reference()) is None:
        return
    group = param.group
    scheduler = group.unit.scheduler
    if not group.has_new_gradients:
        scheduler.notice_gradient(group)
    scheduler.pipeline.room -= param.split.numel
    if scheduler.pipeline.room < 0:
        scheduler.make_room()


def explain_use_of_shard(error: BaseException) -> None:
    """Raise a better error than torch's for a shard that was used as if it were whole."""
    if isinstance(error, RuntimeError) and "got mixed torch.Tensor and DTensor" in str(error):
        raise RuntimeError(
            "A DTensor met a plain tensor, most likely because a sharded parameter was used "
            "outside the calls of its own unit. Leave its module in the unit that reads it, "
            "register the method with register_fsdp_forward_method, or call full_tensor() on "
            f"what is computed from it. torch said: {str(error).partition(':')[0]}."
        ) from error
    if isinstance(error, RuntimeError) and "out of bounds for storage of size 0" in str(error):
        raise RuntimeError(
            "A tensor's memory has been freed, most likely because it is a view of a parameter "
            "whose unit has resharded. Clone what you keep of a parameter, and use "
            "set_unshard_in_backward(False) only where backward does not need the parameters."
        ) from error


def _before_direct_gradient(reference: "weakref.ref[HSDPParamV2]", grad: torch.Tensor) -> None:
    """Autograd is about to add to the shard's `grad` itself, as for a penalty on the shard."""
    if (param := reference()) is not None:
        param.group.unit.scheduler.pipeline.before_direct_gradient(param)


class HSDPParamV2:
    """`sharded_param` is the DTensor that optimizers step. Its other members are private."""

    sharded_param: nn.Parameter
    group: "HSDPParamGroup"

    def __init__(
        self,
        name: str,
        original: nn.Parameter,
        distribution: Distribution,
        storage: Storage,
        color: str | None,
    ) -> None:
        """Makes the shard, but leaves the model as it is."""
        self._describe(name, distribution, storage, color)
        self._original = weakref.ref(original)
        self._attributes = {k: v for k, v in vars(original).items() if k != "_is_param"}
        self.note_grad_dtype(original)
        self.adopt(nn.Parameter(self.shard_of(original), original.requires_grad))
        for hook in (gradient_hooks(original) or {}).values():
            self.sharded_param.register_hook(hook)
        for hook in (accumulation_hooks(original) or {}).values():
            self.sharded_param.register_post_accumulate_grad_hook(hook)

    def _describe(
        self, name: str, distribution: Distribution, storage: Storage, color: str | None
    ) -> None:
        self.name, self.distribution, self.storage, self.color = name, distribution, storage, color
        self.parallel, self.split = distribution.parallel, distribution.split
        self.local_shape = self.split.local_shape(self.parallel.shard_rank)
        self.local_strides = dtensor.contiguous_strides(self.local_shape)
        self.home = HOST if storage.offload else self.parallel.device
        self._specs: dict[torch.dtype, dtensor.Spec] = {}
        self.slots: list[Slot] = []
        self.units: list[HSDPStateV2] = []
        self.leaf: nn.Parameter | None = None
        """The gathered form. It lasts, while the memory behind it comes and goes."""
        self.unsynced: torch.Tensor | None = None
        """Whole gradients of earlier micro-batches, where they are wider than the leaf."""
        self.replicas_equal = False
        self._own_grad_dtype: list[torch.dtype | None] = []
        """The `grad_dtype` that the user set, if any. Conversions and loads would lose it."""
        hook = functools.partial(_before_direct_gradient, weakref.ref(self))
        self._own_hook = torch.utils.hooks.unserializable_hook(hook)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HSDPParamV2":
        twin = memo[id(self)] = object.__new__(HSDPParamV2)
        twin._describe(self.name, self.distribution, self.storage, self.color)
        twin._original, twin._attributes = _nothing, self._attributes  # type: ignore[assignment]
        sharded = self.sharded_param
        twin.note_grad_dtype(sharded)
        if id(sharded) not in memo:  # torch would copy the whole flat buffer, and the mesh
            local = dtensor.wrap(self.local.clone(), dtensor.spec_of(sharded))
            memo[id(sharded)] = nn.Parameter(local, sharded.requires_grad)
        twin.adopt(memo[id(sharded)])
        return twin

    @property
    def unsharded_param(self) -> nn.Parameter:
        """The whole parameter. Only while its unit is gathered."""
        if self.leaf is None or not self.group.is_gathered:
            raise AttributeError(
                f"{self.name} is not gathered; call unshard() on its module first."
            )
        return self.leaf

    @property
    def local(self) -> torch.Tensor:
        return dtensor.local_tensor(self.sharded_param)

    @property
    def dtype(self) -> torch.dtype:
        return self.sharded_param.dtype

    @property
    def dtypes(self) -> Dtypes:
        return self.storage.dtypes(self.sharded_param)

    @property
    def has_gather_hooks(self) -> bool:
        return hasattr(self.local, "fsdp_pre_all_gather")

    def has_form(self, tensor: torch.Tensor) -> bool:
        return tensor is self.sharded_param or tensor is self.leaf or tensor is self._original()

    def spec(self, dtype: torch.dtype) -> dtensor.Spec:
        """One object for the shard and its gradients, so that comparing them costs nothing."""
        if dtype not in self._specs:
            where = self.distribution
            self._specs[dtype] = dtensor.shared_spec(
                where.mesh, where.placements, where.shape, dtype
            )
        return self._specs[dtype]

    def own_part(self, whole: torch.Tensor) -> torch.Tensor:
        if self.split.world == 1:
            return whole
        return whole.narrow(self.split.dim, *self.split.span(self.parallel.shard_rank))

    def shard_of(self, whole: torch.Tensor) -> DTensor:
        """A copy of this rank's part of `whole`, where shards live."""
        part = self.own_part(dtensor.local_or_self(whole).detach())
        device = part.device if part.is_meta else self.home
        local = part.to(device, copy=True, memory_format=torch.contiguous_format)
        return dtensor.wrap(local, self.spec(local.dtype))

    def fits(self, tensor: Any) -> bool:
        """Whether `tensor` could be this parameter's shard."""
        where = self.distribution
        return (
            isinstance(tensor, DTensor)
            and (tensor.shape, tensor.placements) == (where.shape, where.placements)
            and dtensor.local_tensor(tensor).shape == self.local_shape
        )

    def note_grad_dtype(self, tensor: torch.Tensor) -> None:
        if self.storage.follows_grad_dtype(tensor):
            self._own_grad_dtype = [tensor.grad_dtype]

    def adopt(self, sharded: nn.Parameter) -> None:
        """Make `sharded` the shard, or bring the present one up to date after a conversion."""
        self.sharded_param = sharded
        local = self.local.detach() if self.local.requires_grad else self.local
        dtensor.rebind(sharded, local, self.spec(local.dtype))
        self.note_grad_dtype(sharded)
        for dtype in self._own_grad_dtype:
            grad, sharded.grad = sharded.grad, None
            sharded.grad_dtype = dtype
            sharded.grad = grad if grad is None or dtype is None else grad.to(dtype)
        for key, value in self._attributes.items():
            vars(sharded).setdefault(key, value)
        if self.storage.main_grad and sharded.is_floating_point():
            vars(sharded).setdefault("main_grad", None)
        registry.register(sharded, self)
        differentiable = sharded.is_floating_point() or sharded.is_complex()
        if differentiable and self._own_hook not in (gradient_hooks(sharded) or {}).values():
            trainable = sharded.requires_grad
            sharded.requires_grad_(True).register_hook(self._own_hook)
            sharded.requires_grad_(trainable)

    def user_hooks(self) -> list[Any]:
        hooks = gradient_hooks(self.sharded_param) or {}
        return [hook for hook in hooks.values() if hook is not self._own_hook]

    def move_to(self, local: torch.Tensor) -> None:
        """Rebind the shard. Whoever holds the old memory, such as a state dict, keeps it."""
        spec = self.spec(local.dtype)
        set_wrapper_data(self.sharded_param, dtensor.wrap(local, spec))  # type: ignore[arg-type]

    def set_full(self, full: torch.Tensor) -> None:
        """Point the gathered form at `full`. It has a version counter of its own."""
        source, leaf = self.distribution.source, self.leaf
        if type(full) is torch.Tensor:
            full = get_data(full)
        if source is not None:
            full = dtensor.wrap(
                full, dtensor.make_spec(*source, self.distribution.shape, full.dtype)
            )
        if leaf is not None and leaf.dtype == full.dtype:  # a pending graph may point at it
            if isinstance(leaf, DTensor) and isinstance(full, DTensor):
                set_wrapper_data(leaf, full)
                return
            if type(full) is torch.Tensor:
                set_data(leaf, full)
                return
        trainable = self.sharded_param.requires_grad
        self.leaf = nn.Parameter(full, trainable)
        vars(self.leaf).update(self._attributes)
        registry.register(self.leaf, self)
        if full.is_floating_point() or full.is_complex():
            hook = functools.partial(_got_gradient, weakref.ref(self))
            self.leaf.requires_grad_(True).register_post_accumulate_grad_hook(hook)
            self.leaf.requires_grad_(trainable)

    def note_changed(self) -> None:
        """A backward through an earlier forward must now fail, as it would without sharding."""
        if self.leaf is not None and self.group.epoch is None:
            torch.autograd.graph.increment_version(self.leaf)

    def show(self, tensor: torch.Tensor) -> None:
        for module, name in self.slots:
            own_parameters(module)[name] = tensor

    def _leaf_gradient(self) -> torch.Tensor | None:
        """Take the leaf's gradient, as a dense local tensor."""
        leaf = self.leaf
        if leaf is None or (grad := leaf.grad) is None:
            return None
        leaf.grad = None
        if type(grad) is torch.Tensor and not (grad.is_sparse or grad.requires_grad):
            return grad
        grad = grad.detach()
        if isinstance(grad, DTensor) and self.distribution.source is not None:
            wanted = list(self.distribution.source[1])
            for dim in self.distribution.summed_dims:
                if grad.placements[dim].is_partial():
                    wanted[dim] = grad.placements[dim]
            grad = dtensor.local_tensor(grad.redistribute(placements=wanted))
        if hasattr(grad, "wait"):  # the result of an asynchronous functional collective
            grad = grad.wait()
        return grad.to_dense() if grad.is_sparse else grad

    def take_gradient(self) -> torch.Tensor | None:
        """The whole gradient since the last reduction."""
        grad, earlier, self.unsynced = self._leaf_gradient(), self.unsynced, None
        if earlier is None:
            return grad
        return earlier if grad is None else earlier.add_(grad)

    def keep_gradient(self, dtype: torch.dtype) -> None:
        """Accumulate in `dtype`. Where the leaf has that dtype, autograd does it for us."""
        if self.leaf is not None and self.leaf.dtype != dtype:
            grad = self.take_gradient()
            self.unsynced = None if grad is None else grad.to(dtype)

    def drop_gradient(self) -> None:
        self.unsynced = None
        if self.leaf is not None:
            self.leaf.grad = None

    def clear_reduced_gradient(self) -> None:
        self.sharded_param.grad = None
        if self.storage.main_grad:
            vars(self.sharded_param)["main_grad"] = None
