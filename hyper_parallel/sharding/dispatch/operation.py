"""One operation on a shard, or on what came from one: who does it, DTensor or whole tensors."""

import contextlib
import functools
import operator
import re
import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor, Partial

from hyper_parallel.host.guards import give_class
from hyper_parallel.sharding.dispatch import reads, writes
from hyper_parallel.sharding.grads.hooks import LOCAL_ONLY
from hyper_parallel.sharding.group.param_group import group_of
from hyper_parallel.sharding.params.containers import collect_tensors, map_tensors
from hyper_parallel.sharding.params.origin import (
    Recipe,
    change_origin,
    derived,
    is_watched,
    param_behind,
    recipe_of,
    share_memory,
    successor_or_self,
    view_behind,
)
from hyper_parallel.sharding.params.param import HSDPParamV2, param_aliased_by, param_of
from hyper_parallel.sharding.params.spec import is_on_our_mesh
from hyper_parallel.torch_internals import autograd, dtensor, patches
from hyper_parallel.torch_internals.tensors import base_of


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IN_PLACE_OPERATORS = names(
    "__iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ "
    "__iand__ __ior__ __ixor__ __setitem__"
)
_ELEMENT_WISE = (_IN_PLACE_OPERATORS - {"__setitem__"}) | names(
    "copy_ add_ sub_ mul_ div_ lerp_ addcmul_ addcdiv_ masked_fill_ clamp_ clamp_min_ clamp_max_ "
    "fill_ zero_ constant_ neg_ abs_"
)
_RANDOM_WRITES = names(
    "uniform_ normal_ random_ bernoulli_ exponential_ cauchy_ log_normal_ geometric_ "
    "kaiming_uniform_ dropout"
)
_RANDOM_RESULTS = names("rand_like randn_like randint_like bernoulli dropout poisson")
_BY_POSITION = names(
    "__setitem__ index_put_ index_fill_ index_copy_ index_add_ scatter_ scatter_add_ "
    "fill_diagonal_ masked_scatter_ tril_ triu_ eye"
)
"""Writes that depend on where in the whole an element is, but not on the other elements."""
_BY_INDEX = names("__getitem__ select narrow index_select split chunk unbind roll")
_NUMBERS = names("item __float__ __int__ __bool__ __index__ __complex__")
_FACTORIES = names("zeros_like ones_like empty_like full_like new_zeros new_ones new_empty")


