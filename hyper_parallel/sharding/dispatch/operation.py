"""One operation on a shard, or on what came from one: who does it, DTensor or whole tensors."""

import contextlib
import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

from hyper_parallel.host.guards import give_class
from hyper_parallel.sharding.dispatch import reads, routes, writes
from hyper_parallel.sharding.dispatch.routes import names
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
from hyper_parallel.torch_internals import autograd, dtensor, operators, patches
from hyper_parallel.torch_internals.tensors import base_of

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
_NUMBERS = names("item __float__ __int__ __bool__ __index__ __complex__ is_nonzero")
_ARITHMETIC = names("add_ sub_ mul_ div_ __iadd__ __isub__ __imul__ __idiv__")
_IN_PLACE = re.compile(
    r".*[^_]_|__(setitem|i(add|sub|mul|(true|floor)?div|mod|pow|and|x?or|[lr]shift))__"
)
_HERE = torch.empty(0, device="meta")
"""Marks an argument's place in a call that is to be made again."""


class Operation:
    """One call with a watched tensor among its arguments."""

    def __init__(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        self._func, self._name, self._arguments = func, name, (args, kwargs)
        self._tensors = collect_tensors(self._arguments, [])
        self._plain = [each for each in self._tensors if not isinstance(each, DTensor)]
        self._dtensors = [each for each in self._tensors if isinstance(each, DTensor)]
        self._params = {
            id(each): param
            for each in self._tensors
            if is_watched(each) and (param := param_behind(each)) is not None
        }
        self._targets: list[torch.Tensor] = []
        if kwargs.get("out") is not None:
            self._targets = collect_tensors(kwargs["out"], [])
        elif kwargs.get("inplace") or _IN_PLACE.fullmatch(name):
            self._targets = collect_tensors(args[0] if args else self._tensors[0], [])

    def _with(self, change: Callable[[torch.Tensor], torch.Tensor] | None = None) -> Any:
        """Make the call, after passing each tensor among its arguments through `change`."""
        args, kwargs = self._arguments if change is None else map_tensors(change, self._arguments)
        return self._func(*args, **kwargs)

    def run(self) -> Any:
        """Make the call so that it acts on the whole tensors, and return its result."""
        if not self._params:  # their model is gone
            if self._name in _NUMBERS:
                return reads.number(self._func, self._dtensors[0], None)
            result = self._with()
            if self._name == "detach":  # or `nn.Parameter` would refuse it
                give_class(result, type(self._tensors[0]))  # type: ignore[arg-type]
            return result
        if any(successor_or_self(each) is not each for each in self._tensors):
            current = map_tensors(successor_or_self, self._arguments)
            return Operation(self._func, self._name, *current).run()
        one_a_group = {param.edits: param for param in self._params.values()}
        groups = list(filter(None, map(group_of, one_a_group.values())))
        for group in groups:
            if self._name != "detach":  # which `state_dict` calls on each of the group's shards
                group.registration.trainable()
            group.keep_edits(on_all_ranks=False)
        for each in self._dtensors:
            if not any(each is target for target in self._targets):
                writes.refresh(each)
        result = self._route()
        if torch.is_grad_enabled() and any(t.grad_fn for t in collect_tensors(result, [])):
            for group in groups:
                group.gradients.is_read_outside = True
        return result

    def _route(self) -> Any:
        name = self._name
        if name.startswith("_foreach_") and (single := self._single_form()) is not None:
            return self._one_by_one(single)
        if self._targets:
            is_initialiser = getattr(self._func, "__module__", "") == "torch.nn.init"
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_initialiser):
                return self._write()
        first = next(each for each in self._dtensors if id(each) in self._params)
        param, local = self._params[id(first)], dtensor.local_tensor(first)
        has_graph = autograd.needs_graph(self._dtensors)
        if name in _NUMBERS:
            return reads.number(self._func, first, param)
        if self._arguments[1].get("max_norm") is not None:  # an embedding's hidden write
            raise RuntimeError(
                f"{name} with max_norm would change a gathered copy of {param.name}, and not its "
                "shard. Call the module that holds it, or renorm_ the weight yourself."
            )
        if name in ("any", "all") and self._arguments[0][1:] == () and not self._arguments[1]:
            return derived(reads.truth(self._func, first, param), first)
        if name in _RANDOM_RESULTS and local.is_cpu and _is_sharded(first):
            if not (has_graph and name == "dropout"):
                return derived(writes.draw_as_whole(first, self._on(first)), first)
        elif first.requires_grad and autograd.in_custom_code() and self._may_gather():
            if name == "contiguous":
                return reads.whole_of(first, param, [])
            if name in routes.FACTORIES:  # to collect this rank's own gradient for the whole
                whole = local.new_empty((), device=param.mesh_info.device).expand(first.shape)
                return self._on(first)(whole)
        if name in ("backward", "grad"):
            is_per_rank = name == "backward" and recipe_of(first) and self._may_gather()
            return self._on(first)(self._whole(first)) if is_per_rank else self._with()
        if self._meets_plain_values():
            return self._with(self._whole if self._may_gather() else None)
        if self._needs_wholes(first, has_graph):
            return self._as_replicas(first, has_graph)
        return self._derived(self._with(), first)

    def _meets_plain_values(self) -> bool:
        """Whether it computes with a plain tensor that is more than a constant number."""
        if self._name in routes.SHAPE_OR_TYPE_ONLY:
            return False
        return any(each.ndim for each in self._plain) or autograd.needs_graph(self._plain)

    def _needs_wholes(self, first: DTensor, has_graph: bool) -> bool:
        """Whether DTensor would fail, be wrong, or communicate as a rank's own number says."""
        if self._name in routes.SHAPE_OR_TYPE_ONLY and self._tensors[0] is not first:
            return False
        if not self._may_gather():
            is_allowed = self._name in routes.EVEN_IF_MODEL_PARALLEL and is_on_our_mesh(first)
            if has_graph or not is_allowed:
                return False
        elif has_graph and not reads.is_replicated(first):
            is_norm = any(p.is_partial() and type(p) is not Partial for p in first.placements)
            if self._name in routes.INDEXING or (is_norm and self._numbers()):
                return True
        return not routes.dtensor_is_right(self._func, self._name, *self._arguments, self._dtensors)

    def _numbers(self) -> list[float]:
        args, kwargs = self._arguments
        return [each for each in (*args, *kwargs.values()) if isinstance(each, int | float)]

    def _as_replicas(self, first: DTensor, has_graph: bool) -> Any:
        """Call it on whole tensors, and return its results as replicated DTensors."""
        wholes: dict[int, torch.Tensor] = {}
        for each in {id(each): each for each in self._dtensors}.values():
            if has_graph:
                wholes[id(each)] = self._whole(each)
            elif reads.is_replicated(each):
                wholes[id(each)] = dtensor.local_tensor(each)
            else:
                whole = reads.gather(each, self._param_for(each))
                wholes[id(each)] = whole.to(dtensor.local_tensor(each).device)
        result = self._with(lambda t: wholes.get(id(t), t))

        def replica(whole: Any, index: int | None = None) -> Any:
            if not isinstance(whole, torch.Tensor) or whole.layout is not torch.strided:
                return whole
            take = functools.partial(_item_of, self._on(first), index)
            is_view = share_memory(whole, wholes[id(first)])
            made = derived(reads.replica(whole, first), first, take if is_view else None)
            if whole.requires_grad:
                change_origin(made, recipe=Recipe([], lambda _: whole, True))
            return made

        if isinstance(result, list | tuple):
            return type(result)([replica(each, index) for index, each in enumerate(result)])
        return replica(result)

    def _single_form(self) -> Any:
        """What to call on each tensor of a `_foreach_` call, or `None` to leave it in one piece."""
        name = self._name.removeprefix("_foreach_")
        if self._targets or name == "max":
            return getattr(torch.Tensor, name, None)
        if name == "norm" and self._needs_wholes(self._dtensors[0], False):
            return torch.linalg.vector_norm
        return None

    def _one_by_one(self, single: Any) -> Any:
        """Run a `_foreach_` call as one operation for each tensor."""
        (args, kwargs), name, results = self._arguments, single.__name__, []
        for index in range(len(args[0])):
            each = [arg[index] if isinstance(arg, list | tuple) else arg for arg in args]
            if name in ("addcmul_", "addcdiv_") and each[3:]:
                value = each.pop()
                kwargs = {"value": value[index] if getattr(value, "ndim", 0) else value}
            results.append(Operation(single, name, tuple(each), kwargs).run())
        return args[0] if self._targets else tuple(results)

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
        inputs: list[torch.Tensor] = list(self._dtensors)
        earlier = list(filter(None, map(recipe_of, inputs)))
        is_per_rank = bool(self._plain) or self._name in routes.INDEXING
        if routes.is_element_wise(self._name) and (numbers := self._numbers()):
            is_per_rank |= (self._name, numbers) != ("pow", [2])  # as nearly every penalty has
        is_per_rank |= any(recipe.is_likely_per_rank for recipe in earlier)
        if not result.ndim and not is_per_rank and any(each.ndim for each in inputs):
            return
        func, arguments = self._func, self._arguments

        def compute(wholes: list[torch.Tensor]) -> torch.Tensor:
            stand_ins = dict(zip(map(id, inputs), wholes, strict=True))
            args, kwargs = map_tensors(lambda t: stand_ins.get(id(t), t), arguments)
            return pick(func(*args, **kwargs))

        change_origin(result, recipe=Recipe(inputs, compute, is_per_rank or not result.ndim))

    def _may_gather(self) -> bool:
        params = self._params.values()
        is_ours = all(map(is_on_our_mesh, self._dtensors))
        return is_ours and all(map(reads.is_data_parallel_only, params))

    def _param_for(self, tensor: torch.Tensor) -> HSDPParamV2:
        return self._params.get(id(tensor)) or next(iter(self._params.values()))

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, DTensor) or not is_on_our_mesh(tensor):
            return tensor
        return reads.whole_of(tensor, self._param_for(tensor), self._plain)

    def _write(self) -> Any:
        """Do an in-place operation, so that the whole tensor would have changed alike."""
        target = self._targets[0]
        if len(self._targets) > 1 or self._name.startswith(("_foreach_", "_fused_", "_amp_")):
            return self._write_plainly()
        if not isinstance(target, DTensor):
            return self._write_to_plain(target)
        name, param, local = self._name, self._param_for(target), dtensor.local_tensor(target)
        if operators.changes_only_shape(name):
            return self._reshape_in_place(target)
        is_element_wise, is_random = routes.is_element_wise(name), name in _RANDOM_WRITES
        is_local = is_element_wise or is_random or name in _BY_POSITION
        is_by_position = name in _BY_POSITION or (is_random and local.is_cpu)
        has_graph = autograd.needs_graph(self._tensors)
        if _is_partial(target) and not (has_graph or self._keeps_partial(target)):
            whole = reads.gather(target, param).to(local.device)
            patches.set_wrapper_data(target, dtensor.as_replica(whole, target.device_mesh))
        with writes.reaching_the_gathered(target, param):
            if view_behind(target) or (is_by_position and _is_sharded(target)):
                self._write_as_whole(target, param, reads_other_parts=not is_local)
            elif is_element_wise and any(_is_whole(t, target) for t in self._tensors):
                self._with(lambda t: _as_operand(t, target) if _is_whole(t, target) else t)
            elif any(each.ndim for each in self._plain):
                self._write_as_whole(target, param, reads_other_parts=not is_local)
            elif autograd.needs_graph(self._plain):  # DTensor would take a loss for a constant
                return self._out_of_place(target)
            elif has_graph:
                return self._write_with_graph(target)
            elif is_element_wise or is_random:
                return self._with()
            else:
                self._write_as_whole(target, param, reads_other_parts=True)
        return None if name == "__setitem__" else target

    def _keeps_partial(self, target: DTensor) -> bool:
        """Whether each rank can do this write to its own term of a sum, or of a norm."""
        name = self._name.strip("_").removeprefix("i")
        if name in ("add", "sub") and len(self._dtensors) == 2:
            is_sum = all(each in (Partial(), Replicate()) for each in target.placements)
            return is_sum and self._dtensors[1].placements == target.placements
        return name in ("mul", "div", "zero") and len(self._dtensors) == 1

    def _reshape_in_place(self, target: DTensor) -> DTensor:
        """Run such as `t_`, which `orthogonal_` needs, by giving `target` the view's place."""
        view = getattr(torch.Tensor, name := self._name.removesuffix("_"), None)
        if view is None or name == "resize" or param_of(target) or target.requires_grad:
            raise RuntimeError(
                f"{self._name} cannot change the shape of {self._param_for(target).name}, or of "
                "what was computed from it. Call it on the result of full_tensor()."
            )
        before = derived(target.detach(), target)
        change_origin(before, is_apart=False, view=view_behind(target))
        result = Operation(view, name, (before, *self._arguments[0][1:]), self._arguments[1]).run()
        patches.set_wrapper_data(target, result)
        change_origin(target, is_apart=False, view=view_behind(result))
        return target

    def _write_with_graph(self, target: DTensor) -> Any:
        """Leave it to DTensor. As in `penalty += term`, the recipe follows where it can."""
        recipe = None
        if self._name in _ARITHMETIC and param_of(target) is None:
            name = self._name.strip("_").removeprefix("i")
            before = Operation(torch.Tensor.clone, "clone", (target,), {}).run()
            change_origin(before, recipe=recipe_of(target))
            arguments = map_tensors(lambda t: before if t is target else t, self._arguments)
            recipe = recipe_of(Operation(getattr(torch.Tensor, name), name, *arguments).run())
        result = self._with()
        change_origin(target, recipe=recipe)
        return result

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
            or not routes.is_element_wise(self._name)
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


def _item_of(call: Callable[[torch.Tensor], Any], index: int | None, tensor: torch.Tensor) -> Any:
    return call(tensor) if index is None else call(tensor)[index]


def _is_partial(tensor: DTensor) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def _is_sharded(tensor: DTensor) -> bool:
    return not (reads.is_replicated(tensor) or _is_partial(tensor))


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
