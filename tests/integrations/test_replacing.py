"""`replace_fsdp2` and `hyper-parallel run`."""

import functools
import gc
import importlib
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable import replicate, replicate_with_fsdp

import hyper_parallel as hp
from tests.integrations.switching import switch
from tests.ranks import on_ranks
from tests.sharding.interop import fsdp2_script
from tests.support.oracle import Net, Twins, mesh_of, whole

ROOT = Path(__file__).parents[2]
NOTHING = "hyper_parallel sharded nothing"
IMPORT_PATHS = [
    *("torch.distributed.fsdp", "torch.distributed.fsdp._fully_shard"),
    *("torch.distributed.fsdp._fully_shard._fully_shard", "torch.distributed._composable"),
    *("torch.distributed._composable.fsdp", "torch.distributed._composable.fsdp.fully_shard"),
]


@on_ranks(2)
def test_an_unedited_script_gives_the_same_numbers(tmp_path, monkeypatch):
    expected = fsdp2_script.main(tmp_path / "torch", (2,))
    switch()
    built, build = [], fsdp2_script.build
    monkeypatch.setattr(fsdp2_script, "build", lambda *a: built.append(build(*a)) or built[-1])
    got = fsdp2_script.main(tmp_path / "ours", (2,))
    assert [isinstance(model, hp.HSDPModule) for model, _ in built] == [True, True]
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-4)


@on_ranks(2)
def test_every_reference_to_torchs_functions_leads_to_ours():
    def by_default(module, shard=fsdp.fully_shard):
        return shard(module)

    earlier = [by_default, functools.partial(fsdp.fully_shard, reshard_after_forward=False)]
    records = []
    logging.getLogger("hyper_parallel").addFilter(records.append)
    hp.replace_fsdp2()
    hp.replace_fsdp2()

    modules = map(importlib.import_module, IMPORT_PATHS)
    later = [module.fully_shard for module in modules if hasattr(module, "fully_shard")]
    models = [shard(nn.Linear(3, 3)) for shard in (*earlier, *later)]
    assert len(models) >= 7 and all(isinstance(model, hp.HSDPModule) for model in models)
    fsdp.share_comm_ctx(models)
    assert len({hp.get_hsdp_state(model).scheduler for model in models}) == 1
    from torch.distributed.fsdp._fully_shard._fsdp_state import _get_module_fsdp_state

    assert _get_module_fsdp_state(nn.Linear(3, 3)) is None
    assert _get_module_fsdp_state(models[0]) is models[0]._get_fsdp_state()
    twins = Twins()
    fsdp.fully_shard(twins.model.blocks[0], mesh=mesh_of("cpu"))
    fsdp.fully_shard(module=twins.model, mesh=mesh_of("cpu"))
    assert not records
    twins.train(steps=2)
    said = "sharded Net in place of FSDP2. Units: 2. Mesh (replicas x shards): 1 x 2 cpu."
    assert [said in each.getMessage() for each in records] == [True] * (dist.get_rank() == 0)
    with pytest.raises(ValueError, match="already sharded"):
        fsdp.fully_shard(twins.model)


@on_ranks(1)
def test_it_refuses_to_start_beside_a_model_of_fsdp2s():
    gc.disable()
    model = fsdp.fully_shard(Net())
    with pytest.raises(RuntimeError, match="FSDP2 has already sharded a Net"):
        hp.replace_fsdp2()
    assert not isinstance(fsdp.fully_shard(Net()), hp.HSDPModule)
    del model
    hp.replace_fsdp2()
    assert isinstance(fsdp.fully_shard(Net()), hp.HSDPModule)


def python(folder, *arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )


INSPECTING = """
import json, sys
main, options = sys.modules["__main__"], [sys.stdout.write_through, sys.flags.optimize]
seen = [sys.argv, sys.path, __name__, __file__, getattr(main.__spec__, "name", None), options]
print(json.dumps([*seen, "torch" in sys.modules, sys.modules["sitecustomize"].WHOSE]))
if "fail" in sys.argv:
    raise KeyError("its own")
sys.exit(7)
"""