class Operation:
    """One call with a watched tensor among its arguments."""

    def __init__(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        self._func, self._name, self._arguments = func, name, (args, kwargs)
        self._tensors = collect_tensors(self._arguments, [])
        self._plain = [each for each in self._tensors if not isinstance(each, DTensor)]
        self._params = {
            id(each): param
            for each in self._tensors
            if is_watched(each) and (param := param_behind(each)) is not None
        }
        self._targets: list[torch.Tensor] = []
        if kwargs.get("out") is not None:
            self._targets = collect_tensors(kwargs["out"], [])
        elif kwargs.get("inplace") or name in _IN_PLACE_OPERATORS or re.search("[^_]_$", name):
            self._targets = collect_tensors(args[0] if args else self._tensors[0], [])

    def _with(self, change: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Any:
        """Make the call, after passing each tensor among its arguments through `change`."""
        args, kwargs = self._arguments if change is None else map_tensors(change, self._arguments)
        return self._func(*args, **kwargs)

    def run(self) -> Any:
        """Make the call so that it acts on the whole tensors, and return its result."""
        if not self._params:  # their model is gone
            result = self._with()
            if self._name == "detach":  # or `nn.Parameter` would refuse it
                give_class(result, type(self._tensors[0]))  # type: ignore[arg-type]
            return result
        if any(successor_or_self(each) is not each for each in self._tensors):
            current = map_tensors(successor_or_self, self._arguments)
            return Operation(self._func, self._name, *current).run()
        if LOCAL_ONLY.get():
            return self._with(_own_part_as_whole)
        one_a_group = {param.edits: param for param in self._params.values()}
        groups = list(filter(None, map(group_of, one_a_group.values())))
        for group in groups:
            group.registration.trainable()
            group.keep_edits(on_all_ranks=False)
        result = self._route()
        if torch.is_grad_enabled() and any(t.grad_fn for t in collect_tensors(result, [])):
            for group in groups:
                group.gradients.is_read_outside = True
        return result

    def _route(self) -> Any:
        if self._name.startswith("_foreach_") and self._targets:
            with contextlib.suppress(NotImplementedError):  # DTensor lacks some, such as copy_
                if not self._needs_care():
                    return self._write()
            return self._one_by_one()
        if self._targets:
            is_initialiser = getattr(self._func, "__module__", "") == "torch.nn.init"
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_initialiser):
                return self._write()
        first = next(each for each in self._tensors if id(each) in self._params)
        assert isinstance(first, DTensor)
        if (special := self._special_read(first, self._params[id(first)])) is not None:
            return special()
        return self._or_whole(lambda: self._derived(self._as_dtensors(first), first))

    def _as_dtensors(self, first: DTensor) -> Any:
        """Call it on the DTensors, or on replicas if DTensor refuses, as to flatten uneven ones."""
        try:
            if not self._may_communicate_by_value(first):
                return self._with()
        except RuntimeError as error:
            if "redistribut" not in str(error):
                raise
        param = self._params[id(first)]
        return self._with(lambda t: reads.replicated(t, param) if isinstance(t, DTensor) else t)

    def _may_communicate_by_value(self, first: DTensor) -> bool:
        """Whether DTensor would choose its collectives by a number that may differ by rank."""
        if not autograd.needs_graph([first]) or reads.is_replicated(first):
            return False
        is_norm = any(p.is_partial() and type(p) is not Partial for p in first.placements)
        has_number = any(isinstance(each, int | float) for each in self._arguments[0])
        return self._may_gather() and (self._name in _BY_INDEX or (is_norm and has_number))

    def _needs_care(self) -> bool:
        """Whether a `_foreach_` write has a whole operand, or a target that is a false view."""
        return any(each.ndim for each in self._plain) or any(map(_is_false_view, self._targets))

    def _one_by_one(self) -> Any:
        """Run a `_foreach_` write as one operation for each target."""
        args, kwargs = self._arguments
        name = self._name.removeprefix("_foreach_")
        for index in range(len(self._targets)):
            each = [arg[index] if isinstance(arg, list | tuple) else arg for arg in args]
            if name == "addcmul_" or name == "addcdiv_":
                each, kwargs = each[:3], {"value": each[3]} if each[3:] else kwargs
            Operation(getattr(torch.Tensor, name), name, each, kwargs).run()
        return args[0]

    def _special_read(self, first: DTensor, param: HSDPParamV2) -> Callable[[], Any] | None:
        """How to do a read that DTensor gets wrong, or `None` if this is not one."""
        name, local = self._name, dtensor.local_tensor(first)
        if name in _NUMBERS and reads.is_replicated(first):
            return lambda: self._func(local)
        if name in _NUMBERS:
            if _is_called_by("torch.nn.init", "torch.optim."):  # on every rank, for the whole
                return lambda: self._func(reads.gather(first, param))
            reads.warn_of_local_number(param, stacklevel=5)
            if not first.ndim:  # also inside `torch.tensor([...])`, where DTensor cannot run
                return lambda: self._func(local)
        elif name in _RANDOM_RESULTS and local.is_cpu and _is_sharded(first):
            if not (first.requires_grad and torch.is_grad_enabled() and name == "dropout"):
                return lambda: derived(writes.draw_as_whole(first, self._on(first)), first)
        elif first.requires_grad and autograd.in_custom_code():
            if name == "contiguous" and reads.is_data_parallel_only(param):
                return lambda: reads.whole_of(first, param, [])
            if name in _FACTORIES and reads.is_data_parallel_only(param):
                # It is about to collect this rank's own gradient for the whole.
                whole = local.new_empty((), device=param.mesh_info.device).expand(first.shape)
                return lambda: self._on(first)(whole)
        return None

    def _on(self, old: torch.Tensor) -> Callable[[torch.Tensor], Any]:
        """This call, with another tensor in place of `old`."""
        func, arguments = (
            self._func,
            map_tensors(lambda t: _HERE if t is old else t, self._arguments),
        )

        def call(new: torch.Tensor) -> Any:
            args, kwargs = map_tensors(lambda t: new if t is _HERE else t, arguments)
            return func(*args, **kwargs)

        return call

    def _derived(self, result: Any, first: torch.Tensor) -> Any:
        """Mark the DTensors in `result` as computed from `first`, and return it."""
        if isinstance(result, list | tuple):
            sources = self._tensors if len(self._tensors) == len(result) else [first] * len(result)
            for index, (each, source) in enumerate(zip(result, sources, strict=True)):
                is_view = isinstance(each, DTensor) and base_of(each) is not None
                take = functools.partial(_item_of, self._on(first), index) if is_view else None
                derived(each, source, take)
                if len(self._params) == 1:
                    self._keep_recipe(each, operator.itemgetter(index))
        elif type(result) is DTensor:
            is_view = base_of(result) is not None or share_memory(result, first)
            derived(result, first, self._on(first) if is_view else None)
            self._keep_recipe(result)
        return result

    def _keep_recipe(self, result: Any, pick: Callable[[Any], Any] = lambda each: each) -> None:
        """Note how a result with a graph was computed. See Note [Reading outside a unit]."""
        if not (isinstance(result, DTensor) and result.grad_fn is not None):
            return
        inputs: list[torch.Tensor] = [t for t in self._tensors if isinstance(t, DTensor)]
        earlier = list(filter(None, map(recipe_of, inputs)))
        is_per_rank = bool(self._plain) or self._name in _BY_INDEX
        is_per_rank |= any(recipe.is_likely_per_rank for recipe in earlier)
        if not result.ndim and not is_per_rank and any(each.ndim for each in inputs):
            return
        func, arguments = self._func, self._arguments

        def compute(wholes: list[torch.Tensor]) -> torch.Tensor:
            stand_ins = dict(zip(map(id, inputs), wholes, strict=True))
            args, kwargs = map_tensors(lambda t: stand_ins.get(id(t), t), arguments)
            return pick(func(*args, **kwargs))

        change_origin(result, recipe=Recipe(inputs, compute, is_per_rank or not result.ndim))

    def _or_whole(self, as_dtensors: Callable[[], Any]) -> Any:
        """What DTensor makes of the call or, if it cannot, what whole tensors do."""
        if not self._may_gather():
            return as_dtensors()
        # DTensor would take a loss for a constant that all ranks share.
        if not (torch.is_grad_enabled() and self._takes_loss_for_constant()):
            try:
                return as_dtensors()
            except _REFUSALS as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
        return self._with(self._whole)

    def _may_gather(self) -> bool:
        is_ours = all(is_on_our_mesh(t) for t in self._tensors if isinstance(t, DTensor))
        is_arithmetic = self._name not in ("backward", "grad", "data_ptr")
        params = self._params.values()
        return is_ours and is_arithmetic and all(map(reads.is_data_parallel_only, params))

    def _takes_loss_for_constant(self) -> bool:
        is_arithmetic = self._name not in ("to", "type_as", "backward", "grad")
        return is_arithmetic and any(p.requires_grad and p.numel() == 1 for p in self._plain)

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, DTensor) or not is_on_our_mesh(tensor):
            return tensor
        param = self._params.get(id(tensor)) or next(iter(self._params.values()))
        return reads.whole_of(tensor, param, self._plain)

    def _write(self) -> Any:
        """Do an in-place operation, so that the whole tensor would have changed alike."""
        target = self._targets[0]
        if len(self._targets) > 1 or not isinstance(target, DTensor):
            return (
                self._write_to_plain(target) if len(self._targets) == 1 else self._write_plainly()
            )
        param = self._params.get(id(target)) or next(iter(self._params.values()))
        name, is_false_view = self._name, _is_false_view(target)
        if name == "t_" and param_of(target) is None and not target.requires_grad:
            patches.set_wrapper_data(target, cast(DTensor, target.t()))  # as `orthogonal_` needs
            return target
        on_host = name in _RANDOM_WRITES and dtensor.local_tensor(target).is_cpu
        with writes.reaching_the_gathered(target, param):
            if is_false_view or ((on_host or name in _BY_POSITION) and _is_sharded(target)):
                is_local = name in _ELEMENT_WISE | _RANDOM_WRITES | _BY_POSITION
                self._write_as_whole(target, param, reads_other_parts=not is_local)
            elif name in _ELEMENT_WISE and any(_is_whole(t, target) for t in self._tensors):
                self._with(lambda t: _as_operand(t, target) if _is_whole(t, target) else t)
            elif any(each.ndim for each in self._plain) and name not in _UNSCALING:
                self._write_as_whole(target, param, reads_other_parts=name not in _BY_POSITION)
            elif torch.is_grad_enabled() and self._takes_loss_for_constant():
                return self._out_of_place(target)
            else:
                return self._write_as_dtensors(target, param)
        return None if name == "__setitem__" else target

    def _write_as_dtensors(self, target: DTensor, param: HSDPParamV2) -> Any:
        if autograd.needs_graph(self._tensors):
            if self._name in _ARITHMETIC and param_of(target) is None:  # as in `penalty += term`
                name = self._name.strip("_").removeprefix("i")
                before = Operation(torch.Tensor.clone, "clone", (target,), {}).run()
                change_origin(before, recipe=recipe_of(target))
                arguments = map_tensors(lambda t: before if t is target else t, self._arguments)
                result = Operation(getattr(torch.Tensor, name), name, *arguments).run()
                self._with()
                change_origin(target, recipe=recipe_of(result))
                return target
            change_origin(target, recipe=None)
            return self._with()
        try:
            return self._with()
        except _REFUSALS as error:
            is_partial = any(placement.is_partial() for placement in target.placements)
            if isinstance(error, torch.OutOfMemoryError) or is_partial or not self._may_gather():
                raise
        self._write_as_whole(target, param, reads_other_parts=True)
        return target

    def _out_of_place(self, target: DTensor) -> Any:
        """Do `penalty += loss` on a whole copy, which stands in for `target` from then on."""
        if self._name not in _ARITHMETIC:
            return self._with()
        result = self._with(lambda t: self._whole(t).clone() if isinstance(t, DTensor) else t)
        if target.grad_fn is not None or not target.ndim:
            change_origin(target, is_apart=False, successor=result)
        return result

    def _write_as_whole(self, target: DTensor, param: HSDPParamV2, reads_other_parts: bool) -> None:
        device = dtensor.local_tensor(target).device

        def operand(tensor: torch.Tensor) -> torch.Tensor:
            if tensor is target:
                return tensor
            whole = reads.gather(tensor, param) if isinstance(tensor, DTensor) else tensor
            return whole.detach().to(device)

        self._arguments = map_tensors(operand, self._arguments)
        writes.write_as_whole(target, param, self._on(target), reads_other_parts=reads_other_parts)

    def _write_to_plain(self, target: torch.Tensor) -> Any:
        """Write to a plain tensor. If it is a gathered parameter, write to its shard instead."""
        aliased = param_aliased_by(target)
        if (
            aliased is None
            or self._name not in _ELEMENT_WISE
            or autograd.needs_graph(self._tensors)
        ):
            return self._with(self._whole if self._may_gather() else None)
        # The shard has the precision that the unsharded parameter may lack.
        shard = aliased.sharded_param if target is aliased.unsharded else aliased.sharded_param.data
        shard = derived(shard, aliased.sharded_param, patches.get_data)
        args, kwargs = map_tensors(lambda t: shard if t is target else t, self._arguments)
        Operation(self._func, self._name, args, kwargs).run()
        return target

    def _write_plainly(self) -> Any:
        """Leave a write with several targets to DTensor, and let what was gathered follow."""
        with contextlib.ExitStack() as stack:
            for target in self._targets:
                if (param := self._params.get(id(target))) is not None:
                    stack.enter_context(writes.reaching_the_gathered(target, param))
            return self._with()


