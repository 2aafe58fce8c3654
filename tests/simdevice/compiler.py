"""Compiles the device's C++ once for each version of the sources and of torch."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "csrc"
BUILD_DIR = SOURCES.parents[2] / "build" / "simdevice"


def unavailable_reason():
    """Why tests of the device must be skipped here, or None. In CI they fail instead."""
    if os.environ.get("CI"):
        return None
    if sys.platform != "linux":
        return "the simulated device needs Linux"
    if shutil.which(_compiler()[0]) is None:
        return f"the simulated device needs a C++ compiler, and {_compiler()[0]} was not found"

    import torch

    # torch allows one accelerator a process, and counts the one that it was built for.
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type != "sim":
        return f"the simulated device needs a CPU build of torch, not one for {accelerator.type}"
    return None


def build():
    """Return the path of the shared library, compiling it unless it is cached."""
    import fcntl

    command = _compile_command()
    library = BUILD_DIR / f"simdevice-{_fingerprint(command)}.so"
    if library.exists():
        return library
    BUILD_DIR.mkdir(parents=True, exist_ok=True)
    with open(BUILD_DIR / "lock", "w") as lock:
        # The kernel drops this lock when its holder dies, so it is never stale.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(f".{os.getpid()}.partial")
            result = subprocess.run([*command, "-o", partial], capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"The simulated device did not compile:\n{result.stderr}")
            partial.replace(library)
    return library


def _compiler():
    return shlex.split(os.environ.get("CXX") or "c++")


def _compile_command():
    import torch

    root = Path(torch.__file__).parent
    return [
        *_compiler(),
        *("-std=c++20", "-O0", "-shared", "-fPIC", "-DUSE_DISTRIBUTED"),
        "-DNDEBUG",  # as torch was built: some of its classes have other members without it
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-isystem", str(root / "include")),
        *("-isystem", str(root / "include/torch/csrc/api/include")),
        str(SOURCES / "simdevice.cpp"),
        *(f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"),
    ]


def _fingerprint(command):
    import torch

    digest = hashlib.sha256(repr((command, torch.__version__, torch.version.git_version)).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
