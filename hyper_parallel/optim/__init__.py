"""Clipping, our optimizers, and optimizer state that leaves the device.

`clip.py` joins `gradients.py` and `norm.py`. `adamw.py` is torch's class over `adamw_step.py`.
`mover.py` alone decides where state lives, for `offload.py` and `swapping/`. `trial.py` alone
tries an unknown optimizer. `whole/` has the optimizers that need whole tensors.
"""

from hyper_parallel.optim.adamw import AdamW
from hyper_parallel.optim.whole.muon import Muon
from hyper_parallel.optim.whole.optimizer import WholeTensorOptimizer

__all__ = ["AdamW", "Muon", "WholeTensorOptimizer"]
