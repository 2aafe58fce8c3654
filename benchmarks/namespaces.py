"""Two hosts on one Linux machine: network namespaces joined by a link whose rate can be limited."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "link0"
"""The link's name on both hosts, as `GLOO_SOCKET_IFNAME` wants it."""


class Unavailable(RuntimeError):
    """This machine cannot make or shape the link."""


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *arguments: str) -> list[str]:
        """The command line that runs `arguments` on this host."""
        return ["ip", "netns", "exec", self.namespace, *arguments]


@contextlib.contextmanager
def two_hosts() -> Iterator[tuple[Host, Host]]:
    """They reach each other and nothing else. Leaving the block removes them and their link."""
    first, second = (Host(f"hp-{os.getpid()}-{n}", f"10.0.0.{n}") for n in (1, 2))
    with contextlib.ExitStack() as cleanup:
        for host in (first, second):
            _run(f"ip netns add {host.namespace}")
            cleanup.callback(_run, f"ip netns delete {host.namespace}")
        _run(
            f"ip -n {first.namespace} link add {INTERFACE} type veth "
            f"peer name {INTERFACE} netns {second.namespace}"
        )
        for host in (first, second):
            _run(f"ip -n {host.namespace} address add {host.address}/24 dev {INTERFACE}")
            for interface in ("lo", INTERFACE):
                _run(f"ip -n {host.namespace} link set {interface} up")
        yield first, second


def limit_sending(bytes_a_second: float | None) -> None:
    """Called on one of the hosts: limit what it sends, or with None lift the limit."""
    # A small burst, so that an idle link earns no credit; a long queue, so that nothing is dropped.
    shape = "pfifo" if bytes_a_second is None else f"tbf rate {bytes_a_second:.0f}bps burst 128kb"
    _run(f"tc qdisc replace dev {INTERFACE} root {shape} limit {64 << 20}")


def bytes_sent() -> int:
    """Called on one of the hosts: all that it has sent over the link."""
    return int(Path(f"/sys/class/net/{INTERFACE}/statistics/tx_bytes").read_text())


def _run(command: str) -> None:
    if shutil.which(command.split()[0]) is None:
        raise Unavailable("Two hosts need Linux, with `ip` and `tc` (apt install iproute2).")
    result = subprocess.run(command.split(), capture_output=True, text=True)
    if result.returncode:
        raise Unavailable(f"`{command}` failed, and it needs root: {result.stderr.strip()}")
