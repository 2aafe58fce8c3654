"""examples/fault_tolerance.py: a replica group is killed, the other goes on, and it rejoins."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time

import pytest

pytest.importorskip("torchft")
from torchft.coordination import LighthouseServer

from examples import fault_tolerance as example
from tests.support.sampling import not_in_quick_runs

# torchft advertises the host's name, and this keeps it on the loopback.
START = (
    "import runpy, socket, sys; socket.gethostname = lambda: 'localhost'; "
    "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
)


class Group:
    def __init__(self, number, lighthouse, log):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
        arguments = [f"--group={number}", f"--lighthouse={lighthouse}", "--steps=1000000"]
        self.log, self.errors = log, log.with_suffix(".errors")
        with log.open("w") as output, self.errors.open("w") as errors:
            self.ranks = [
                subprocess.Popen(
                    [sys.executable, "-c", START, example.__file__, *arguments],
                    env=os.environ | place | {"RANK": str(rank), "OMP_NUM_THREADS": "1"},
                    stdout=output,
                    stderr=errors,
                )
                for rank in range(2)
            ]

    def steps(self):
        """Each step's number of groups, and this group's loss."""
        found = re.findall(r"step (\d+)  groups (\d+)  loss (\S+)\n", self.log.read_text())
        return {int(step): (int(groups), float(loss)) for step, groups, loss in found}

    def wait_for_steps_with(self, groups, after=-1):
        deadline = time.monotonic() + 180
        while sum(n == groups and step > after for step, (n, _) in self.steps().items()) < 3:
            is_running = all(rank.poll() is None for rank in self.ranks)
            assert is_running and time.monotonic() < deadline, self.errors.read_text()[-4000:]
            time.sleep(0.1)

    def close(self):
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.wait()


@not_in_quick_runs
def test_a_killed_group_rejoins_with_the_plain_models_losses(tmp_path):
    with contextlib.ExitStack() as stack:
        server = LighthouseServer("127.0.0.1:0", 1, join_timeout_ms=500, heartbeat_timeout_ms=3000)
        stack.callback(server.shutdown)
        address = f"http://127.0.0.1:{server.address().rpartition(':')[2]}"

        def start(number, name):
            return stack.enter_context(contextlib.closing(Group(number, address, tmp_path / name)))

        survivor = start(0, "survivor")
        survivor.wait_for_steps_with(1)
        victim = start(1, "victim")
        victim.wait_for_steps_with(2)
        victim.close()
        survivor.wait_for_steps_with(1, after=max(victim.steps()))
        returned = start(1, "returned")
        returned.wait_for_steps_with(2)

    model = example.build_model()
    optimizer = example.build_optimizer(model)
    logs = [survivor.steps(), victim.steps() | returned.steps()]
    assert list(logs[0]) == list(range(len(logs[0]))) and min(returned.steps()) in logs[0]
    for step, (groups, _) in logs[0].items():
        losses = [example.loss_on(model, example.batch_of(g, step)) for g in range(groups)]
        for loss, log in zip(losses, logs, strict=False):
            assert step not in log or log[step][1] == pytest.approx(loss.item(), abs=2e-5), step
        optimizer.zero_grad()
        (sum(losses) / groups).backward()
        optimizer.step()
