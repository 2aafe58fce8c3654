"""Trains and saves under offload only after its main thread has ended. Its argument is a folder."""

import atexit
import sys
import threading


def train_and_save(name):
    torch.sim.set_device(0)
    for model, twins in ("warm", warm), ("fresh", start()):
        twins.train(steps=2, micro_batches=2)
        hp.save_checkpoint(f"{sys.argv[1]}/{name}-{model}", twins.model, blocking=False)
    print(name, flush=True)


atexit.register(train_and_save, "after-our-handlers")

import torch  # noqa: E402

import hyper_parallel as hp  # noqa: E402
from tests import simdevice  # noqa: E402
from tests.support.oracle import Twins, mesh_of  # noqa: E402


def start():
    twins = Twins().sharded(mesh_of("sim"), offload_policy=hp.CPUOffloadPolicy())
    twins.optimizers = [
        hp.optim.AdamW(twins.model.parameters(), eps=1e-3, overlap=True),
        torch.optim.AdamW(twins.plain.parameters(), eps=1e-3),
    ]
    return twins


def outlive_the_main_thread():
    threading.main_thread().join()
    train_and_save("thread")
    atexit.register(train_and_save, "before-our-handlers")


simdevice.install()
torch.distributed.init_process_group(
    "simccl", store=torch.distributed.HashStore(), rank=0, world_size=1
)
warm = start().train(steps=1)
threading.Thread(target=outlive_the_main_thread).start()
