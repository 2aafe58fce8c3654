"""torchtitan's own trainer on one of its debug recipes, with stand-ins for what needs a GPU.

Those are the attention kernel, an uneven all-to-all and the device's memory statistics. Nothing is
compiled.
"""

import json
import random
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional

LENGTH, WORDS = 16, 200

# torchtitan settles on its device as it is imported, and takes CUDA if it finds none.
torch._utils._get_available_device_type = lambda: "cpu"
vars(torch.cpu).update(
    get_device_name=lambda device: "cpu",
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
)

from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.distributed import utils as distributed_utils  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402
from torchtitan.tools import utils  # noqa: E402
from torchtitan_recipes.tests.models import deepseek_v3, llama3  # noqa: E402

RECIPES = {"llama3": llama3.llama3_debugmodel, "deepseek_v3": deepseek_v3.deepseek_v3_debugmodel}


def attend(query, key, value, starts, *_, scale=None, enable_gqa=False, **options):
    """Causal within each of the packed documents."""
    document = torch.bucketize(torch.arange(len(query)), starts, right=True)
    mask = (document[:, None] == document).tril()
    heads = [each.transpose(0, 1).float() for each in (query, key, value)]
    out = functional.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=enable_gqa)
    return out.transpose(0, 1).contiguous()


def all_to_all(outputs, inputs, group):
    """gloo takes unequal sizes only in the form with one tensor."""
    received, sizes = torch.cat(outputs), [[len(t) for t in each] for each in (outputs, inputs)]
    dist.all_to_all_single(received, torch.cat(inputs), *sizes, group=group)
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part)


attention.varlen_attn, dist.all_to_all = attend, all_to_all
utils.get_local_device = lambda: torch.device("cpu")
distributed_utils.set_pg_timeouts = lambda *args, **kwargs: None  # its barrier names a GPU


def write_assets(folder):
    """The recipes read a tokenizer and texts from torchtitan's checkout, which its wheel lacks."""
    assets = Path(folder, "tests/assets")
    for part in ("tokenizer", "c4_test"):
        (assets / part).mkdir(parents=True)
    words = ["<s>", "</s>", *(f"w{index}" for index in range(WORDS))]
    model = {"type": "WordLevel", "vocab": {w: i for i, w in enumerate(words)}, "unk_token": "w0"}
    description = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (assets / "tokenizer/tokenizer.json").write_text(json.dumps(description))
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    (assets / "tokenizer/tokenizer_config.json").write_text(json.dumps(ends))
    draw = random.Random(0)
    texts = (" ".join(draw.choices(words[2:], k=draw.randint(8, 30))) for _ in range(400))
    (assets / "c4_test/data.json").write_text("\n".join(json.dumps({"text": t}) for t in texts))


def build(recipe, folder, **degrees):
    config = RECIPES[recipe](LENGTH, parallelism=ParallelismConfig(**degrees))
    config.dump_folder, config.model.local_compile_regions = str(folder), []
    config.training.steps, config.training.disable_cuda_graphs = 3, True
    config.training.mixed_precision_param = "float32"
    config.training.num_tokens_per_microbatch_per_dp_rank = 2 * LENGTH
    config.debug.seed = 0
    return config.build()


def train(trainer):
    """Returns this rank's gradients at each step of each optimizer."""
    gradients = []

    def record(optimizer, *_):
        params = (p for group in optimizer.param_groups for p in group["params"])
        gradients.append([param.grad.to_local().clone() for param in params])

    for optimizer in trainer.engine.optim.optimizers:
        optimizer.register_step_pre_hook(record)
        for group in optimizer.param_groups:  # or Adam makes whole steps of rounding errors
            group["eps"] = 1e-4
    trainer.train()
    trainer.close()
    dist.barrier()
    return gradients
