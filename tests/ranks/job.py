"""What passes between pytest, the server and the ranks."""

import dataclasses
import importlib
import pickle

import pytest


@dataclasses.dataclass(frozen=True)
class Job:
    module: str
    function: str
    arguments: dict[str, tuple[str, object]]
    world_size: int
    ranks: tuple[int, ...]  # those that this server runs: all of them, except under torchrun
    device: str
    backend: str | None
    shared_devices: int  # how many there are, if the ranks outnumber them, or else 0
    timeout: float
    bare: bool
    store: tuple[str, int, str]  # host, port, prefix
    environment: dict[str, str]
    import_path: list[str]
    folder: str

    def find_test(self):
        return getattr(importlib.import_module(self.module), self.function)


@dataclasses.dataclass
class Outcome:
    rank: int
    status: str  # passed, skipped, xfailed, failed, crashed, stopped or no device
    detail: str
    ended_at: float
    output: str = ""


def pack_argument(test, name, value):
    if isinstance(value, pytest.MonkeyPatch):
        return "monkeypatch", None
    try:
        return "pickled", pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        # A lambda cannot travel, but the rank has imported the same parametrize marks.
        for position, candidate in enumerate(_parametrized_values(test)):
            if candidate is value:
                return "parametrized", position
        raise TypeError(f"{name!r} cannot be sent to a rank; make it in the test's body") from error


def unpack_argument(test, kind, payload):
    if kind == "monkeypatch":
        return pytest.MonkeyPatch()
    return pickle.loads(payload) if kind == "pickled" else _parametrized_values(test)[payload]


def _parametrized_values(test):
    values = []
    for mark in test.pytestmark:
        if mark.name == "parametrize":
            for row in mark.args[1]:
                row = row.values if isinstance(row, type(pytest.param())) else row
                values += [row, *row] if isinstance(row, tuple | list) else [row]
    return values