@pytest.mark.parametrize(
    "command",
    [["my job/train.py", "-m", "--help", "--", "--ver", "a b", ""], ["-m", "train", "fail", "-h"]],
    ids=["script", "module"],
)
def test_the_script_finds_everything_as_python_leaves_it(tmp_path, command):
    for folder in (tmp_path, tmp_path / "my job"):
        folder.mkdir(exist_ok=True)
        (folder / "train.py").write_text(INSPECTING)
    (tmp_path / "sitecustomize.py").write_text("WHOSE = 'the user'")
    path = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)])}
    want = python(tmp_path, "-u", "-O", *command, **path)
    got = python(tmp_path, "-u", "-Om", "hyper_parallel", "run", *command, **path)
    assert json.loads(got.stdout) == json.loads(want.stdout)
    assert got.returncode == want.returncode == (1 if "fail" in command else 7)
    if "fail" in command:
        assert got.stderr == want.stderr
    else:
        assert got.stderr.startswith(NOTHING) and got.stderr.count("\n") == 1
    other = python(tmp_path, "-m", "hyper_parallel", "run", *command, RANK="1", **path)
    assert other.stderr == want.stderr


def test_ranks_that_the_script_starts_are_switched_too(tmp_path):
    (tmp_path / "rank.py").write_text(
        "import torch, hyper_parallel as hp\n"
        "from torch.distributed.fsdp import fully_shard\n"
        "print(isinstance(fully_shard(torch.nn.Linear(2, 2)), hp.HSDPModule))\n"
    )
    (tmp_path / "launch.py").write_text(
        "import subprocess, sys, hyper_parallel\n"
        "hyper_parallel.replace_fsdp2()\n"
        "sys.exit(subprocess.call([sys.executable, 'rank.py']))\n"
    )
    result = python(tmp_path, "-m", "hyper_parallel", "run", "launch.py")
    assert result.stdout == "True\n" and NOTHING not in result.stderr, result.stderr


def test_only_the_launched_process_says_that_nothing_was_sharded(tmp_path):
    (script := tmp_path / "launch.py").write_text(
        "import os, subprocess, sys\n"
        "if not sys.argv[1:]:\n"
        "    os.execv(sys.executable, [sys.executable, *sys.argv, 'again'])\n"
        "subprocess.call([sys.executable, '-c', ''])\n"
        "if os.fork():\n"
        "    os.wait()\n"
        "    print('the end', file=sys.stderr)\n"
    )
    result = python(tmp_path, "-m", "hyper_parallel", "run", script, TMPDIR=str(tmp_path))
    assert result.stderr.startswith(f"the end\n{NOTHING}") and result.stderr.count(NOTHING) == 1
    assert list(tmp_path.iterdir()) == [script]


@pytest.mark.parametrize("command", [["missing.py"], ["-m", "missing"]], ids=["script", "module"])
def test_a_missing_script_gets_pythons_error_alone(tmp_path, command):
    result = python(tmp_path, "-m", "hyper_parallel", "run", *command)
    assert result.stderr == python(tmp_path, *command).stderr


@pytest.mark.parametrize(
    ("form", "seen"),
    [
        ("-u -m hyper_parallel --local-rank=0 run train.py x", "['--local-rank=0', 'x'] 0"),
        ("-mhyper_parallel --local_rank=1 run --memory 1GB -mtrain", "['--local_rank=1'] 0"),
        ("-Omhyper_parallel run -mtrain -mx --epochs 3", "['-mx', '--epochs', '3'] 1"),
        ("-O -Wm -mhyper_parallel run -m -- train", "[] 1"),
    ],
)
def test_launch_forms_that_python_takes(tmp_path, form, seen):
    (tmp_path / "train.py").write_text("import sys; print(sys.argv[1:], sys.flags.optimize)")
    result = python(tmp_path, *form.split())
    assert result.stdout.strip() == seen, result.stderr


def test_run_refuses_what_would_stay_on_fsdp2(tmp_path):
    (script := tmp_path / "train.py").write_text("print('ran')")
    assert "needs a script" in python(ROOT, "-m", "hyper_parallel", "run").stderr
    refused = python(ROOT, "-E", "-m", "hyper_parallel", "run", script)
    assert (refused.returncode, refused.stdout) == (1, "") and "Drop that option" in refused.stderr
    assert python(ROOT, "-m", "hyper_parallel", "run", script).stdout == "ran\n"
    missing = python(ROOT, "-m", "hyper_parallel", "run", "trian.py")
    assert missing.returncode == 2 and "trian.py" in missing.stderr


@on_ranks(2)
def test_torchs_replicate_around_sharded_blocks_leaves_them_alone():
    mesh = mesh_of("cpu")
    for around in replicate, lambda model: replicate_with_fsdp.replicate(model, mesh=mesh):
        twins = Twins()
        for block in twins.model.blocks:
            hp.fully_shard(block, mesh)
        around(twins.model)
        twins.backward()
        for name, got, want in twins.pairs():
            torch.testing.assert_close(whole(got.grad), want.grad, msg=name)
