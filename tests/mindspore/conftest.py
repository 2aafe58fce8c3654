import sys
import zipfile
from collections.abc import Iterator
from contextlib import nullcontext
from email import message_from_bytes
from importlib.util import find_spec
from logging import getLogger
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

# These tests run through scripts/test-mindspore; `pytest tests` elsewhere passes them by.
collect_ignore_glob = [] if find_spec("mindspore") else ["test_*.py"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """MindSpore writes its compiler's reports into the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def formers_adamw() -> Iterator[type]:
    """mindformers' real `AdamW`, run from its wheel, with what it cannot import stubbed."""
    (wheel,) = Path(sys.prefix, "wheels").glob("mindformers-*.whl")

    def module(name: str, **members: Any) -> ModuleType:
        made = ModuleType(name)
        vars(made).update(members)
        return made

    with zipfile.ZipFile(wheel) as archive, pytest.MonkeyPatch.context() as kept:
        (metadata,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        version = message_from_bytes(archive.read(metadata))["Version"]
        for stub in (
            module("mindformers", __version__=version),
            module("mindformers.tools.logger", logger=getLogger("mindformers")),
        ):
            kept.setitem(sys.modules, stub.__name__, stub)
        with pytest.MonkeyPatch.context() as briefly:
            # The other project of our name.
            other = module("hyper_parallel", SkipDTensorDispatch=nullcontext, DTensor=type(None))
            briefly.setitem(sys.modules, "hyper_parallel", other)
            for path in ("pynative/dtensor_compat", "pynative/optimizer/adamw"):
                real = module(f"mindformers.{path.replace('/', '.')}")
                exec(archive.read(f"mindformers/{path}.py"), vars(real))
                kept.setitem(sys.modules, real.__name__, real)
        yield real.AdamW


@pytest.fixture(params=["Adam", "AdamWeightDecay", "mindformers"])
def optimizer_class(request: pytest.FixtureRequest, formers_adamw: type) -> type:
    from mindspore import nn

    return getattr(nn, request.param, formers_adamw)
