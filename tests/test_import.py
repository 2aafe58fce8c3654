import ast
import subprocess
import sys
from pathlib import Path

import hyper_parallel

PROGRAM = """
import sys

OPTIONAL = {"accelerate", "huggingface_hub", "mindspore", "peft", "safetensors", "transformers"}
import hyper_parallel as hp
import hyper_parallel.cli.main
assert not {"torch", "numpy", *OPTIONAL} & set(sys.modules)

sys.modules["numpy"] = None  # torch takes it if it can, and we must not need it
import torch
import torch.distributed.fsdp

def touched(*args, **kwargs):
    raise SystemExit("a device was touched")

torch.cuda._lazy_init = torch.cuda.is_available = torch.cuda.device_count = touched
for name in ("current_accelerator", "is_available", "device_count", "current_stream"):
    setattr(torch.accelerator, name, touched)
torch.get_device_module = touched
for name in [*hp.__all__, "optim"]:
    getattr(hp, name)
assert not OPTIONAL & set(sys.modules), OPTIONAL & set(sys.modules)
assert not torch.distributed.is_initialized()
"""


def test_importing_loads_no_optional_dependency_and_touches_no_device():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_type_checkers_see_exactly_the_public_names():
    stub = ast.parse(Path(hyper_parallel.__file__).with_suffix(".pyi").read_text())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    declared = {alias.name for node in imports for alias in node.names}
    assert declared == {*hyper_parallel.__all__, "optim"}
    assert all(getattr(hyper_parallel, name) is not None for name in declared)
