"""A `KeyboardInterrupt` at any call inside the library: after `zero_grad()`, training is right.

CI samples the calls. `HP_INTERRUPT_EVERY=1` takes each one.
"""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import hyper_parallel as hp
from hyper_parallel.sharding.runtime.keeping import advice
from tests.ranks import ACCELERATORS, on_ranks
from tests.support.oracle import Net, Twins, mesh_of, sgd, squares
from tests.support.sampling import thinned

EVERY = int(os.environ.get("HP_INTERRUPT_EVERY", "83"))
PACKAGE = str(Path(hp.__file__).parent) + os.sep
GENERATOR = 0x20


class Interrupter:
    """Counts the calls of the library's functions, and raises at one of them."""

    def __init__(self, at=None):
        self.at, self.count, self.where = at, 0, None

    def __call__(self, frame, event, argument):
        code = frame.f_code
        if code.co_name == "_await_verdict":  # which the last rank to arrive does not call
            return
        # Python swallows what a finalizer raises, or a generator that it is closing.
        if code.co_filename.startswith(PACKAGE) and not (
            code.co_flags & GENERATOR or self._in_finalizer(frame)
        ):
            self.count += 1
            if self.count == self.at:
                self.where = f"{code.co_filename.removeprefix(PACKAGE)}: {code.co_name}"
                raise KeyboardInterrupt

    @staticmethod
    def _in_finalizer(frame):
        while frame is not None and frame.f_code.co_name != "__del__":
            frame = frame.f_back
        return frame is not None


def micro_batches(twins, accumulation):
    switches = {
        "no sync": twins.model.set_requires_gradient_sync,
        "no all-reduce": twins.model.set_requires_all_reduce,
    }
    return switches.get(accumulation, lambda is_last: None), 1 + (accumulation in switches)


def interrupted_step(twins, accumulation, interrupter):
    """The optimizer has a learning rate of 0 meanwhile, so it may be stopped anywhere too."""
    switch, count = micro_batches(twins, accumulation)
    optimizer = twins.idle_optimizer
    earlier = sys.gettrace()
    try:
        sys.settrace(interrupter)
        for micro in range(count):
            switch(micro == count - 1)
            squares(twins.model, 9, twins.rank).backward()
        optimizer.step()
        optimizer.zero_grad()
    except KeyboardInterrupt:
        assert interrupter.where is not None
    finally:
        sys.settrace(earlier)
    optimizer.zero_grad()


@mock.patch.object(advice, "FIRST_FORWARD", 0)  # which would give the first rank more calls
def sweep(mesh, accumulation=None, **options):
    twins = Twins(lambda: Net(depth=2)).sharded(mesh, **options)
    twins.idle_optimizer = sgd(twins.model)
    twins.idle_optimizer.param_groups[0].update(lr=0.0, momentum=0.0)
    switch, count = micro_batches(twins, accumulation)
    twins.train(steps=2, micro_batches=count, before_micro_batch=switch)
    interrupted_step(twins, accumulation, Interrupter())
    interrupted_step(twins, accumulation, counter := Interrupter())
    places = set()
    for at in range(1, counter.count + 1, EVERY):
        interrupted_step(twins, accumulation, interrupter := Interrupter(at))
        places.add(interrupter.where)
        try:
            twins.train(steps=2, micro_batches=count, before_micro_batch=switch)
        except Exception as error:
            raise AssertionError(f"after call {at}, {interrupter.where}") from error
    assert len(places) > 15
    if dist.get_rank() == 0:
        print(f"{counter.count} calls, of which every {EVERY}. was interrupted")


TIMEOUT = 120 + 1200 // EVERY


@pytest.mark.parametrize("accumulation", [None, "no sync"])
@on_ranks(2, timeout=TIMEOUT, isolated=True)
def test_sharded(device, accumulation):
    sweep(mesh_of(device), accumulation)


@pytest.mark.parametrize("accumulation", [None, "no sync"])
@on_ranks(2, devices=ACCELERATORS, timeout=TIMEOUT, isolated=True)
def test_offloaded(device, accumulation):
    sweep(mesh_of(device), accumulation, offload_policy=hp.CPUOffloadPolicy())


@pytest.mark.parametrize("accumulation", thinned([None, "no all-reduce"], 1))
@on_ranks(4, timeout=TIMEOUT, isolated=True)
def test_hybrid(device, accumulation):
    sweep(mesh_of(device, (2, 2)), accumulation)
