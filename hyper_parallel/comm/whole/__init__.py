"""Whole tensors to and from ranks.

`Mover` alone packs, stages and sends. The other files only work out which boxes go where: `gather`
to one rank or to all, `scatter` from one rank, and `owners` to a different rank for each tensor.
"""
