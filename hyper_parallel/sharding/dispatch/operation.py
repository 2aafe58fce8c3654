"""One operation on a shard, or on what came from one: who does it, DTensor or whole tensors."""

import functools
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate

from hyper_parallel.sharding.dispatch import reads, routes, writes
from hyper_parallel.sharding.dispatch.routes import names
from hyper_parallel.sharding.group.param_group import group_of
from hyper_parallel.sharding.params.containers import collect_tensors, map_tensors
from hyper_parallel.sharding.params.origin import (
    Recipe,
    change_origin,
    derived,
    first_base,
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
from hyper_parallel.torch_internals.dtensor import is_partial, is_replicated, local_tensor
from hyper_parallel.torch_internals.tensors import base_of, no_torch_function, version_of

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
_NUMBERS = names("item tolist __float__ __int__ __bool__ __index__ __complex__ is_nonzero")
_ARITHMETIC = names("add_ sub_ mul_ div_ __iadd__ __isub__ __imul__ __idiv__")
_IN_PLACE = re.compile(
    r".*[^_]_|__(setitem|i(add|sub|mul|(true|floor)?div|mod|pow|and|x?or|[lr]shift))__"
)


class Operation:
    """One call with a watched tensor among its arguments."""

    def __init__(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        self._func, self._name, self._arguments = func, name, (args, kwargs)
        self._tensors = collect_tensors(self._arguments, [])
        self._plain = [each for each in self._tensors if not isinstance(each, DTensor)]
        self._dtensors = [each for each in self._tensors if isinstance(each, DTensor)]
        self._numbers = [n for n in (*args, *kwargs.values()) if isinstance(n, int | float)]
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

    def _again(self, *olds: torch.Tensor, index: int | None = None) -> Callable[..., Any]:
        """This call, as a function of tensors to put in place of `olds`. It holds no parameter."""
        return functools.partial(_call, self._func, self._arguments, list(map(id, olds)), index)

    def run(self) -> Any:
        """Make the call so that it acts on the whole tensors, and return its result."""
        if not self._params:
            return self._without_parameter()
        if any(successor_or_self(each) is not each for each in self._tensors):
            current = map_tensors(successor_or_self, self._arguments)
            return Operation(self._func, self._name, *current).run()
        groups = {param: group for param in self._params.values() if (group := group_of(param))}
        for param, group in groups.items():
            group.sync_requires_grad(param)
            group.keep_edits_of(param)
        for each in self._dtensors:
            if not any(each is target for target in self._targets):
                writes.refresh(each)
        routes.check_mesh_order(self._name, self._dtensors)
        result = self._route()
        nodes = (each.grad_fn for each in collect_tensors(result, []))
        if torch.is_grad_enabled() and (node := next(filter(None, nodes), None)):
            node.register_prehook(functools.partial(_keep_edits, list(map(weakref.ref, groups))))
            for group in groups.values():
                group.gradients.is_read_outside = True
        return result

    def _without_parameter(self) -> Any:
        """Leave what was loaded, or has outlived its model, to DTensor, but for its numbers."""
        if self._name in _NUMBERS:
            return reads.number(self._func, self._dtensors[0], None)
        result, source = self._with(), next(filter(is_watched, self._tensors), None)
        for each in collect_tensors(result, []):
            if not any(each is operand for operand in self._tensors):
                derived(each, source)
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
        param, local = self._params[id(first)], local_tensor(first)
        has_graph = autograd.needs_graph(self._dtensors)
        if name in _NUMBERS:
            return reads.number(self._func, first, param)
        if self._arguments[1].get("max_norm") is not None:  # an embedding's hidden write
            raise RuntimeError(
                f"{name} with max_norm would change a gathered copy of {param.name}, and not its "
                "shard. Call the module that holds it, or renorm_ the weight yourself."
            )
        is_alone = len(self._arguments[0]) + len(self._arguments[1]) == 1
        if name in ("any", "all") and is_alone and _is_sharded(first):
            return derived(reads.truth(self._func, first, param), first)
        if name in _RANDOM_RESULTS and local.is_cpu and _is_sharded(first):
            if not (has_graph and name == "dropout"):
                return derived(writes.draw_as_whole(first, self._again(first)), first)
        elif first.requires_grad and autograd.in_custom_code() and self._may_gather():
            if name == "contiguous":
                return reads.whole_of(first, param, [])
            if name in routes.FACTORIES:  # to collect this rank's own gradient for the whole
                whole = local.new_empty((), device=param.mesh_info.device).expand(first.shape)
                return self._again(first)(whole)
        if name in ("backward", "grad"):
            is_per_rank = name == "backward" and recipe_of(first) and self._may_gather()
            return self._again(first)(self._whole(first)) if is_per_rank else self._with()
        meets_values = any(each.ndim for each in self._plain) or autograd.needs_graph(self._plain)
        if meets_values and name not in routes.SHAPE_OR_TYPE_ONLY:
            return self._with(self._whole if self._may_gather() else None)
        if self._needs_wholes(first, has_graph):
            return self._as_replicas(first, has_graph)
        return self._derived(self._with(), first)

    def _needs_wholes(self, first: DTensor, has_graph: bool) -> bool:
        """Whether DTensor would fail, be wrong, or communicate as a rank's own number says."""
        if self._name in routes.SHAPE_OR_TYPE_ONLY and self._tensors[0] is not first:
            return False
        if not self._may_gather():
            is_allowed = self._name in routes.EVEN_IF_MODEL_PARALLEL and is_on_our_mesh(first)
            if has_graph or not is_allowed:
                return False
        elif has_graph and not is_replicated(first):
            is_norm = any(p.is_partial() and type(p) is not Partial for p in first.placements)
            if self._name in routes.INDEXING or (is_norm and self._numbers):
                return True
        if not has_graph and routes.may_lose_nans(self._name, self._dtensors):
            return True
        return not routes.dtensor_is_right(self._func, self._name, *self._arguments, self._dtensors)

    def _as_replicas(self, first: DTensor, has_graph: bool) -> Any:
        """Call it on whole tensors, and return its results as replicated DTensors."""

        def replica(whole: Any, index: int | None = None) -> Any:
            if not isinstance(whole, torch.Tensor) or whole.layout is not torch.strided:
                return whole
            is_view = share_memory(whole, wholes[id(first)])
            take = self._again(first, index=index) if is_view else None
            made = derived(dtensor.as_replica(whole, first.device_mesh), first, take)
            if whole.requires_grad:
                change_origin(made, recipe=Recipe([], lambda: whole, True))
            return made

        wholes = {
            key: self._whole(each) if has_graph else reads.gather(each, self._param_for(each))
            for key, each in {id(each): each for each in self._dtensors}.items()
        }
        result = self._with(lambda t: wholes.get(id(t), t))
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

    def _derived(self, result: Any, first: torch.Tensor) -> Any:
        """Mark the DTensors in `result` as computed from `first`, and return it."""
        is_many = isinstance(result, list | tuple)
        is_paired = is_many and len(result) == len(self._tensors)
        for index, each in enumerate(result) if is_many else [(None, result)]:
            if type(each) is DTensor:
                is_view = base_of(each) is not None or (not is_many and share_memory(each, first))
                source = self._tensors[index or 0] if is_paired else first
                derived(each, source, self._again(first, index=index) if is_view else None)
                if each.grad_fn is not None and not (is_many and len(self._params) > 1):
                    self._keep_recipe(each, index)
        return result

    def _keep_recipe(self, result: DTensor, index: int | None) -> None:
        """Note how a result with a graph was computed. See Note [Reading outside a unit]."""
        inputs: list[torch.Tensor] = list(self._dtensors)
        is_per_rank = bool(self._plain) or self._name in routes.INDEXING
        if routes.is_element_wise(self._name) and self._numbers:
            is_per_rank |= (self._name, self._numbers) != ("pow", [2])  # as most penalties have
        is_per_rank |= any(each.is_likely_per_rank for each in map(recipe_of, inputs) if each)
        is_per_rank |= inputs[0].shape[:1] == (1,)  # DTensor's backward would gather a lone row
        if result.ndim or is_per_rank or not any(each.ndim for each in inputs):
            compute = self._again(*inputs, index=index)
            change_origin(result, recipe=Recipe(inputs, compute, is_per_rank or not result.ndim))

    def _may_gather(self) -> bool:
        is_sliced = any(param.sharding_spec.is_model_parallel for param in self._params.values())
        return not is_sliced and all(map(is_on_our_mesh, self._dtensors))

    def _param_for(self, tensor: torch.Tensor) -> HSDPParamV2:
        return self._params.get(id(tensor)) or next(iter(self._params.values()))

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, DTensor) or not is_on_our_mesh(tensor):
            return tensor
        return reads.whole_of(tensor, self._param_for(tensor), self._plain)

    def _write(self) -> Any:
        """Do an in-place operation, so that the whole tensor would have changed alike."""
        target, write = self._targets[0], self._with
        if len(self._targets) == 1 and not self._name.startswith(("_foreach_", "_fused_", "_amp_")):
            if routes.is_element_wise(self._name) and not autograd.needs_graph(self._tensors):
                on_shards = map_tensors(lambda t: _shard_if_gathered(t, target), self._arguments)
                if on_shards is not self._arguments:
                    Operation(self._func, self._name, *on_shards).run()
                    return target
            if not isinstance(target, DTensor):
                return self._with(self._whole if self._may_gather() else None)
            if operators.changes_only_shape(self._name):
                return self._reshape_in_place(target)
            write = functools.partial(self._write_to, target)
        written: writes.Written = [
            (param, version_of(param.sharded_param))
            for each in self._targets
            if (param := self._params.get(id(each))) and share_memory(first_base(each), param.local)
        ]
        return writes.to_shards(written, write, (), {}, ())

    def _write_to(self, target: DTensor) -> Any:
        name, param = self._name, self._param_for(target)
        is_element_wise, is_random = routes.is_element_wise(name), name in _RANDOM_WRITES
        is_local = is_element_wise or is_random or name in _BY_POSITION
        is_by_position = name in _BY_POSITION or (is_random and local_tensor(target).is_cpu)
        has_graph = autograd.needs_graph(self._tensors)
        if is_partial(target) and not (has_graph or self._keeps_partial(target)):
            whole = reads.gather(target, param)
            patches.set_wrapper_data(target, dtensor.as_replica(whole, target.device_mesh))
        if not (view_behind(target) or (is_by_position and _is_sharded(target))):
            if is_element_wise and any(_is_whole(t, target) for t in self._tensors):
                self._with(lambda t: writes.laid_out_like(t, target) if _is_whole(t, target) else t)
                return target
            if not any(each.ndim for each in self._plain):
                if has_graph:
                    return self._write_with_graph(target)
                if is_element_wise or is_random:
                    return self._with()

        def operand(each: torch.Tensor) -> torch.Tensor:
            whole = reads.gather(each, param) if isinstance(each, DTensor) else each
            return whole.detach().to(local_tensor(target).device)

        self._arguments = map_tensors(lambda t: t if t is target else operand(t), self._arguments)
        writes.write_as_whole(target, param, self._again(target), reads_other_parts=not is_local)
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
        """Run such as `penalty += term`. DTensor does it, and the recipe follows where it can.

        But DTensor would take a plain loss for a constant. That is added to a whole copy, which
        stands in for `target` from then on.
        """
        recipe, is_arithmetic = None, self._name in _ARITHMETIC
        if is_arithmetic and autograd.needs_graph(self._plain):
            result = self._with(lambda t: self._whole(t).clone() if isinstance(t, DTensor) else t)
            if target.grad_fn is not None or not target.ndim:
                change_origin(target, is_apart=False, successor=result)
            return result
        if is_arithmetic and param_of(target) is None:
            name = self._name.strip("_").removeprefix("i")
            before = Operation(torch.Tensor.clone, "clone", (target,), {}).run()
            change_origin(before, recipe=recipe_of(target))
            arguments = map_tensors(lambda t: before if t is target else t, self._arguments)
            recipe = recipe_of(Operation(getattr(torch.Tensor, name), name, *arguments).run())
        result = self._with()
        change_origin(target, recipe=recipe)
        return result


def _call(func: Any, arguments: Any, ids: list[int], index: int | None, *news: Any) -> Any:
    """Call `func` with `news` in place of the tensors with those `ids`. `index` picks a result."""
    stand_ins = dict(zip(ids, news, strict=True))
    args, kwargs = map_tensors(lambda t: stand_ins.get(id(t), t), arguments)
    result = func(*args, **kwargs)
    return result if index is None else result[index]


def _keep_edits(params: "list[weakref.ref[HSDPParamV2]]", gradients: Any) -> None:
    """Before a node that may have saved these shards, give them their gathered forms' changes."""
    with no_torch_function(), torch.no_grad():
        for param in filter(None, (reference() for reference in params)):
            if (group := group_of(param)) is not None:
                group.keep_edits_of(param)


def _is_sharded(tensor: DTensor) -> bool:
    return not (is_replicated(tensor) or is_partial(tensor))


def _is_whole(operand: torch.Tensor, target: DTensor) -> bool:
    """Whether each rank has all of `operand`, so that it must be cut to meet `target`."""
    if isinstance(operand, DTensor):
        is_whole = operand.placements != target.placements and is_replicated(operand)
        return is_whole and not autograd.needs_graph([operand])
    return operand.ndim > 0


def _shard_if_gathered(tensor: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """In a write to `target`, the shard for a gathered parameter, which may lack its precision."""
    if (param := param_aliased_by(tensor)) is None:
        return tensor
    shard = param.sharded_param
    if tensor is not target:
        is_beside = (
            isinstance(target, DTensor) and local_tensor(target).device == param.local.device
        )
        return derived(shard.detach(), shard) if is_beside else tensor
    return shard if tensor is param.unsharded else derived(shard.data, shard, patches.get_data)
