"""Finds the modules of a model that should be units."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed import fsdp

from hyper_parallel.torch_internals.modules import without_wrappers


@dataclass(frozen=True)
class UnitChoice:
    """A module that `auto_shard` would make a unit of."""

    name: str
    """The module's path in the model; empty for the root."""
    module: nn.Module
    conditional: bool


def _unwrapped(module: nn.Module) -> nn.Module:
    """What a compiling or checkpointing wrapper holds."""
    for name, child in module.named_children():
        if not without_wrappers(name):
            return _unwrapped(child)
    return module


def _class_names(module: nn.Module) -> set[str]:
    return {each.__name__ for each in type(_unwrapped(module)).__mro__}


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _holders(module: nn.Module) -> list[nn.Module]:
    """The children that have parameters in or beneath them."""
    return [child for child in module.children() if next(child.parameters(), None) is not None]


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    """The module itself or, since nothing calls a container, what it contains."""
    if _has_forward(module):
        return [module]
    return [part for child in _holders(module) for part in _callable_parts(child)]


def _of_classes(module: nn.Module, names: Collection[str]) -> Iterator[tuple[nn.Module, bool]]:
    """The outermost modules of these classes, each with whether it is in a list."""
    for child in _holders(module):
        if _has_forward(child) and not _class_names(child).isdisjoint(names):
            yield child, isinstance(module, nn.ModuleList | nn.Sequential)
        else:
            yield from _of_classes(child, names)


def _repeated(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Those whose class occurs more than once among them."""
    kinds = {module: type(_unwrapped(module)).__name__ for module in modules}
    counts = Counter(kinds.values())
    return {module for module, kind in kinds.items() if counts[kind] > 1}


def _declared_blocks(module: nn.Module) -> list[nn.Module]:
    """The blocks that a transformers model names in `_no_split_modules`.

    It also names one-off embeddings and heads. Parents often read those weights, so they are left
    out.
    """
    names = getattr(module, "_no_split_modules", None)
    found = dict(_of_classes(_unwrapped(module), names)) if names else {}
    repeated = _repeated(found)
    return [block for block, listed in found.items() if listed or block in repeated]


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The repeated blocks beneath `module`.

    It never looks inside a block: a list in there may be experts, which ranks run unequally.
    """
    if declared := _declared_blocks(module):
        return declared
    children = _holders(module)
    if isinstance(module, nn.ModuleList):
        return [
            block
            for child in children
            for part in _callable_parts(child)
            for block in _declared_blocks(part) or [part]
        ]
    repeated = _repeated(children) if isinstance(module, nn.Sequential) else ()
    return [
        block
        for child in children
        for block in (_declared_blocks(child) or [child] if child in repeated else _blocks(child))
    ]


def _conditional_modules(given: Any, names: dict[nn.Module, str]) -> set[nn.Module]:
    if isinstance(given, str) or not isinstance(given, nn.Module | Iterable):
        raise TypeError(f"conditional must be a list of the model's modules, not {given!r}.")
    found: set[nn.Module] = set()
    for module in [given] if isinstance(given, nn.Module) else given:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"conditional must hold modules, not {module!r}. To go from a name to its "
                "module, use model.get_submodule(name)."
            )
        if not names.get(module):
            raise ValueError(
                f"conditional lists a {type(module).__name__} that is not inside the model. "
                "List the submodules that some ranks may skip."
            )
        parts = _callable_parts(module)
        if any(isinstance(part, fsdp.FSDPModule) for part in parts):
            raise ValueError(
                f"conditional lists {names[module]}, which is already sharded. Pass "
                "conditional=True to the fully_shard call for it, or leave it to auto_shard."
            )
        found.update(parts)
    return found


def find_units(model: nn.Module, conditional: Iterable[nn.Module] = ()) -> list[UnitChoice]:
    """The units that `auto_shard` would make: inner ones first, the root last.

    Changes nothing, and needs no process group.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"auto_shard takes a module, not a {type(model).__name__}.")
    names = {module: name for name, module in model.named_modules()}
    optional = _conditional_modules(conditional, names)
    blocks = set(_blocks(model))
    units: dict[nn.Module, UnitChoice] = {}

    def visit(module: nn.Module, carried: bool) -> None:
        if isinstance(module, fsdp.FSDPModule) or module in units:
            return
        # A conditional unit is gathered whole, so blocks inside it would only add launches.
        carried = carried or module in optional
        for child in module.children():
            visit(child, carried)
        if module in optional or (module in blocks and not carried):
            units[module] = UnitChoice(names[module], module, module in optional)

    for child in model.children():
        visit(child, False)
    return [*units.values(), UnitChoice("", model, False)]
