"""A fixed sample of the cases that repeat a test on a further device, for when time is short."""

import zlib
from collections import defaultdict


def left_out_of_sample(items, every):
    """Each file keeps one in `every` of its repeats, on either `sim` or `cuda`."""
    repeats = defaultdict(lambda: defaultdict(list))
    for item in items:
        mark = item.get_closest_marker("ranks")
        if mark is not None and mark.kwargs.get("repeats"):
            repeats[item.path][mark.kwargs["device"]].append(item)
    left_out = set()
    for path, by_device in repeats.items() if every > 1 else ():
        # By its name alone, since the run on `sim` does not collect the cases for `cuda`.
        device = "sim" if "sim" in by_device and zlib.crc32(path.name.encode()) % 2 else "cuda"
        start = device == "cuda" and len(by_device[device]) > 1  # the first is often the longest
        left_out.update(*by_device.values())
        left_out.difference_update(by_device[device][start::every])
    return left_out
