"""Optimizer swapping for MindSpore. Needs the `mindspore` extra, and never imports torch."""

from importlib.util import find_spec

if find_spec("mindspore") is None:
    raise ModuleNotFoundError(
        "hyper_parallel.mindspore needs MindSpore: pip install 'mindspore>=2.10' 'numpy<2'",
        name="mindspore",
    )

from hyper_parallel.swapping.mindspore.swap import swap_optimizer

__all__ = ["swap_optimizer"]
