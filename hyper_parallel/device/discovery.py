"""Which device this process trains on."""

import importlib
import importlib.util
import os

import torch

HOST = torch.device("cpu")


def default_device_type() -> str:
    """The accelerator's type if one is usable, else "cpu"."""
    if not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu") is not None:
        importlib.import_module("torch_npu")  # registers the device when autoloading is off
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's MPS has no process group backend.
    return "cpu" if accelerator is None or accelerator.type == "mps" else accelerator.type


def current_device(device_type: str) -> torch.device:
    if device_type == "cpu":
        return HOST
    return torch.device(device_type, torch.get_device_module(device_type).current_device())


def select_local_device(device_type: str) -> None:
    """Give each of a host's ranks its own device, as torchrun numbers them."""
    if device_type != "cpu" and "LOCAL_RANK" in os.environ:
        module = torch.get_device_module(device_type)
        module.set_device(int(os.environ["LOCAL_RANK"]) % module.device_count())


def device_in_use() -> torch.device:
    """This thread's accelerator, or the host if the process has not started one."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return HOST
    started = getattr(torch.get_device_module(accelerator.type), "is_initialized", bool)
    return current_device(accelerator.type) if started() else HOST


def adopt_device(device: torch.device) -> None:
    """Every thread of ours calls this first.

    A new thread's device is the host's first, on which even waiting for an event makes a context.
    """
    if device.type != "cpu":
        torch.get_device_module(device.type).set_device(device)
