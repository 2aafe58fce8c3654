"""A package, so that pytest imports it as `tests.mindspore` and not as `mindspore`."""
