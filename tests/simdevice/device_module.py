"""`torch.sim`: the counterpart of `torch.cuda`, with counters that real devices lack."""

import contextlib

import torch

from .native import counters, library

current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize
empty_cache = torch.accelerator.empty_cache
mem_get_info = torch.accelerator.get_memory_info
memory_allocated = torch.accelerator.memory_allocated
max_memory_allocated = torch.accelerator.max_memory_allocated
memory_reserved = torch.accelerator.memory_reserved
max_memory_reserved = torch.accelerator.max_memory_reserved
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats


def memory_stats_as_nested_dict(device=None):
    """All the allocator's figures, of which `memory_allocated` and the like each pick one."""
    return torch._C._accelerator_getDeviceStats(current_device())


def set_total_memory(nbytes):
    """The device's size from now on: 80 GB at first. An allocation beyond it raises."""
    counters().capacity = nbytes


def highest_memory_allocated():
    """The process's peak, which `reset_peak_memory_stats` leaves alone."""
    return counters().highest


def h2d():
    """Bytes copied from the host to the device so far."""
    return counters().h2d_bytes


def d2h():
    """Bytes copied from the device to the host so far."""
    return counters().d2h_bytes


def h2d_copies():
    return counters().h2d_copies


def d2h_copies():
    return counters().d2h_copies


def pinned_bytes():
    """Live pinned bytes, with each allocation rounded up to a power of two as torch does."""
    return counters().pinned_bytes


def pinned_allocations():
    """How many pinned allocations were made so far, freed ones included."""
    return counters().pinned_allocations


def occupy(seconds, name="compute"):
    """Launch work that takes this long in the paced mode, on the current stream."""
    library().sim_occupy(seconds, name.encode())


def spend(seconds):
    """Keep the host busy for this long, if its clock is virtual."""
    library().sim_spend(seconds)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, "sim", priority=priority)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        # torch's `elapsed_time` refuses an instance of a subclass.
        return torch.Event("sim", enable_timing=enable_timing, blocking=blocking)


def default_stream(device=None):
    return torch.Stream(0, 0, current_stream().device_type)


class StreamContext:
    def __init__(self, stream):
        self._stream = stream

    def __enter__(self):
        self._previous = current_stream()
        set_stream(self._stream or self._previous)

    def __exit__(self, *error):
        set_stream(self._previous)


stream = StreamContext


def is_available():
    return True


def is_initialized():
    return True


def device_count():
    return 1


def current_device():
    return 0


def set_device(device):
    """Each process has one device, at index 0."""


def device(device):
    return contextlib.nullcontext()


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


# Random kernels draw from the CPU's generator. DTensor expects a device's state to be a seed and an
# offset, and moves the offset to give each shard its own numbers, so a new state reseeds the CPU.
_seed_and_offset = torch.zeros(2, dtype=torch.int64)


def manual_seed_all(seed):
    _seed_and_offset.copy_(torch.tensor([seed % 2**63, 0], device="cpu"))


def get_rng_state(device=None):
    return _seed_and_offset.clone().view(torch.uint8)


def set_rng_state(state, device=None):
    state = state.view(torch.int64)
    # Activation checkpointing restores the CPU's state and then ours, which must not undo that.
    if not torch.equal(state, _seed_and_offset):
        _seed_and_offset.copy_(state)
        torch.default_generator.manual_seed(hash(tuple(state.tolist())) % 2**32)


def _is_in_bad_fork():
    return False
