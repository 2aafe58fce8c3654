"""Runs one job on FSDP2 and then on ours, in the same ranks."""

import os
import sys

from torch.distributed import _composable_state
from torch.distributed.fsdp import FSDPModule

import hyper_parallel as hp
from hyper_parallel.integrations import fsdp2, patching
from tests.support.oracle import whole


def let_accelerate_shard_on_the_cpu():
    """FSDP2's run needs the patch that `replace_fsdp2` brings, or it would be DDP's."""
    if "accelerate.state" not in patching.patches:
        fsdp2.adapt_accelerate(sys.modules["accelerate.state"])


def forget_accelerate():
    sys.modules["accelerate.state"].AcceleratorState._reset_state(reset_partial_state=True)
    for name in [name for name in os.environ if name.startswith(("FSDP_", "ACCELERATE_"))]:
        del os.environ[name]


def switch():
    """Trainers keep their models alive, and `replace_fsdp2` refuses to start beside FSDP2's."""
    _composable_state._module_state_mapping.clear()
    hp.replace_fsdp2()


def sharder_of(model):
    """Who has sharded it: "ours", "FSDP2", "both" or "nobody"."""
    kinds = {isinstance(m, hp.HSDPModule) for m in model.modules() if isinstance(m, FSDPModule)}
    return {(): "nobody", (False,): "FSDP2", (True,): "ours"}.get(tuple(kinds), "both")


def trained_weights(model):
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return {
        name.replace("_checkpoint_wrapped_module.", ""): whole(param).clone()
        for name, param in model.named_parameters()
        if param.requires_grad
    }
