"""Compiles the emulator's two libraries, once for each version of their sources and of torch."""

import fcntl
import hashlib
import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "csrc"
BUILD_DIR = Path(os.environ.get("EMU_CACHE") or SOURCES.parents[2] / "build" / "emulated_cuda")


class CannotBuild(Exception):
    pass


def build_driver():
    """The library that is preloaded in place of CUDA's runtime and driver, cuBLAS and NCCL."""
    # torch opens the driver by this name, and is then given the library that is already loaded.
    return _build("driver", ["-O2", "-Wl,-soname,libcuda.so.1", "-ldl"])


def build_kernels():
    """The library that gives torch's CUDA operators their results."""
    torch = _torch_folder()
    linking = [f"-L{torch / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
    return _build("kernels", ["-O0", f"-I{torch / 'include'}", *linking])


def _torch_folder():
    found = importlib.util.find_spec("torch")  # importing it takes seconds
    folder = found and Path(found.origin).parent
    if not folder or not (folder / "lib" / "libtorch_cuda.so").exists():
        raise CannotBuild(f"{sys.executable} does not have the CUDA build of torch")
    return folder


def _header_options():
    """CUDA's headers, from the wheels that torch depends on. Only Triton's has those in crt/."""
    packages = _torch_folder().parent
    folders = [packages / "nvidia/cu13/include", packages / "triton/backends/nvidia/include"]
    for folder in folders:
        if not folder.is_dir():
            raise CannotBuild(f"{folder} is missing. Install torch for CUDA 13 with pip.")
    return [f"-isystem{folder}" for folder in folders]


def _build(name, options):
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++20", "-shared", "-fPIC"]
    options = [*_header_options(), *options]
    digest = hashlib.sha256(repr((compiler, options)).encode())
    for file in *sorted(SOURCES.iterdir()), _torch_folder() / "version.py":
        digest.update(file.read_bytes())
    library = BUILD_DIR / f"{name}-{digest.hexdigest()[:16]}.so"
    if library.exists():
        return library
    BUILD_DIR.mkdir(parents=True, exist_ok=True)
    with open(BUILD_DIR / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            print(f"Compiling the emulator's {name}", file=sys.stderr)
            partial = library.with_suffix(".partial")
            command = [*compiler, SOURCES / f"{name}.cpp", *options, "-o", partial]
            try:
                subprocess.run(command, check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                raise CannotBuild(f"it needs g++ 12 or later, or CXX set: {error}") from None
            partial.replace(library)
    return library
