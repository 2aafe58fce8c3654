"""A second stream, used as torch asks a plain model to."""

import functools

import torch


@functools.cache
def second_stream(device):
    return torch.get_device_module(device.type).Stream(device)


def beside(function, x):
    """Start `function(x)` on the second stream. Returns the call that waits for its result."""
    if x.is_cpu:
        result = function(x)
        return lambda: result
    module, stream = torch.get_device_module(x.device.type), second_stream(x.device)
    current = module.current_stream(x.device)
    stream.wait_stream(current)
    x.record_stream(stream)
    try:
        with module.stream(stream):
            result = function(x)
    except BaseException:
        current.wait_stream(stream)
        raise

    def wait():
        (current := module.current_stream(x.device)).wait_stream(stream)
        result.record_stream(current)
        return result

    return wait
