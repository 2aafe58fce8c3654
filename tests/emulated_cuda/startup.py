"""What `import torch` runs on the emulator, through the entry point that `__main__` declares."""

import atexit
import ctypes
import os
import sys

import torch

from .observe import finish_ready_work, take_faults

# A Library withdraws its kernels when it is collected.
_libraries = []


def install():
    ctypes.CDLL(os.environ["EMU_KERNELS"]).emu_install_kernels()
    atexit.register(_exit_if_faulty)
    # An operator that exists only for CUDA must be avoided, or be given a CPU kernel.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp("EMU_HOLLOW_BYTES" in os.environ)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    _libraries.append(aten := torch.library.Library("aten", "IMPL"))
    aten.impl("_fused_rms_norm_backward", _rms_norm_backward, "CPU")


def _exit_if_faulty():
    finish_ready_work()
    if faults := take_faults():
        sys.stdout.flush()
        print(f"EMU: {len(faults)} kind(s) of fault, such as {faults[0]}", file=sys.stderr)
        sys.stderr.flush()
        os._exit(1)


def _rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    inner = tuple(range(-len(shape), 0))
    rstd = rstd.reshape(*x.shape[: -len(shape)], *[1] * len(shape))
    normed, scaled = x * rstd, grad if weight is None else grad * weight
    grad_x = rstd * (scaled - normed * (scaled * normed).mean(inner, keepdim=True))
    return grad_x, (grad * normed).reshape(-1, *shape).sum(0)
