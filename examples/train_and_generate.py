"""Alternates training with generation on the same devices, as reinforcement learning does.

    torchrun --nproc-per-node 2 examples/train_and_generate.py

A tiny policy learns to count. In each round a separate, unsharded copy (standing in for an
inference engine) has the device to itself and samples; the best samples are then trained on.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

import hyper_parallel as hp

WORDS, LENGTH, SAMPLES = 12, 8, 128


def build() -> nn.Sequential:
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(2))
    return nn.Sequential(nn.Embedding(WORDS, 64), *blocks, nn.Linear(64, WORDS))


@torch.no_grad()
def generate(weights: dict[str, torch.Tensor], device: torch.device) -> torch.Tensor:
    engine = build()
    engine.load_state_dict(weights)
    engine.to(device)
    tokens = [torch.randint(WORDS, (SAMPLES,))]
    for _ in range(LENGTH):
        chances = engine(tokens[-1].to(device)).softmax(-1).cpu()
        tokens.append(chances.multinomial(1).squeeze(1))
    return torch.stack(tokens, dim=1)


def main(rounds: int) -> None:
    model = build()
    for module in model[1], model[2], model:
        hp.fully_shard(module)
    device = model.get_parameter("0.weight").device
    optimizer = hp.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(dist.get_rank())
    rewards = []
    for _ in range(rounds):
        whole = hp.get_model_state_dict(model, options=hp.StateDictOptions(full_state_dict=True))
        weights = {name: whole.pop(name).cpu() for name in list(whole)}
        with hp.offloaded(model, optimizer):
            tokens = generate(weights, device)

        reward = (tokens[:, 1:] == (tokens[:, :-1] + 1) % WORDS).float().mean(1)
        best = tokens[reward.topk(SAMPLES // 4).indices].to(device)
        logits = model(best[:, :-1])
        nn.functional.cross_entropy(logits.flatten(0, 1), best[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        rewards.append(reward.mean().item())
    if dist.get_rank() == 0:
        print(f"reward {rewards[0]:.2f} -> {rewards[-1]:.2f}")
    dist.barrier()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Alternates training with generation.")
    parser.add_argument("--rounds", type=int, default=30)
    main(parser.parse_args().rounds)
    dist.destroy_process_group()
