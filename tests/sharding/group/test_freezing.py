"""Parameters that are frozen and unfrozen at any time."""

import torch

from tests.ranks import ALL_DEVICES, on_ranks
from tests.sharding.common import OFFLOADS, accumulations
from tests.support.oracle import Twins, mesh_of, squares
from tests.support.record import logged, units


@on_ranks(4, devices=ALL_DEVICES)
def test_freezing_and_unfreezing(device):
    for way, offload in zip((2, 3), OFFLOADS, strict=True):
        twins = Twins().sharded(mesh_of(device, (2, 2)), offload_policy=offload)
        sync = accumulations(twins.model)[way]
        for step, frozen in enumerate(["", "weight", "blocks.1", "", "stem", "bias", "", ""]):
            for net in twins.model, twins.plain:
                for name, param in net.named_parameters():
                    param.requires_grad_(not frozen or frozen not in name)
            sync(step % 2 == 1)  # so some changes fall in the middle of an accumulation
            twins.backward(step=step)
            if step % 2:
                twins.step()


@on_ranks(2)
def test_frozen_parameters_are_not_sent_in_reductions():
    twins = Twins()
    twins.both(lambda net: net.blocks[1].requires_grad_(False))
    twins.sharded(mesh_of("cpu"))
    with logged() as lines:
        twins.train(steps=1)
    assert units(lines, "reduce-scatter") == ["blocks.2", "blocks.0", "Net"]


@on_ranks(2, devices=ALL_DEVICES)
def test_a_backward_uses_the_facts_of_its_own_forward(device):
    def off_for_the_reference(net, step, rank):
        loss = squares(net, step, rank)
        with torch.no_grad():
            reference = squares(net.requires_grad_(False), step + 1, rank)
        net.requires_grad_(True)
        return loss * reference

    def frozen_for_a_second_forward(net, step, rank):
        loss = squares(net, step, rank)
        net.blocks[1].requires_grad_(False)
        loss = loss + squares(net, step + 1, rank)
        net.blocks[1].requires_grad_(True)
        return loss

    def thawed_too_late(net, step, rank):
        net.blocks[0].requires_grad_(False)
        loss = squares(net, step, rank)
        net.blocks[0].requires_grad_(True)
        return loss

    for loss in off_for_the_reference, frozen_for_a_second_forward, thawed_too_late:
        for reshard in True, False:
            Twins().sharded(mesh_of(device), reshard_after_forward=reshard).train(loss)
