"""The lines to paste. Text from the user goes in through `repr` alone."""

from torch.distributed import fsdp

from hyper_parallel.planner.result import Choice
from hyper_parallel.planner.source import ModelSource


def _policy(policy: fsdp.MixedPrecisionPolicy) -> str:
    defaults = {
        "param_dtype": None,
        "reduce_dtype": None,
        "output_dtype": None,
        "cast_forward_inputs": True,
        "apply_grad_on_fp32_main_grad": False,
    }
    values = {name: getattr(policy, name, default) for name, default in defaults.items()}
    given = [f"{name}={value!r}" for name, value in values.items() if value != defaults[name]]
    if getattr(policy, "param_dtype_override_fn", None) is not None:
        given.append("param_dtype_override_fn=your_param_dtype_override_fn")
    return f"hp.MixedPrecisionPolicy({', '.join(given)})"


def _is_on_meta(source: ModelSource) -> bool:
    """Only `load_pretrained` starts adapters that are."""
    return source.lora is None or source.weights is not None


def _build(source: ModelSource) -> list[str]:
    config = f"transformers.{source.config_class}"
    if source.config_file is None:
        config += f".from_pretrained({source.name!r})"
    else:
        config += f".from_dict(json.loads(Path({str(source.config_file)!r}).read_bytes()))"
    kind = f"transformers.{source.model_class}"
    line = f"model = {kind}(config).float()"
    if source.lora is not None:
        rank, dtype = source.lora
        adapters = f'peft.LoraConfig(r={rank}, target_modules="all-linear")'
        line = f"model = peft.get_peft_model({kind}(config).to({dtype}), {adapters})"
    if _is_on_meta(source):
        return [f"config = {config}", 'with torch.device("meta"):', f"    {line}"]
    return [f"config = {config}", "torch.manual_seed(0)", line]


def lines_to_paste(
    choice: Choice,
    source: ModelSource | None,
    policy: fsdp.MixedPrecisionPolicy,
    checkpointing: str | None,
    offload_activations: bool = False,
) -> str:
    """Without a `source`, they start from a module named `model`."""
    lines = []
    if source is not None and source.config_file is not None:
        lines += ["import json", "from pathlib import Path", ""]
    lines += ["import peft"] if source is not None and source.lora else []
    lines += ["import torch", *(["import transformers"] if source else [])]
    lines += ["import hyper_parallel as hp", ""]
    lines += _build(source) if source else []
    if checkpointing:
        lines.append(f"model.{checkpointing}()")
    lines += [
        "accelerator = torch.accelerator.current_accelerator(check_available=True)",
        'device = accelerator.type if accelerator else "cpu"',
    ]
    shape, arguments = (choice.replicate, choice.shard), ["model", "mp_policy=precision"]
    if shape != (1, 1):  # one device needs no mesh, and so no launcher
        names = '("replicate", "shard")'
        lines.append(f"mesh = hp.init_device_mesh(device, {shape}, mesh_dim_names={names})")
        arguments.insert(1, "mesh")
    if choice.offload == "all":
        arguments.append("offload_policy=hp.CPUOffloadPolicy()")
    if offload_activations:
        arguments.append("offload_activations=True")
    lines += [f"precision = {_policy(policy)}", f"hp.auto_shard({', '.join(arguments)})"]
    if source is not None and source.weights is not None:
        lines.append(f"hp.load_pretrained(model, {source.weights!r})")
    elif source is not None and _is_on_meta(source):
        storage_device = '"cpu"' if choice.offload == "all" else "device"
        lines += [f"model.to_empty(device={storage_device})", "model.init_weights()"]
    overlap = ", overlap=True" if choice.offload == "all" else ""
    optimizer = f"hp.optim.AdamW(model.parameters(){overlap})"
    if choice.offload == "optimizer":
        optimizer = f"hp.swap_optimizer({optimizer})"
    return "\n".join([*lines, f"optimizer = {optimizer}"])
