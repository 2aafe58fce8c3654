"""One parameter, in its two forms.

Note [The forms of a parameter]
- `sharded_param` is the DTensor that the user's optimizer steps. `local` is this rank's part of it,
  a view of its group's flat buffer.
- `unsharded` is the whole parameter that autograd sees. The object lasts, because saved graphs
  point at it, while the memory behind it comes with each gather and goes with each reshard.
The module attributes in `slots` hold one form or the other.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.regions import redistributed
from hyper_parallel.device.discovery import HOST
from hyper_parallel.host.guards import peek
from hyper_parallel.sharding.params.history import History
from hyper_parallel.sharding.params.spec import ShardingSpec
from hyper_parallel.sharding.params.subclasses import chunk_of, copy_of, has_hooks_and_parts
from hyper_parallel.sharding.policies import Dtypes, StoragePolicy
from hyper_parallel.torch_internals import dtensor
from hyper_parallel.torch_internals.autograd import accumulation_hooks, gradient_hooks
from hyper_parallel.torch_internals.modules import own_parameters
from hyper_parallel.torch_internals.patches import get_data, set_data, set_wrapper_data
from hyper_parallel.torch_internals.tensors import (
    as_class,
    bump_versions,
    is_wrapper,
    no_torch_function,
    storage_id,
    version_of,
)

Slot = tuple[nn.Module, str]
"""A module, and the name of one of its parameters."""

ORIGIN = "_hsdp_origin"
"""The attribute under which a tensor that was computed from a shard names its parameter."""

# Nothing is stored on the tensors: `Module.to` swaps their attributes away, and refuses to if there
# is a weak reference to one.
_by_tensor_id: "weakref.WeakValueDictionary[int, HSDPParamV2]" = weakref.WeakValueDictionary()
_by_address: "weakref.WeakValueDictionary[Any, HSDPParamV2]" = weakref.WeakValueDictionary()

newly_frozen: "weakref.WeakSet[HSDPParamV2]" = weakref.WeakSet()
"""Those that were found frozen since it was last cleared, as it is before gradient hooks run."""


def _address(tensor: torch.Tensor) -> Any:
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def param_aliased_by(tensor: torch.Tensor) -> "HSDPParamV2 | None":
    """The gathered parameter that `tensor` is, or is all of, as its `detach()` and `data` are."""
    if tensor.layout is not torch.strided or is_wrapper(type(tensor)):
        return None
    param = _by_address.get(address := _address(tensor))
    if param is None or param.unsharded is None or not param.edits.is_on:
        return None
    return param if _address(param.unsharded) == address else None


def param_of(tensor: torch.Tensor) -> "HSDPParamV2 | None":
    """The parameter of which `tensor` is the shard, the unsharded form or the user's original."""
    param = _by_tensor_id.get(id(tensor))
    return param if param is not None and param.has_form(tensor) else None


class EditWatch:
    """Notices in-place changes to a group's unsharded parameters while they are gathered."""

    def __init__(self) -> None:
        self._tensors: Sequence[torch.Tensor] = ()
        self._versions: list[int] = []
        self._aliases: dict[int, list[torch.Tensor]] = {}
        self._indices: dict[int, int] = {}
        """Both are by the id of the tensor. This one is made when it is first needed."""

    @property
    def is_on(self) -> bool:
        return bool(self._tensors)

    def start(self, tensors: Sequence[torch.Tensor]) -> None:
        """Count changes to `tensors` from now on."""
        self._tensors, self._aliases, self._indices = tensors, {}, {}
        with no_torch_function():  # or each read would first look for an override
            self._versions = list(map(version_of, tensors))

    def stop(self) -> None:
        self._tensors, self._versions, self._aliases = (), [], {}

    def add_alias(self, tensor: torch.Tensor, alias: torch.Tensor) -> None:
        """Watch `tensor.data` too, which has a version counter of its own that starts at 0."""
        if self._tensors and not alias.is_inference():
            self._aliases.setdefault(id(tensor), []).append(alias)

    def edited(self, only: "HSDPParamV2 | None" = None) -> list[int]:
        """The indices of the tensors that have changed since `start`: of all, or `only` of one."""
        if not (tensors := self._tensors):
            return []
        with no_torch_function():
            if only is not None:
                self._indices = self._indices or {id(t): i for i, t in enumerate(tensors)}
                index = self._indices.get(id(only.unsharded))
                return [index] if index is not None and self._has_changed(index) else []
            if not self._aliases and list(map(version_of, tensors)) == self._versions:
                return []
            return list(filter(self._has_changed, range(len(tensors))))

    def _has_changed(self, index: int) -> bool:
        tensor = self._tensors[index]
        aliases = self._aliases.get(id(tensor), ())
        return version_of(tensor) != self._versions[index] or any(map(version_of, aliases))


