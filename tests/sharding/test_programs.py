"""Generated programs, each compared with the plain model. `HP_EXAMPLES` says how many."""

import os

import torch.distributed as dist

from tests.ranks import ALL_DEVICES, given_on_ranks, on_ranks
from tests.sharding import programs
from tests.support.late_worker import LateWorker
from tests.support.oracle import mesh_of
from tests.support.record import no_races
from tests.support.sampling import IS_QUICK

EXAMPLES = int(os.environ.get("HP_EXAMPLES", "20" if IS_QUICK else "40"))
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


@on_ranks(2, devices=ALL_DEVICES, timeout=TIMEOUT)
def test_sharded(device, monkeypatch):
    LateWorker(monkeypatch)
    run_examples(device, (2,))


@on_ranks(4, timeout=TIMEOUT)
def test_hybrid(device):
    run_examples(device, (2, 2))


RARE_PROGRAMS = [
    (None, ("start", "first rank hooks", 1), ("start", "hook", 1)),
    (None, ("start", "first rank hooks", 7), ("before 1", "read for loss", 5)),
    (None, ("backward before 0", "freeze", 3)),
    (None, ("inside 0", "caught failure", 7), ("inside 0", "penalty", 15)),
    (False, ("before 0", "evaluate block", 17), ("before 0", "penalty", 9)),
    (None, ("before 0", "penalty", 3), ("inside 1", "freeze", 19)),
    (False, ("after forward", "scale data", 12), ("after forward", "uneven validation", 9)),
    (True, ("inside 0", "freeze", 2), ("before head", "first rank looks", 9)),
    (False, ("before head", "penalty", 22), ("backward before head", "unshard", 23)),
    (False, ("before 1", "scale", 5), ("start", "extra block", 3)),
    (False, ("start", "extra block", 5), ("inside 0", "scale data", 4)),
    (True, ("start", "extra block", 1), ("start", "load", 19)),
    (None, ("start", "penalty", 0), ("backward before 1", "follow", 12)),
    (None, ("start", "penalty", 0), ("backward before 1", "scale data", 0)),
    (False, ("before 1", "penalty", 13), ("inside 1", "unshard", 12)),
    (False, ("after forward", "uneven validation", 15), ("backward inside 1", "set row", 20)),
]


@on_ranks(2)
def test_programs_that_few_draws_reach():
    for reshard, *events in RARE_PROGRAMS:
        program = programs.Program(reshard, False, None, "none", [events, events])
        assert programs.run(program, mesh_of("cpu"))
