"""An FSDP2 script gives the same numbers with nothing changed but its imports."""

from pathlib import Path

import pytest
import torch

from tests.ranks import on_ranks
from tests.sharding.interop import fsdp2_script
from tests.support.sampling import thinned

SHARDING, STATE_DICTS = "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict"


def importing_ours(*modules):
    source = Path(fsdp2_script.__file__).read_text()
    for module in modules:
        assert source.count(f"from {module} import") == 1
        source = source.replace(f"from {module} import", "from hyper_parallel import")
    names = {"__name__": "changed_script"}
    exec(compile(source, fsdp2_script.__file__, "exec"), names)
    assert names["fully_shard"].__module__.startswith("hyper_parallel.")
    return names["main"]


@pytest.mark.parametrize("mesh_shape", thinned([(4,), (2, 2)], 1), ids=str)
@on_ranks(4, devices=("cpu", "cuda"))
def test_only_the_import_changes(device, mesh_shape, tmp_path):
    expected = fsdp2_script.main(tmp_path / "torch", mesh_shape, device)
    for modules in ([SHARDING], [SHARDING, STATE_DICTS]):
        got = importing_ours(*modules)(tmp_path / str(len(modules)), mesh_shape, device)
        torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-4)
