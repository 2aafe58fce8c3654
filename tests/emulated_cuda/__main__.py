"""`python -m tests.emulated_cuda COMMAND...` runs a command and its children on emulated GPUs."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from .compiler import CannotBuild, build_driver, build_kernels


def declare_entry_point(site):
    """Make `import torch` call `startup.install`, wherever `site` is on the import path."""
    (site / "emulated_cuda").symlink_to(Path(__file__).resolve().parent)
    metadata = site / "emulated_cuda-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: emulated_cuda\nVersion: 0\n")
    entry_point = "[torch.backends]\nemulated_cuda = emulated_cuda.startup:install\n"
    (metadata / "entry_points.txt").write_text(entry_point)


def prepended(variable, path):
    return {variable: os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))}


def run(command):
    driver, kernels = build_driver(), build_kernels()
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="emulated-cuda-", dir=in_memory) as folder:
        site, mailbox = Path(folder, "site"), Path(folder, "mailbox")
        site.mkdir()
        mailbox.mkdir()
        declare_entry_point(site)
        environment = {
            "OMP_NUM_THREADS": "1",
            **os.environ,
            **prepended("LD_PRELOAD", driver),
            **prepended("PYTHONPATH", site),
            "EMU_KERNELS": str(kernels),
            "EMU_MAILBOX": str(mailbox),
            "TORCH_DISABLE_NATIVE_JIT": "1",  # torch's kernels that are written in Triton
            "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # which would need NVML
        }
        child = subprocess.Popen(command, env=environment)
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the child too
        code = child.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    try:
        sys.exit(run(sys.argv[1:]) if sys.argv[1:] else __doc__)
    except (CannotBuild, FileNotFoundError) as error:
        sys.exit(f"Cannot emulate CUDA: {error}")
