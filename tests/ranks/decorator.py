"""`on_ranks`: which devices a test runs on, and what its ranks' outcomes mean for it."""

import inspect
import os

import pytest
import torch

from tests import emulated_cuda, simdevice

from .client import run_on_ranks, torchrun_variables
from .sharing import shared_backend

_accelerator = torch.accelerator.current_accelerator()
ALL_DEVICES = tuple(dict.fromkeys(["cpu", "sim", _accelerator.type if _accelerator else "cpu"]))
ACCELERATORS = ALL_DEVICES[1:]
EMULATED_CUDA = ("cuda",) if emulated_cuda.is_active() else ()
"""For a test that reads the emulator's counters, and so cannot run on a real GPU."""


def on_ranks(
    world_size, *, devices=("cpu",), backend=None, timeout=120, isolated=False, bare=False
):
    """Run a module-level test on `world_size` ranks, once a device, with the default group up.

    An argument `device` gets the device type, `tmp_path` is shared, and `monkeypatch` is the rank's
    own. Other fixtures are pickled. `backend` replaces the device's usual one. A test that may
    break its group or store says `isolated=True`, which keeps it off torchrun's store. With
    `bare=True` a rank has only what torchrun gives it: no group is up, and no device is chosen.
    """

    def decorate(body):
        signature = inspect.signature(body)
        wants_device = "device" in signature.parameters

        def test(*, device, **arguments):
            __tracebackhide__ = True
            if reason := skip_reason(world_size, device, isolated or bare):
                pytest.skip(reason)
            placed = placement(world_size, device, backend)
            if placed["shared_devices"] and (bare or backend) and shared_backend(device) != "nccl":
                pytest.skip("needs NCCL, and its ranks would share a GPU on gloo")
            if device == "sim":
                simdevice.build()  # here, so that compiling does not count against the timeout
            if wants_device:
                arguments["device"] = device
            options = {"device": device, "timeout": timeout, "bare": bare, **placed}
            conclude(run_on_ranks(test, arguments, world_size=world_size, **options))

        parameters = [p for p in signature.parameters.values() if p.name != "device"]
        parameters.append(inspect.Parameter("device", inspect.Parameter.KEYWORD_ONLY))
        test.__signature__ = signature.replace(parameters=parameters)
        # Not functools.wraps: pytest's plugins would take this for a hypothesis test.
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(test, name, getattr(body, name))
        test.body = test.__wrapped__ = body
        test.pytestmark = list(getattr(body, "pytestmark", []))
        marked = [
            pytest.param(name, marks=pytest.mark.ranks(device=name, repeats=name != devices[0]))
            for name in devices
        ]
        return pytest.mark.parametrize("device", marked)(test)

    return decorate


def placement(world_size, device, backend):
    shared = None if torchrun_variables() else shared_backend(device)
    if shared and (present := torch.accelerator.device_count()) < world_size:
        return {"backend": backend or shared, "shared_devices": present}
    return {"backend": backend, "shared_devices": 0}


def skip_reason(world_size, device, isolated):
    chosen = os.environ.get("HP_TEST_DEVICES", "").replace(",", " ").split()
    if unknown := set(chosen) - set(ALL_DEVICES):
        raise ValueError(f"HP_TEST_DEVICES names {sorted(unknown)}; there are only {ALL_DEVICES}")
    if chosen and device not in chosen:
        return f"HP_TEST_DEVICES leaves out {device}"
    if launched := torchrun_variables():
        if isolated:
            return "isolated tests do not run under torchrun"
        if world_size > int(launched["WORLD_SIZE"]):
            return f"needs {world_size} ranks, and torchrun started {launched['WORLD_SIZE']}"
    if device == "sim":
        return simdevice.unavailable_reason()
    if device != "cpu":
        present = torch.accelerator.device_count() if device in ALL_DEVICES else 0
        needed = 1 if launched else world_size
        if present < needed and not (present and shared_backend(device)):
            return f"needs {needed} {device} devices, and there are {present}"
    return None


def conclude(outcomes):
    """The first rank that did not pass decides: the others' errors mostly follow from its end."""
    __tracebackhide__ = True
    first = next((outcome for outcome in outcomes if outcome.status != "passed"), None)
    if first is not None and first.status not in ("skipped", "xfailed"):
        pytest.fail("\n".join(map(_describe, outcomes)), pytrace=False)
    for outcome in outcomes:
        if outcome.output:
            print(_describe(outcome))
    if first is not None:
        (pytest.skip if first.status == "skipped" else pytest.xfail)(first.detail)


def _describe(outcome):
    parts = (f"--- rank {outcome.rank} {outcome.status} ---", outcome.detail, outcome.output)
    return "\n".join(part.rstrip() for part in parts if part)
