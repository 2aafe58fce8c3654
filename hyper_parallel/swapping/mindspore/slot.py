"""One state tensor that moves between the host and the device."""

import numpy as np
from mindspore import Parameter, Tensor


class SwappedParameter:
    """Pairs the parameter that the kernels update with a host twin that holds it between steps.

    Both directions rebind `.data`. The alternatives fail silently in MindSpore: resizing a storage
    frees nothing and drops later writes, and `to("CPU")` may alias.
    """

    def __init__(self, working: Parameter) -> None:
        self.working = working
        self.host = Parameter(_copy(working), working.name, working.requires_grad)
        self._release()

    def swap_in(self) -> None:
        """Give the working parameter the host's values."""
        self.working.data = _copy(self.host)

    def swap_out(self) -> None:
        """Save the working parameter's values on the host, and free its memory."""
        self.host.data = _copy(self.working)
        self._release()

    def _release(self) -> None:
        self.working.data = Tensor(np.empty(0), self.working.dtype)


def _copy(tensor: Tensor) -> Tensor:
    """A copy in host memory, where MindSpore leaves it until a kernel reads it."""
    return Tensor(tensor.asnumpy())
