"""Command-line options that `scripts/bench` and `scripts/check-device` share."""

import argparse
import os
from collections.abc import Callable, Collection

import torch

from benchmarks.models import WORKLOADS


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        for name in text.split(","):
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return text.split(",")

    return parse


def add_shared_options(parser: argparse.ArgumentParser, device: str) -> None:
    add = parser.add_argument
    add("--device", default=device, help="cpu, cuda, npu or sim (default: %(default)s)")
    add("--ranks", type=positive, help="default: 2, or one for each accelerator")
    add("--threads", type=positive, help="a rank (default: 1, or its share beside an accelerator)")
    add("--workloads", type=some_of(WORKLOADS), help=f"some of {','.join(WORKLOADS)}")
    add("--rounds", type=positive, help="timed rounds, after the warm-up")


def fit_to_device(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Check the device, and choose the ranks and threads that were left open."""
    if args.device in ("cpu", "sim"):
        args.ranks, args.threads = args.ranks or 2, args.threads or 1
        return
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != args.device:
        parser.error(f"torch {torch.__version__} finds no {args.device} device")
    present = torch.accelerator.device_count()
    args.ranks = args.ranks or present
    if args.ranks > present:
        parser.error(f"--ranks {args.ranks} needs as many devices, and there are {present}")
    args.threads = args.threads or max((os.cpu_count() or 1) // args.ranks, 1)
