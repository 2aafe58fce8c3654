"""What the design promises its readers and maintainers."""

import gc
import inspect
import sys
import weakref
from pathlib import Path

import torch

import hyper_parallel as hp
from hyper_parallel.sharding.runtime.reduction import Launch, Reduction, Stage
from tests.ranks import on_ranks
from tests.support.oracle import Net, Twins, mesh_of, sgd, shard, squares

PACKAGE = Path(hp.__file__).parent


def test_no_folder_is_a_heap():
    folders = {file.parent for file in PACKAGE.rglob("*.py")}
    assert max(len(list(folder.glob("*.py"))) for folder in folders) <= 16


def test_everything_public_says_what_its_arguments_are():
    public = [getattr(hp, name) for name in hp.__all__]
    functions = [each for each in public if inspect.isfunction(each)]
    functions += [f for name, f in inspect.getmembers(hp.HSDPModule) if not name.startswith("_")]
    for each in *public, *functions:
        if each.__module__.startswith("hyper_parallel"):
            assert each.__doc__, each
    for function in functions:
        if function.__module__.startswith("hyper_parallel"):
            for name in inspect.signature(function).parameters.keys() - {"self"}:
                assert f"{name}:" in function.__doc__.partition("Args:")[2], (function, name)


def calls_in_a_steady_step(depth):
    model, files = shard(Net(depth=depth), mesh_of("cpu")), []
    optimizer = sgd(model)
    for step in range(3):
        files.clear()
        sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code))
        squares(model, step, 0).backward()
        optimizer.step()
        optimizer.zero_grad()
        sys.setprofile(None)
    return sum(code.co_filename.startswith(f"{PACKAGE}/sharding/") for code in files)


@on_ranks(2)
def test_a_unit_adds_a_bounded_number_of_calls_to_a_step():
    shallow, deep = map(calls_in_a_steady_step, (2, 12))
    assert 100 < (deep - shallow) / 10 < 500


@on_ranks(1)
def test_a_replaced_group_goes_without_the_garbage_collector():
    model = shard(Net(), mesh_of("cpu"))
    gc.disable()
    old = weakref.ref(hp.get_hsdp_state(model).param_groups[0])
    model.to(torch.float64)
    assert old() is None


@on_ranks(2)
def test_stages_can_be_added_to_a_reduction(monkeypatch):
    def with_two_more(self, is_unfinished, plan_stages=Reduction._plan_stages):
        stages = plan_stages(self, is_unfinished)
        deliver = stages[-1].after.pop()
        for steps in [lambda: self._output().mul_(4)], [lambda: self._output().div_(4), deliver]:
            stages.append(Stage("more", stages[0].stream, lambda: [Launch(tuple, None)], steps))
        return stages

    monkeypatch.setattr(Reduction, "_plan_stages", with_two_more)
    Twins().sharded(mesh_of("cpu")).train(steps=2)
