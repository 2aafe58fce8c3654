"""Consolidation, state dicts, saving and loading.

The files here are the entry points, and the thread and memory of non-blocking saves. Below them,
each sub-package imports only from later ones: `writing` and `reading`, `optimizer`, `model`,
`huggingface`, `format`, `tensors` and `storage`.
"""
