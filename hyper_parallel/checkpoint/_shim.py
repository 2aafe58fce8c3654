from contextlib import nullcontext
from typing import Any

try:
    from hyper_parallel.sharding.tree import showing_shards
except ImportError:

    def showing_shards(model: Any, *, writing: bool = False) -> Any:  # type: ignore[misc]
        return nullcontext()
