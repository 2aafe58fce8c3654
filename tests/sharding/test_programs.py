"""Generated programs, each compared with the plain model. `HP_EXAMPLES` says how many."""

import os

import torch.distributed as dist

from tests.ranks import given_on_ranks, on_ranks
from tests.sharding import programs
from tests.support.oracle import mesh_of
from tests.support.record import no_races

EXAMPLES = int(os.environ.get("HP_EXAMPLES", "60"))
TIMEOUT = 120 + EXAMPLES


def run_examples(device, shape):
    mesh, finished = mesh_of(device, shape), []

    @given_on_ranks(program=programs.PROGRAMS, max_examples=EXAMPLES)
    def check(program):
        with no_races(device):
            finished.append(programs.run(program, mesh))

    check()
    assert sum(finished) > 0.8 * EXAMPLES
    if dist.get_rank() == 0:
        print(f"{sum(finished)} of {len(finished)} programs ran to their end on {device} {shape}")


@on_ranks(2, devices=("cpu", "sim"), timeout=TIMEOUT)
def test_sharded(device):
    run_examples(device, (2,))


@on_ranks(4, timeout=TIMEOUT)
def test_hybrid(device):
    run_examples(device, (2, 2))
