"""A sample of the suite on gloo alone, which is what a job across hosts gets.

`HYPER_PARALLEL_SHARED_MEMORY=0 scripts/test` runs all of it so.
"""

import torch.distributed as dist

from hyper_parallel.comm.groups import state_of
from tests.ranks import on_ranks
from tests.sharding import test_generated, test_programs
from tests.sharding.runtime import test_interrupts, test_rank_order
from tests.support.oracle import mesh_of, use_transport


@on_ranks(3)
def test_generated_models(monkeypatch):
    use_transport("gloo")
    monkeypatch.setattr(test_generated, "EXAMPLES", 12)
    test_generated.run_examples("cpu", [(3,)], monkeypatch)
    assert state_of(dist.group.WORLD).shares_no_memory


@on_ranks(4)
def test_generated_programs(monkeypatch):
    use_transport("gloo")
    monkeypatch.setattr(test_programs, "EXAMPLES", 12)
    test_programs.run_examples("cpu", (2, 2))


@on_ranks(2, isolated=True)
def test_interrupted_steps(monkeypatch):
    use_transport("gloo")
    monkeypatch.setattr(test_interrupts, "EVERY", 37)
    test_interrupts.sweep(mesh_of("cpu"))


@on_ranks(3, isolated=True)
def test_a_rank_that_departs():
    use_transport("gloo")
    test_rank_order.test_a_rank_that_departs_later_takes_all_with_it.body("cpu", (3,))
