"""Python runs this as it starts, in the script of `hyper-parallel run` and in all its children."""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec, spec_from_file_location


def _execute(spec: ModuleSpec | None) -> None:
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    if "hyper_parallel" not in sys.modules:  # the copy that `run` is from, installed or not
        package = os.path.dirname(os.path.dirname(here))
        _execute(spec_from_file_location("hyper_parallel", os.path.join(package, "__init__.py")))
    importlib.import_module("hyper_parallel.integrations.fsdp2").switch_on()

    this = sys.modules.pop(__name__)
    hidden = find_spec(__name__)  # the environment's own
    sys.modules[__name__] = this
    if hidden is not None:
        _execute(hidden)
    importlib.import_module("hyper_parallel.integrations.notice").watch_job()


if __name__ == "sitecustomize":
    _start()
