"""What the library says that it gathers, reduces and waits for."""

import contextlib
import logging

from tests import emulated_cuda, simdevice


class _Collect(logging.Handler):
    def __init__(self, lines):
        super().__init__()
        self.emit = lambda record: lines.append(record.getMessage())


@contextlib.contextmanager
def logged():
    lines, logger = [], logging.getLogger("hyper_parallel")
    handler, level = _Collect(lines), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextlib.contextmanager
def no_races(device, device_syncs=None):
    """Check the block, and count its whole-device syncs if asked, on the devices that can tell."""
    if device == "sim":
        with simdevice.watch() as report:
            yield
        assert not report.races, report.races
        assert device_syncs in (None, report.device_syncs)
    elif device == "cuda" and emulated_cuda.is_active():  # which looks for races all the time
        with emulated_cuda.counting() as counts:
            yield
        assert device_syncs in (None, counts["device_syncs"])
    else:
        yield


def units(lines, action):
    return [line.removeprefix(f"{action} ") for line in lines if line.startswith(f"{action} ")]
