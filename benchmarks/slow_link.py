"""How much communication hides behind computation, between two hosts on a rate-limited link.

Three times are measured in turn: `compute`, a step with no communication; `wire`, the bytes that an
arm sends in a step, exchanged with nothing else going on; and the arm's real step. Then

    hidden = 1 - (step - compute) / wire

This bills all of an arm's own work, its copies and the kernel's TCP too, as exposed communication,
so it can be negative. A second figure leaves that out, by also timing both on the unlimited link:

    delay hidden = 1 - (step - fast step) / (wire - fast wire)

Replicas that hold the whole model have nothing to send before backward, and cannot step until it
has arrived. For them `backward / wire` is the most that any implementation could hide.
"""

import functools
import statistics

import torch
import torch.distributed as dist

from benchmarks.arms import ARMS, Limit, Trainer, check_losses_agree
from benchmarks.cases import Case, Result
from benchmarks.namespaces import bytes_sent, limit_sending
from benchmarks.timing import Timed, interleave
from hyper_parallel.comm.ranks import RankSet


def bytes_a_step(trainer: Trainer) -> int:
    for _ in range(2):  # the first steps also agree on the plan and make the replicas equal
        trainer.step()
    dist.barrier()
    before = bytes_sent()
    trainer.step()
    dist.barrier()
    return RankSet.world().max([bytes_sent() - before])[0]


def exchange(sent: torch.Tensor, received: torch.Tensor) -> None:
    peer = 1 - dist.get_rank()
    both_ways = [dist.P2POp(dist.irecv, received, peer), dist.P2POp(dist.isend, sent, peer)]
    for work in dist.batch_isend_irecv(both_ways):
        work.wait()


def backward_alone(trainer: Trainer) -> Timed:
    losses = []

    def forward() -> None:
        trainer.model.zero_grad()
        losses.append(trainer.forward())

    return Timed(lambda: losses.pop().backward(), forward)


def hidden_share(step: float, compute: float, wire: float) -> float:
    return 1 - (step - compute) / wire


def measure_slow_link(case: Case) -> Result:
    trainers = {arm: ARMS[arm](case) for arm in case.arms}
    sent = {arm: bytes_a_step(trainer) for arm, trainer in trainers.items()}
    wires = {
        arm: functools.partial(exchange, *torch.zeros(2, size, dtype=torch.uint8))
        for arm, size in sent.items()
    }
    arms = {"compute": Timed(Limit(case).step)}
    if case.mesh[-1] == 1:
        arms["backward alone"] = backward_alone(Limit(case))

    def median_ms(timed: Timed) -> float:
        return statistics.median(interleave({"": timed}, 7, case.device, warmup=1)[""])

    # One link for all, set by the arm that sends least, then corrected for what TCP really gets.
    leanest = min(sent, key=sent.__getitem__)
    wanted_ms = case.link_load * median_ms(arms["compute"])
    rate = sent[leanest] * 1000 / wanted_ms
    limit_sending(rate)
    rate *= median_ms(Timed(wires[leanest])) / wanted_ms

    for suffix, limit in (("", rate), (", fast link", None)):
        set_link = functools.partial(limit_sending, limit)
        for arm, trainer in trainers.items():
            arms[f"{arm}{suffix}"] = Timed(trainer.step, set_link)
            arms[f"{arm}'s wire{suffix}"] = Timed(wires[arm], set_link)
    result = Result(case.label, interleave(arms, case.rounds, case.device, 1), compared=False)
    check_losses_agree(case, trainers)

    ms = result.median_ms
    result.figures["link, Mbit/s"] = rate * 8 / 1e6
    for arm in case.arms:
        wire, fast_wire = ms[f"{arm}'s wire"], ms[f"{arm}'s wire, fast link"]
        delay_hidden = hidden_share(ms[arm], ms[f"{arm}, fast link"], wire - fast_wire)
        result.figures |= {
            f"{arm}: MiB sent a step": sent[arm] / 2**20,
            f"{arm}: % hidden": 100 * hidden_share(ms[arm], ms["compute"], wire),
            f"{arm}: % of the link's delay hidden": 100 * delay_hidden,
        }
        if "backward alone" in ms:
            most = min(1, ms["backward alone"] / wire)
            result.figures[f"{arm}: % that could be hidden"] = 100 * most
    return result
