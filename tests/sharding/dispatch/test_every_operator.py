"""torch's OpInfo database on even, uneven and empty shards.

A seeded sample of the operators runs by default. `HP_TEST_OPERATORS=all` runs all samples of all,
and `HP_TEST_OPERATORS=all:4` four of each. Add `-s` to see the counts.
"""

import collections
import os
import random
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import hyper_parallel as hp
from hyper_parallel.comm.regions import region_of
from hyper_parallel.sharding import collect_tensors, derived, map_tensors
from hyper_parallel.torch_internals import dtensor
from tests.ranks import on_ranks
from tests.support.oracle import mesh_of

EXTENT, _, MOST_SAMPLES = os.environ.get("HP_TEST_OPERATORS", "sample:3").partition(":")


def cut(tensor, dim, weight):
    """A copy of `tensor` that is sharded on `dim`, as if computed from `weight`."""
    spec = dtensor.make_spec(weight.device_mesh, [Shard(dim)], tensor.shape, tensor.dtype)
    part = region_of(dtensor.wrap(tensor, spec)).of(tensor)
    return derived(dtensor.wrap(part.clone(memory_format=torch.contiguous_format), spec), weight)


def attempt(call, arguments):
    """Its result and then its first operand, both whole, or else its error."""
    torch.manual_seed(0)
    try:
        result = call(arguments[0], *arguments[1], **arguments[2])
        return map_tensors(
            lambda t: t.full_tensor() if isinstance(t, DTensor) else t, [result, arguments[0]]
        )
    except Exception as error:
        return error


def outcome(call, sample, weight, dim, shards_all):
    def copy_of(tensor):
        return tensor.clone(memory_format=torch.contiguous_format)

    def shard_of(tensor):
        is_wanted = tensor.ndim and (shards_all or tensor is first) and tensor.is_floating_point()
        return cut(tensor, dim % tensor.ndim, weight) if is_wanted else copy_of(tensor)

    arguments = sample.input, sample.args, sample.kwargs
    first = collect_tensors(arguments, [])[0]
    if isinstance(want := attempt(call, map_tensors(copy_of, arguments)), Exception):
        return "invalid"
    if isinstance(got := attempt(call, map_tensors(shard_of, arguments)), Exception):
        return f"refused: {got!r:.150}"
    try:
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return f"wrong: {error!r:.200}"
    return "right"


def is_dense(sample):
    tensors = collect_tensors((sample.input, sample.args, sample.kwargs), [])
    return tensors and tensors[0].ndim and all(t.layout is torch.strided for t in tensors)


@on_ranks(2, timeout=3600 if EXTENT == "all" else 120)
def test_each_operator_gives_the_whole_result_or_an_error_on_all_ranks():
    from torch.testing._internal.common_methods_invocations import op_db  # it sets global flags

    warnings.simplefilter("ignore")
    model = hp.fully_shard(nn.Linear(2, 2), mesh_of("cpu"))
    # `as_strided` reads memory that its operand does not cover, and `empty` leaves its own unset.
    operators = [
        op
        for op in op_db
        if op.supports_dtype(torch.float32, "cpu")
        and not getattr(op, "has_nondeterministic_output", False)  # which torch 2.11 lacks
        and not ("empty" in op.name or "as_strided" in op.name)
    ]
    chance, counts, faults = random.Random(0), collections.Counter(), []
    for op in operators if EXTENT == "all" else chance.sample(operators, 40):
        torch.manual_seed(0)
        samples = list(filter(is_dense, op.sample_inputs("cpu", torch.float32)))
        chance.shuffle(samples)
        cases, own = [], []
        for sample in samples[: int(MOST_SAMPLES) if MOST_SAMPLES else None]:
            for call in filter(None, (op.op, op.inplace_variant)):
                dim, shards_all = chance.choice((0, 0, -1)), chance.random() < 0.7
                length = collect_tensors((sample.input, sample.args), [])[0].shape[dim]
                counts["empty" if length < 2 else "uneven" if length % 2 else "even"] += 1
                cases.append((op.full_name, call is not op.op, dim, shards_all, sample.summary()))
                own.append(outcome(call, sample, model.weight, dim, shards_all))
        dist.all_gather_object(both := [None, None], own)
        counts["operators"] += bool(cases)
        for case, *outcomes in zip(cases, *both, strict=True):
            kinds = {each.partition(":")[0] for each in outcomes}
            counts[" and ".join(sorted(kinds))] += 1
            if len(kinds) > 1 or "wrong" in kinds:
                faults.append((case, outcomes))
            if kinds != {"right"} and kinds != {"invalid"} and dist.get_rank() == 0:
                print(case, outcomes[0], flush=True)
    print(dict(counts))
    assert not faults
    assert counts["right"] > 10 * counts["refused"]
