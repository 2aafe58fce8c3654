"""Settings for every test. The MindSpore environment has neither torch nor hypothesis."""

import os
from importlib.util import find_spec

import pytest

if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
    settings.load_profile("repeatable")


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(device): set by on_ranks, to select a device's tests")


def pytest_collection_modifyitems(items):
    """Under torchrun, a test without ranks runs once, as it would in a plain process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    from tests.ranks.client import torchrun_variables

    if torchrun_variables()["RANK"] != "0":
        for item in items:
            if not item.get_closest_marker("ranks"):
                item.add_marker(pytest.mark.skip(reason="rank 0 runs the tests without ranks"))
