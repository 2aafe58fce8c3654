"""`hyper-parallel plan`: which mesh and offload choice fits, and the lines to paste."""

import argparse
import json
from typing import Any

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_OWN = ("command", "run", "json", "batch_size", "sequence_length", "param_dtype", "reduce_dtype")


def count(text: str) -> int:
    """16384, 16,384 or 16_384."""
    first, *thousands = text.split(",")
    if any(len(group) != 3 for group in thousands):
        raise ValueError(text)
    return int(first + "".join(thousands))


def _dtype(text: str) -> str:
    return _DTYPES.get(text.lower(), text.lower())


def add_parser(subparsers: Any) -> None:
    about = "say which mesh and offload choice fits a model; the status is 3 if none does"
    # Options that are left out keep the defaults of the Python function.
    parser = subparsers.add_parser(
        "plan", help=about, description=about, argument_default=argparse.SUPPRESS
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a config.json, or a folder with one")
    add("--devices", type=count, required=True, metavar="N", help="ranks in the job")
    add("--memory", nargs="+", required=True, metavar="SIZE", help="of a device: 80GB, 80 GiB")
    add("--reserve", type=float, metavar="SHARE", help="of device memory to keep free (0.1)")
    add("--json", action="store_true", default=False, help="print JSON")

    add = parser.add_argument_group("the step").add_argument
    add("--sequence-length", type=count, metavar="N", help="tokens; without it, no activations")
    add("--batch-size", type=count, metavar="N", help="sequences a device a micro-batch (1)")
    add("--micro-batches", type=count, metavar="N", help="accumulated in a step (1)")
    add("--gradient-checkpointing", action="store_true", help="recompute each block in backward")
    add("--offload-activations", action="store_true", help="keep saved tensors on the host")
    add("--lora-rank", type=count, metavar="N", help="freeze the model and train adapters")
    dtypes = {"type": _dtype, "choices": list(_DTYPES.values())}
    add("--param-dtype", **dtypes, default="bfloat16", help="to compute in (bfloat16)")
    add("--reduce-dtype", **dtypes, default="float32", help="to reduce gradients in (float32)")

    add = parser.add_argument_group("assumptions about the cluster, not measurements").add_argument
    add("--backend", choices=("nccl", "hccl"), help="(nccl)")
    add("--devices-per-node", type=count, metavar="N", help="(8)")
    add("--host-memory", nargs="+", metavar="SIZE", help="of a node (1TB)")
    add("--node-link", nargs="+", metavar="SPEED", help="between a node's devices (200GB/s)")
    add("--network-link", nargs="+", metavar="SPEED", help="between nodes, a device (25GB/s)")
    add("--host-link", nargs="+", metavar="SPEED", help="between a device and its host (20GB/s)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if "batch_size" in args and "sequence_length" not in args:
        raise ValueError("--batch-size needs --sequence-length.")
    import torch

    from hyper_parallel.planner import plan
    from hyper_parallel.sharding import MixedPrecisionPolicy

    options: dict[str, Any] = {
        name: " ".join(value) if isinstance(value, list) else value  # an unquoted 80 GiB
        for name, value in vars(args).items()
        if name not in _OWN
    }
    if "sequence_length" in args:
        options["batch"] = (getattr(args, "batch_size", 1), args.sequence_length)
    dtypes = (getattr(torch, name) for name in (args.param_dtype, args.reduce_dtype))
    result = plan(**options, mp_policy=MixedPrecisionPolicy(*dtypes))
    print(json.dumps(result.to_dict(), indent=2) if args.json else result)
    return 0 if result.best else 3
