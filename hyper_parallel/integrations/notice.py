"""Says at the end of a job that `hyper-parallel run` launched if it has sharded nothing.

The sharding often happens in processes that the script starts. So the launched process makes an
empty file, and whichever process shards first removes it.
"""

import atexit
import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable
from importlib.machinery import BuiltinImporter

_MARK = "HYPER_PARALLEL_UNSHARDED"
"""The variable that holds the file's path."""
messengers: list[Callable[[], object]] = []
"""Each tells a launched process on another host that this process has sharded something."""


def watch_job() -> None:
    """Called as each Python process of the job starts. Only rank 0's first one acts."""
    prefix = f"hyper-parallel-{os.getpid()}-"
    if _MARK not in os.environ and os.environ.get("RANK", "0") == "0":
        import tempfile

        descriptor, os.environ[_MARK] = tempfile.mkstemp(prefix=prefix)
        os.close(descriptor)
    if prefix in os.environ.get(_MARK, ""):  # also after the script has replaced itself with exec
        atexit.register(_warn_if_unsharded, os.environ[_MARK], os.getpid())


@functools.cache
def note_sharding() -> None:
    """Record that this job has sharded something."""
    with contextlib.suppress(OSError):
        os.remove(os.environ.get(_MARK, ""))
    for tell in messengers:
        tell()


def _warn_if_unsharded(mark: str, watcher: int) -> None:
    if os.getpid() != watcher or not os.path.exists(mark):  # a fork inherits this handler
        return
    os.remove(mark)
    loader = getattr(sys.modules["__main__"], "__loader__", None)
    was_found = loader is not BuiltinImporter or sys.argv[:1] == ["-"]
    if was_found and not hasattr(sys, "last_value"):  # or Python's error should be the last word
        logging.getLogger("hyper_parallel").warning(
            "hyper_parallel sharded nothing: neither this process nor those that it started called "
            "FSDP2's fully_shard. Set the trainer to use FSDP2. DDP, FSDP1 and DeepSpeed are not "
            "replaced."
        )
