"""What the schemas and tags of torch's operators say of them."""

import functools
import itertools
from typing import Any

import torch

_UNTAGGED_ELEMENT_WISE = frozenset({"copy", "fill", "zero"})


@functools.cache
def _overloads(name: str) -> list[Any]:
    """Those of `aten::name` that take tensors and have no `out`."""
    packet = getattr(torch.ops.aten, name, None) if name[:2] != "__" else None
    return [
        overload
        for overload in (getattr(packet, each) for each in getattr(packet, "overloads", list)())
        if any(str(arg.type) in ("Tensor", "List[Tensor]") for arg in overload._schema.arguments)
        and not any(arg.is_out for arg in overload._schema.arguments)
    ]


@functools.cache
def is_element_wise(name: str) -> bool:
    """Whether it returns one new tensor, each element of which follows from those in its place."""
    overloads = _overloads(name)
    return name in _UNTAGGED_ELEMENT_WISE or (
        bool(overloads)
        and all(
            torch.Tag.pointwise in each.tags
            and torch.Tag.nondeterministic_seeded not in each.tags
            and [(str(r.type), r.alias_info) for r in each._schema.returns] == [("Tensor", None)]
            for each in overloads
        )
    )


@functools.cache
def returns_tensors(name: str) -> bool:
    """Whether there is an operator of this name that makes tensors from tensors."""
    return any("Tensor" in str(r.type) for each in _overloads(name) for r in each._schema.returns)


def changes_only_shape(name: str) -> bool:
    """Whether it changes in place how a tensor views its memory, as `squeeze_` does."""
    return any(torch.Tag.inplace_view in each.tags for each in _overloads(name))


def lists_written_by_fused_optimizer(name: str) -> int:
    """How many of its first arguments are lists that it changes. 0 for any other operator."""
    if not (name.startswith("_fused_") and (overloads := _overloads(name))):
        return 0

    def is_written_list(arg: Any) -> bool:
        return str(arg.type) == "List[Tensor]" and bool(arg.alias_info and arg.alias_info.is_write)

    return len(list(itertools.takewhile(is_written_list, overloads[0]._schema.arguments)))
