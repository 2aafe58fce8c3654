"""Whole training steps, and the clip and optimizer step alone. These run on every rank."""

import functools
from collections.abc import Callable

from benchmarks.arms import ARMS, Trainer, check_losses_agree
from benchmarks.cases import Case, Result
from benchmarks.memory import peak_bytes
from benchmarks.timing import Timed, interleave
from hyper_parallel.comm.ranks import RankSet


def peak_mib(case: Case, arm: Callable[[Case], Trainer]) -> float:
    def train(trainer: Trainer) -> None:
        for _ in range(3):  # the second has optimizer state, and the third reuses pooled buffers
            trainer.step()

    return RankSet.world().max([peak_bytes(lambda: arm(case), train, case.device)])[0] / 2**20


def measure_steps(case: Case) -> Result:
    peaks = {arm: peak_mib(case, ARMS[arm]) for arm in case.arms} if case.memory else {}
    trainers = {arm: ARMS[arm](case) for arm in case.arms}
    arms = {arm: Timed(trainer.step) for arm, trainer in trainers.items()}
    samples = interleave(arms, case.rounds, case.device)
    if not case.fake_peers:
        check_losses_agree(case, trainers)
    return Result(case.label, samples, peaks)


def measure_updates(case: Case) -> Result:
    def new_gradients(trainer: Trainer) -> None:
        trainer.optimizer.zero_grad()
        trainer.compute_gradients()

    trainers = {arm: ARMS[arm](case) for arm in case.arms}
    arms = {
        arm: Timed(trainer.update, functools.partial(new_gradients, trainer))
        for arm, trainer in trainers.items()
    }
    result = Result(case.label, interleave(arms, case.rounds, case.device))
    check_losses_agree(case, trainers)
    medians = result.median_ms
    if {"ours-adamw", "flat"} <= set(medians):
        result.figures["ours-adamw's time over flat's"] = medians["ours-adamw"] / medians["flat"]
    return result
