"""Runs a test's body on several ranks.

    @pytest.mark.parametrize("bias", [False, True])
    @on_ranks(2, devices=ALL_DEVICES)
    def test_something(device, tmp_path, bias): ...

Each test gets new processes, forked from a server that has done the slow imports, so nothing that
one test does reaches the next. `HP_TEST_DEVICES=cpu,sim` narrows the devices. Under
`torchrun --nproc-per-node N -m pytest`, each process supplies one rank of every test.
`HP_TEST_SHARING=nccl` or `gloo` runs the tests that have more ranks than there are GPUs.
"""

from .decorator import ALL_DEVICES, on_ranks
from .examples import given_on_ranks

__all__ = ["ALL_DEVICES", "given_on_ranks", "on_ranks"]