_HERE = torch.empty(0, device="meta")
"""Marks an argument's place in a call that is to be made again."""
_REFUSALS = RuntimeError, AssertionError, TypeError
"""How DTensor says that it cannot. If the call itself is wrong, whole tensors will say so too."""
_ARITHMETIC = names("add_ sub_ mul_ div_ __iadd__ __isub__ __imul__ __idiv__")
_UNSCALING = names("_amp_foreach_non_finite_check_and_unscale_")


def _item_of(call: Callable[[torch.Tensor], Any], index: int, tensor: torch.Tensor) -> Any:
    return call(tensor)[index]


def _is_sharded(tensor: DTensor) -> bool:
    return not (reads.is_replicated(tensor) or any(p.is_partial() for p in tensor.placements))


def _is_false_view(tensor: torch.Tensor) -> bool:
    """Whether it stands for a view, but is a copy that DTensor had to make."""
    return view_behind(tensor) is not None


def _is_whole(operand: torch.Tensor, target: DTensor) -> bool:
    """Whether each rank has all of `operand`, so that it must be cut to meet `target`."""
    if isinstance(operand, DTensor):
        is_whole = operand.placements != target.placements and reads.is_replicated(operand)
        return is_whole and not autograd.needs_graph([operand])
    return operand.ndim > 0


def _as_operand(whole: torch.Tensor, target: DTensor) -> torch.Tensor:
    aliased = param_aliased_by(whole)
    if aliased is not None and aliased.local.device == dtensor.local_tensor(target).device:
        if (group := group_of(aliased)) is not None:
            group.keep_edits(on_all_ranks=False)
        return aliased.sharded_param.detach()
    return writes.laid_out_like(dtensor.local_or_self(whole), target)


def _own_part_as_whole(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    return dtensor.as_replica(dtensor.local_tensor(tensor), tensor.device_mesh)


def _is_called_by(*modules: str) -> bool:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith(modules)
