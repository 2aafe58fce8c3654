"""What the library says that it gathers, reduces and waits for."""

import contextlib
import logging

from tests import simdevice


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
def no_races(device):
    with simdevice.watch() if device == "sim" else contextlib.nullcontext() as report:
        yield
    assert report is None or not report.races, report.races


def units(lines, action):
    return [line.removeprefix(f"{action} ") for line in lines if line.startswith(f"{action} ")]
