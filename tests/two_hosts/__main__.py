"""Runs HSDP (2, 2) on two network namespaces, once unbroken and once with a rank killed.

The broken job must fail promptly, restart under torchrun's --max-restarts, resume from its
checkpoint and end with the same weights. It needs Linux, root and iproute2.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.namespaces import INTERFACE, Unavailable, two_hosts

RANKS, KILL_AFTER_STEP = 4, 12


class Failed(Exception):
    pass


def require(condition, complaint):
    if not condition:
        raise Failed(complaint)


@contextlib.contextmanager
def agents(hosts, folder, port):
    """A torchrun agent on each host. Whatever is left of them is stopped on the way out."""
    folder.mkdir()
    (folder / "events").touch()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1"}
    # torchrun's own store outlives a restart, and new ranks would read the dead ones' addresses.
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    started = []
    try:
        for host in hosts:
            command = host.command(
                *(sys.executable, "-m", "torch.distributed.run"),
                *("--nnodes=2", "--nproc-per-node=2", "--max-restarts=3"),
                *("--rdzv-backend=c10d", f"--rdzv-endpoint={hosts[0].address}:{port}"),
                # The namespaces share a host name, which tells neither who it is.
                *(f"--rdzv-conf=is_host={int(host is hosts[0])}", f"--local-addr={host.address}"),
                *("-m", "tests.two_hosts.job", str(folder)),
            )
            with open(folder / f"{host.address}.log", "w") as log:
                started.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        yield started
    except Failed:
        for path in sorted(folder.glob("*.log")):
            print(f"--- {path.name}\n{path.read_text()[-6000:]}", file=sys.stderr)
        raise
    finally:
        for agent in started:
            agent.terminate()  # an agent stops its ranks first
        for agent in started:
            agent.wait()


def events(folder, kind):
    whole_lines = (folder / "events").read_text().split("\n")[:-1]
    return [event for event in map(json.loads, whole_lines) if event["event"] == kind]


def wait_for(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        require(time.monotonic() < deadline, f"Waited {seconds:g} s for {what}.")
        time.sleep(0.01)
    return result


def finish(running, folder, patience):
    wait_for(lambda: all(a.poll() is not None for a in running), patience, "the job to end")
    statuses = [agent.returncode for agent in running]
    require(not any(statuses), f"The agents ended with {statuses}.")
    return [torch.load(folder / f"weights-{rank}.pt") for rank in range(RANKS)]


def kill_and_watch(running, folder, args):
    def victim_is_due():
        require(all(agent.poll() is None for agent in running), "An agent ended before the kill.")
        steps = events(folder, "stepped")
        return [e for e in steps if (e["rank"], e["step"]) == (args.rank, KILL_AFTER_STEP)]

    (victim,) = wait_for(victim_is_due, args.patience, f"step {KILL_AFTER_STEP}")
    old_ranks = [Path("/proc", str(event["pid"])) for event in events(folder, "started")]
    os.kill(victim["pid"], signal.SIGKILL)
    killed = time.time()
    print(f"Killed rank {args.rank} after step {KILL_AFTER_STEP}.", flush=True)

    wait_for(lambda: not any(map(Path.exists, old_ranks)), args.promptly, "all ranks to stop")
    stopped = time.time()
    for event in events(folder, "raised"):
        print(f"  {event['time'] - killed:6.2f} s  rank {event['rank']} raised: {event['error']}")
    print(f"  {stopped - killed:6.2f} s  all ranks had stopped, on both hosts", flush=True)

    def all_restarted():
        require(any(agent.poll() is None for agent in running), "The agents gave up.")
        return len(events(folder, "started")) >= 2 * RANKS

    wait_for(all_restarted, args.patience, "the restart")
    resumed = events(folder, "started")[RANKS:]
    steps = {event["step"] for event in resumed}
    require(len(steps) == 1 and 0 not in steps, f"The ranks resumed from steps {steps}.")
    attempts = max(event["attempt"] for event in resumed)
    print(
        f"  {resumed[-1]['time'] - killed:6.2f} s  resumed from step {steps.pop()}, "
        f"with {attempts} of the restarts used"
    )


def check(args):
    with tempfile.TemporaryDirectory() as scratch, two_hosts() as hosts:
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        with agents(hosts, unbroken, 29400) as running:
            expected = finish(running, unbroken, args.patience)[0]
        print("The unbroken run is done.", flush=True)
        with agents(hosts, broken, 29401) as running:
            kill_and_watch(running, broken, args)
            results = finish(running, broken, args.patience)
    for rank, weights in enumerate(results):
        unequal = [name for name in expected if not torch.equal(weights[name], expected[name])]
        require(not unequal, f"Rank {rank} ends with other values in {unequal}.")
    print(f"All {RANKS} ranks end with the unbroken run's weights, to the bit.")


def main():
    parser = argparse.ArgumentParser(prog="scripts/two-hosts", description=__doc__)
    add = parser.add_argument
    add("--rank", type=int, choices=range(RANKS), default=RANKS - 1, help="the rank to kill")
    add("--promptly", type=float, default=30, help="seconds in which all ranks must stop")
    add("--patience", type=float, default=300, help="seconds to wait for anything else")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # so that we clean up
    try:
        check(args)
    except (Failed, Unavailable) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
