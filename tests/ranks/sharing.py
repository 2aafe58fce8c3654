"""More ranks than GPUs. `HP_TEST_SHARING` allows it, and names the backend: nccl or gloo."""

import os

# NCCL refuses two ranks only if both their host and their device are equal. So each rank poses as
# a host of its own, and they talk through sockets.
_OVER_SOCKETS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}
# Not plain "gloo", which DeviceMesh replaces with a group of its own where there is a GPU.
_BACKENDS = {"nccl": "nccl", "gloo": "cpu:gloo,cuda:gloo"}


def shared_backend(device):
    """The backend on which ranks may share `device`, or None if they may not."""
    name = os.environ.get("HP_TEST_SHARING")
    if name and name not in _BACKENDS:
        raise ValueError(f"HP_TEST_SHARING is {name!r}; it can be {' or '.join(_BACKENDS)}")
    return _BACKENDS.get(name) if device == "cuda" else None


def shared_environment(rank, device_count):
    return _OVER_SOCKETS | {"NCCL_HOSTID": f"rank{rank}", "LOCAL_RANK": str(rank % device_count)}