def unsharded_data(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.data`, watched for writes if `tensor` is an unsharded parameter."""
    param, alias = param_of(tensor), get_data(tensor)
    if param is not None and tensor is param.unsharded:
        param.edits.add_alias(tensor, alias)
    return alias


def assign_unsharded_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Carry out `tensor.data = value`, by a copy if `tensor` has to stay on gathered memory."""
    param = param_of(tensor)
    if param is None or tensor is not param.unsharded:
        set_data(tensor, value)
    elif not param.edits.is_on or value.shape != tensor.shape:
        raise RuntimeError(
            f"The unsharded form of {param.name} takes new data only while it is gathered, and in "
            f"its own shape, {tuple(tensor.shape)}. Assign to the sharded parameter instead."
        )
    else:
        with torch.inference_mode(False):
            unsharded_data(tensor).copy_(value.detach())


@functools.cache
def _unsharded_class(own: type) -> type:
    """The user's class of parameter, under its name, but noticing writes through `.data`."""
    namespace = {
        "data": property(unsharded_data, assign_unsharded_data),
        "__module__": own.__module__,
    }
    return type(own)(own.__name__, (own,), namespace)


def plain_if_unsharded(data: Any) -> Any:
    """For `nn.Parameter(data)`, which refuses a subclass that `detach()` does not keep."""
    is_ours = getattr(getattr(type(data), "data", None), "fget", None) is unsharded_data
    return data.detach() if is_ours and not is_wrapper(type(data)) else data


def is_override(entry: object) -> bool:
    """Whether it stands in for a parameter during one call, as `functional_call` arranges."""
    return isinstance(entry, torch.Tensor) and not isinstance(entry, nn.Parameter | DTensor)


class OwnHook:
    """Marks a tensor's hooks as ours, and not the user's."""

    __slots__ = ()
    __torch_unserializable__ = True  # or else pickling the tensor would warn


class UserHook:
    """A user's gradient hook on a shard. Delivery calls it, so autograd's call does nothing."""

    __torch_unserializable__ = True

    def __init__(self, hook: Any) -> None:
        self.hook = hook

    def __call__(self, grad: torch.Tensor) -> None:
        return None


class HSDPParamV2:
    """One parameter of a sharded module. Only the two attributes below are public.

    Attributes:
        sharded_param: The DTensor that optimizers step.
        unsharded_param: The whole parameter, while its unit is gathered.
    """

    sharded_param: nn.Parameter

    def __init__(
        self,
        name: str,
        original: nn.Parameter,
        sharding_spec: ShardingSpec,
        policy: StoragePolicy,
        color: str | None,
    ) -> None:
        """Make the shard of `original`, but leave the model as it is."""
        self._describe(name, sharding_spec, policy, color)
        self._attributes = {
            k: v for k, v in vars(original).items() if k not in ("_is_param", ORIGIN)
        }
        self.own_class: type = nn.Parameter
        values: torch.Tensor = original
        if not (is_wrapper(type(original)) or hasattr(original, "fsdp_pre_all_gather")):
            with no_torch_function():  # the class comes back with each gather
                self.own_class, values = type(original), original.detach()
        self.note_grad_dtype(original)
        self.adopt(nn.Parameter(self.shard_of(values), original.requires_grad))
        for hook in (gradient_hooks(original) or {}).values():
            self.sharded_param.register_hook(UserHook(hook))
        for hook in (accumulation_hooks(original) or {}).values():
            self.sharded_param.register_post_accumulate_grad_hook(UserHook(hook))

    def _describe(
        self, name: str, sharding_spec: ShardingSpec, policy: StoragePolicy, color: str | None
    ) -> None:
        self.name, self.sharding_spec, self.policy, self.color = name, sharding_spec, policy, color
        self.mesh_info, self.split = sharding_spec.mesh_info, sharding_spec.split
        self.local_shape = self.split.local_shape(self.mesh_info.shard_rank)
        self.local_strides = dtensor.contiguous_strides(self.local_shape)
        self._specs: dict[torch.dtype, dtensor.Spec] = {}
        self._original: weakref.ref[nn.Parameter] | None = None
        self.slots: list[Slot] = []
        self.unsharded: nn.Parameter | None = None
        self.edits = EditWatch()
        """Shared by the parameters that are gathered together."""
        self.replicas_equal = False
        self.history = History()
        self.group: weakref.ref[Any] | None = None
        """Set by the layer above, and read through `group_of`."""
        self.owners: list[weakref.ref[Any]] = []
        """Likewise, through `owners_of`."""
        self.hook_verdicts: dict[str, bool | None] = {}
        """For each of the user's hooks, whether all ranks have it. `None` while they vote."""
        self._own_grad_dtype: list[torch.dtype | None] = []
        """The `grad_dtype` that the user set, if any. Conversions and loads would lose it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "HSDPParamV2":
        twin = memo[id(self)] = object.__new__(HSDPParamV2)
        twin._describe(self.name, self.sharding_spec, self.policy, self.color)
        sharded = self.sharded_param
        twin.own_class, twin.history.has_changed = self.own_class, self.history.may_differ()
        twin.note_attributes(sharded)
        if id(sharded) not in memo:  # torch would copy the whole flat buffer, and the mesh
            local = dtensor.wrap(copy_of(self.local), dtensor.spec_of(sharded))
            memo[id(sharded)] = nn.Parameter(local, sharded.requires_grad)
        twin.adopt(memo[id(sharded)])
        return twin

    @property
    def unsharded_param(self) -> nn.Parameter:
        """The whole parameter. Only while its unit is gathered."""
        if self.unsharded is None or not self.edits.is_on:
            raise AttributeError(
                f"{self.name} is not gathered; call unshard() on its module first."
            )
        return self.unsharded

    @property
    def local(self) -> torch.Tensor:
        """This rank's part of the shard, once any job on the host has finished with it."""
        return dtensor.local_tensor(self.sharded_param)

    @property
    def dtype(self) -> torch.dtype:
        return self.sharded_param.dtype

    @property
    def dtypes(self) -> Dtypes:
        return self.policy.dtypes(self.sharded_param)

    @property
    def storage_device(self) -> torch.device:
        return HOST if self.policy.offload else self.mesh_info.device

    @property
    def has_gather_hooks(self) -> bool:
        """Whether it is a tensor subclass that says how to gather it, or whose parts show how."""
        local: Any = peek(self.sharded_param)  # type: ignore[arg-type]
        if hasattr(local, "fsdp_pre_all_gather"):
            return True
        if not hasattr(local, "__tensor_flatten__") or not self.split.in_rank_order:
            return False
        parts = [getattr(local, name) for name in local.__tensor_flatten__()[0]]
        return all(type(part) is torch.Tensor and part.shape in (local.shape, ()) for part in parts)

    def replace(self, original: nn.Parameter) -> None:
        """Let `original` stand for this parameter from now on, in any module that holds it."""
        self._original = weakref.ref(original)
        _by_tensor_id[id(original)] = self

    def has_form(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is the shard, the unsharded form or the user's original."""
        if tensor is self.sharded_param or tensor is self.unsharded:
            return True
        return self._original is not None and tensor is self._original()

    def spec(self, dtype: torch.dtype) -> dtensor.Spec:
        """The shard's DTensor spec in `dtype`. Gradients share it, so comparing costs nothing."""
        if dtype not in self._specs:
            where = self.sharding_spec
            self._specs[dtype] = dtensor.shared_spec(
                where.mesh, where.placements, where.shape, dtype
            )
        return self._specs[dtype]

    def own_part(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's part of `whole`, with no copy."""
        if self.split.world == 1:
            return whole
        if has_hooks_and_parts(whole):
            return chunk_of(self.name, whole, self.split, self.mesh_info.shard_rank)
        return whole.narrow(self.split.dim, *self.split.span(self.mesh_info.shard_rank))

    def shard_of(self, whole: torch.Tensor) -> DTensor:
        """A copy of this rank's part of `whole`, on the storage device."""
        part = self.own_part(dtensor.local_or_self(whole).detach())
        device = part.device if part.is_meta else self.storage_device
        if has_hooks_and_parts(part):
            local = copy_of(part).to(device)
        else:
            local = part.to(device, copy=True, memory_format=torch.contiguous_format)
        return dtensor.wrap(local, self.spec(local.dtype))

    def local_from(self, value: torch.Tensor) -> torch.Tensor:
        """This rank's part of new data for the shard: a DTensor, the whole, or that part itself."""
        if isinstance(value, DTensor):
            if not self.fits(value):
                with torch.no_grad():
                    value = redistributed(value, self.sharding_spec.placements)
        elif value.shape == self.split.shape:
            value = self.shard_of(value)
        if (local := dtensor.local_or_self(value).detach()).shape != self.local_shape:
            raise ValueError(
                f"Cannot assign a tensor of shape {tuple(value.shape)} to {self.name}.data: it "
                f"must be whole, {self.split.shape}, or this rank's shard, {self.local_shape}."
            )
        return local

    def fits(self, tensor: Any) -> bool:
        """Whether `tensor` could be this parameter's shard."""
        where = self.sharding_spec
        return (
            isinstance(tensor, DTensor)
            and (tensor.shape, tensor.placements) == (where.shape, where.placements)
            and dtensor.local_tensor(tensor).shape == self.local_shape
        )

    def note_grad_dtype(self, tensor: torch.Tensor) -> None:
        """Remember the `grad_dtype` that the user set on `tensor`, if any."""
        if self.policy.follows_grad_dtype(tensor):
            self._own_grad_dtype = [tensor.grad_dtype]

    def adopt(self, sharded: nn.Parameter) -> None:
        """Make `sharded` the shard, or bring the present one up to date after a conversion."""
        if (earlier := getattr(self, "sharded_param", sharded)) is not sharded:
            self.note_attributes(earlier)
        self.sharded_param = sharded
        vars(sharded).pop(ORIGIN, None)
        local = self.local.detach() if self.local.requires_grad else self.local
        dtensor.rebind(sharded, local, self.spec(local.dtype))
        self.note_grad_dtype(sharded)
        for dtype in self._own_grad_dtype:
            grad, sharded.grad = sharded.grad, None
            sharded.grad_dtype = dtype
            sharded.grad = grad if grad is None or dtype is None else grad.to(dtype)
        for key, value in self._attributes.items():
            vars(sharded).setdefault(key, value)
        if self.policy.main_grad and sharded.is_floating_point():
            vars(sharded).setdefault("main_grad", None)
        _by_tensor_id[id(sharded)] = self
        self._share_attributes()

    def note_attributes(self, sharded: torch.Tensor) -> None:
        """Remember the shard's attributes, before a conversion or a load replaces it."""
        self._attributes = {k: v for k, v in vars(sharded).items() if k != "main_grad"}
        self.note_grad_dtype(sharded)

    @contextlib.contextmanager
    def without_attributes(self) -> Iterator[None]:
        """Inside, the shard lacks the public attributes that it took over from the original."""
        own = vars(self.sharded_param)
        hidden = {k: own.pop(k) for k in list(self._attributes) if k in own and k[0] != "_"}
        try:
            yield
        finally:
            own.update(hidden)

    def _share_attributes(self) -> None:
        """Give both forms one dict, so that an attribute set on either is seen on the other."""
        if (unsharded := self.unsharded) is None:
            return
        if is_wrapper(type(unsharded)) or self.policy.main_grad:  # each has entries of its own
            own = vars(unsharded)
            own.update({k: v for k, v in self._attributes.items() if k not in own})
        else:
            unsharded.__dict__ = vars(self.sharded_param)

    def user_hooks(self, *, after: bool) -> list[Any]:
        """The user's gradient hooks: those that run `after` accumulation, or those before it."""
        table = (accumulation_hooks if after else gradient_hooks)(self.sharded_param) or {}
        hooks = (hook for hook in table.values() if not isinstance(hook, OwnHook))
        return [hook.hook if type(hook) is UserHook else hook for hook in hooks]

    def move_to(self, local: torch.Tensor) -> None:
        """Put the shard on `local`. Whoever holds the old memory, as a state dict may, keeps it."""
        spec = self.spec(local.dtype)
        set_wrapper_data(self.sharded_param, dtensor.wrap(local, spec))  # type: ignore[arg-type]

    def set_unsharded(self, whole: torch.Tensor) -> None:
        """Point the unsharded parameter at `whole`. It has a version counter of its own."""
        source, old = self.sharding_spec.source, self.unsharded
        if type(whole) is torch.Tensor:
            whole = get_data(whole)
        if source is not None:
            spec = dtensor.make_spec(*source, self.sharding_spec.shape, whole.dtype)
            whole = dtensor.wrap(whole, spec)
        if old is not None and old.dtype == whole.dtype:  # a pending graph may point at it
            if isinstance(old, DTensor) and isinstance(whole, DTensor):
                set_wrapper_data(old, whole)
                return
            if type(whole) is torch.Tensor:
                set_data(old, whole)
                _by_address[_address(old)] = self
                return
        trainable = self.sharded_param.requires_grad
        if type(whole) is torch.Tensor:
            unsharded = as_class(_unsharded_class(self.own_class), whole, trainable)
            _by_address[_address(whole)] = self
        else:
            unsharded = nn.Parameter(whole, trainable)
        _by_tensor_id[id(unsharded)], self.unsharded = self, unsharded
        self._share_attributes()

    def note_changed(self) -> None:
        """Make a backward through an earlier forward fail, as it would without sharding."""
        if self.unsharded is not None and not self.edits.is_on:
            bump_versions([self.unsharded])

    def register_sharded(self) -> None:
        """Put the shard on each module that holds this parameter, unless it is overridden."""
        for module, name in self.slots:
            if not is_override(own_parameters(module).get(name)):
                own_parameters(module)[name] = self.sharded_param

    def take_unsharded_gradient(self) -> torch.Tensor | None:
        """Remove and return what autograd has accumulated, as a dense local tensor."""
        unsharded = self.unsharded
        if unsharded is None or (grad := unsharded.grad) is None:
            return None
        unsharded.grad = None
        for mesh, dim in self.sharding_spec.partial_dims:
            grad = grad.detach().to_dense().to(self.dtypes.reduce).contiguous()
            dist.all_reduce(grad, group=mesh.get_group(dim))
        if type(grad) is torch.Tensor and not (grad.is_sparse or grad.requires_grad):
            return grad
        grad = grad.detach()
        if isinstance(grad, DTensor) and self.sharding_spec.source is not None:
            wanted = list(self.sharding_spec.source[1])
            for dim in self.sharding_spec.summed_dims:
                if grad.placements[dim].is_partial():
                    wanted[dim] = grad.placements[dim]
            grad = dtensor.local_tensor(grad.redistribute(placements=wanted))
        if hasattr(grad, "wait"):  # the result of an asynchronous functional collective
            grad = grad.wait()
        return grad.to_dense() if grad.is_sparse else grad

    def clear_reduced_gradient(self) -> None:
        self.sharded_param.grad = None
        if self.policy.main_grad:
            vars(self.sharded_param)["main_grad"] = None
