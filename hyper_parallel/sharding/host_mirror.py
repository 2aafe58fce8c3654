"""Offloaded shards in the dtype that they are uploaded in."""

from concurrent.futures import Future
from typing import Any

import torch

from hyper_parallel.device.worker import on_host_after
from hyper_parallel.sharding.flat import Flat


class HostMirror:
    """Cast anew for each outermost forward, because nothing tells us that a shard changed."""

    def __init__(self, flat: Flat, device: torch.device) -> None:
        self._flat, self._device = flat, device
        self._epoch = -1
        self._cast: Future[None] | None = None

    def refresh(self, shards: Flat, epoch: int, last_upload: Any) -> None:
        """Start the cast for `epoch`, unless it has been. `last_upload` may still be reading."""
        if epoch != self._epoch:
            self._epoch = epoch
            self._cast = on_host_after(
                self._device, last_upload, lambda: self._flat.copy_from(shards)
            )

    def invalidate(self) -> None:
        self._epoch = -1

    def ready(self) -> Flat:
        if self._cast is not None:
            self._cast.result()
        return self._flat
