"""Runs a script on torch's own FSDP2, which accelerate leaves out on a CPU unless it is patched."""

import runpy
import sys

import accelerate.state

from hyper_parallel.integrations.fsdp2 import adapt_accelerate

adapt_accelerate(accelerate.state)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
