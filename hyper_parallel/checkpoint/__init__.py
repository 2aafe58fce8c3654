"""Consolidation, state dicts, saving and loading.

The files here are the entry points, and what only saving needs. Below them, each sub-package
imports only from later ones: `optimizer`, `model`, `huggingface`, `format`, `tensors`.
"""
