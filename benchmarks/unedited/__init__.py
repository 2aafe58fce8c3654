"""Jobs written for FSDP2 and accelerate, which `scripts/bench switching` launches."""
