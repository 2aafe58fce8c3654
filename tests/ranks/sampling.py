"""A fixed sample of the cases that repeat a test on a further device, for when time is short."""

import zlib
from collections import defaultdict


def left_out_of_sample(items, every):
    """Each file keeps one in `every` of its repeats, and at least one, on one of their devices."""
    repeats = defaultdict(lambda: defaultdict(list))
    for item in items:
        mark = item.get_closest_marker("ranks")
        if mark is not None and mark.kwargs.get("repeats"):
            repeats[item.path][mark.kwargs["device"]].append(item)
    left_out = set()
    for path, by_device in repeats.items() if every > 1 else ():
        device = sorted(by_device)[zlib.crc32(path.name.encode()) % len(by_device)]
        start = device == "cuda" and len(by_device[device]) > 1  # the first is often the longest
        left_out.update(*by_device.values())
        left_out.difference_update(by_device[device][start::every])
    return left_out
