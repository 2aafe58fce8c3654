"""Allocates all that offloaded groups keep on the host, together, so that little is wasted."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from hyper_parallel.device.pinned import HostLoan, HostRun, allocate_host
from hyper_parallel.sharding.group.param_group import HSDPParamGroup
from hyper_parallel.sharding.params.flat import Flat

Buffers = Sequence[Sequence[HostRun]]
Request = tuple[list[list[int]], Callable[[Buffers], None]]


def _pin_shards(group: HSDPParamGroup, buffers: Buffers) -> None:
    group.detach_from_shards()
    group.shards.pin(buffers)


def _set_cast_copy(group: HSDPParamGroup, buffers: Buffers) -> None:
    group.host.set_cast_copy(Flat.on_host(group.layout, buffers[0], group.dtypes.compute))


def _set_gradients(gradients: HostLoan, buffers: Buffers) -> None:
    gradients.runs = buffers[0]


def _requests(group: HSDPParamGroup, pin: bool, for_training: bool) -> Iterable[Request]:
    """What a group still lacks on the host: the sizes, and a function that takes the memory."""
    if pin and not group.shards.pinned:
        yield group.shards.pinned_pieces(), functools.partial(_pin_shards, group)
    if not for_training:
        return
    if group.casts_on_host and group.host.cast_copy is None:
        pieces = group.layout.piece_bytes(group.dtypes.compute.itemsize)
        yield [pieces], functools.partial(_set_cast_copy, group)
    plan = group.gradient_plan() if torch.is_grad_enabled() else None
    loan = group.gradients.host_loan
    if plan is not None and loan is not None and loan.runs is None:
        yield [list(loan.pieces)], functools.partial(_set_gradients, loan)


def pin_for_alias(group: HSDPParamGroup) -> None:
    """Pin offloaded shards now, or the first forward would move them from under an alias."""
    scheduler: Any = group.listener
    is_due = group.is_offloaded and group.params[0].policy.pin_memory and not group.shards.pinned
    if is_due and group.shards.flat is not None and not scheduler.orders:
        place_on_host(scheduler.groups(), for_training=False)


def place_on_host(groups: Iterable[HSDPParamGroup], *, for_training: bool) -> None:
    """Pin offloaded groups' shards. With `for_training`, add room for casts and gradients."""
    offloaded = [g for g in dict.fromkeys(groups) if g.is_offloaded and g.shards.flat is not None]
    for pin in (True, False):
        chosen = [group for group in offloaded if group.params[0].policy.pin_memory == pin]
        requests = [each for group in chosen for each in _requests(group, pin, for_training)]
        wanted = [pieces for buffers, _ in requests for pieces in buffers]
        granted = iter(allocate_host(wanted, pin=pin))
        with torch.inference_mode(False), torch.no_grad():
            for buffers, receive in requests:
                receive([next(granted) for _ in buffers])
