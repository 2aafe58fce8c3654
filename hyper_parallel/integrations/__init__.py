"""Teaches accelerate, transformers and peft about sharded models.

Left alone, they wrap such a model in DDP and save rank 0's shards as if they were the whole. They
offer no hook for either, so a few of their methods are replaced. Each replacement calls the
original, and changes nothing for a plain model or one that was sharded through `replace_fsdp2`.

docs/patches.md lists them. Importing this package loads nothing of theirs.
"""
