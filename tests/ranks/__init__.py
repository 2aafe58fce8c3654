"""Runs a test's body on several ranks.

    @pytest.mark.parametrize("bias", [False, True])
    @on_ranks(2, devices=ALL_DEVICES)
    def test_something(device, tmp_path, bias): ...

Each test gets new processes, forked from a server that has done the slow imports, so nothing that
one test does reaches the next. `HP_TEST_DEVICES=cpu,sim` narrows the devices. Under
`torchrun --nproc-per-node N -m pytest`, each process supplies one rank of every test.
`HP_TEST_SAMPLE=N` repeats only one test in N on a device after its first.
`HP_TEST_SHARING=nccl` or `gloo` runs the tests that have more ranks than there are GPUs.
Under `scripts/test-cuda` the device `cuda` is emulated, and whatever fault the emulator finds on a
rank fails the test.
"""

from .decorator import ACCELERATORS, ALL_DEVICES, EMULATED_CUDA, on_ranks
from .examples import given_on_ranks

__all__ = ["ACCELERATORS", "ALL_DEVICES", "EMULATED_CUDA", "given_on_ranks", "on_ranks"]
