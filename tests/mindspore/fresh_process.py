"""Reports what importing the package asks for, and how much memory swapped training keeps."""

import json
import sys
from typing import Any

import psutil
from mindspore import nn, ops

from tests.mindspore.support import equal_params, make_params, train

COUNT, NUMEL = 32, 2**20


class ImportLog(list[str]):
    """Notes each attempt, since torch need not be installed for one to be made."""

    def find_spec(self, name: str, *args: Any) -> None:
        self.append(name)


def main() -> None:
    imports = ImportLog()
    sys.meta_path.insert(0, imports)
    from hyper_parallel.mindspore import swap_optimizer

    process, copies, alive = psutil.Process(), {}, []
    gradients = (ops.ones(NUMEL),) * COUNT
    for cls in (nn.Adam, nn.AdamWeightDecay):
        train(swap_optimizer(cls(make_params())), 0)  # Loads the kernels.
        params = equal_params(COUNT, NUMEL)
        before = process.memory_info().rss
        alive.append(swap_optimizer(cls(params)))
        for _ in range(3):
            alive[-1](gradients)
        copies[cls.__name__] = (process.memory_info().rss - before) / (COUNT * NUMEL * 8)
    print(json.dumps({"imports": imports, "copies of the state": copies}))


if __name__ == "__main__":
    main()
