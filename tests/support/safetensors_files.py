"""safetensors' own reader and writer. Without that library a test skips where it calls them."""

import pytest


def load_file(*args, **kwargs):
    return pytest.importorskip("safetensors.torch").load_file(*args, **kwargs)


def save_file(*args, **kwargs):
    pytest.importorskip("safetensors.torch").save_file(*args, **kwargs)
