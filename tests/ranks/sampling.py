"""A fixed sample of the cases that repeat a test on a further device, for when time is short."""

from collections import defaultdict


def left_out_of_sample(items, every):
    """Each file keeps one in `every` of its repeats on each device, and always at least one."""
    repeats = defaultdict(list)
    for item in items:
        mark = item.get_closest_marker("ranks")
        if mark is not None and mark.kwargs.get("repeats"):
            repeats[item.path, mark.kwargs["device"]].append(item)
    left_out = set()
    for (_, device), cases in repeats.items():
        # The two stand-ins for an accelerator take different cases where they can.
        start = 1 if device == "cuda" and len(cases) > 1 and every > 1 else 0
        left_out |= set(cases) - set(cases[start::every])
    return left_out
