"""torch's fake process group, whose peers do not exist."""

import torch.distributed as dist


def start_fake_group(world_size: int, device_type: str = "cpu") -> None:
    """Make this process rank 0 of a default group whose collectives send nothing."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers the backend)

    # Devices are named one by one, because torch's own list for this backend leaves some out.
    backend = ",".join(f"{name}:fake" for name in dict.fromkeys(["cpu", device_type]))
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=world_size)
