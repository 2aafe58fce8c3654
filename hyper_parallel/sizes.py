"""Sizes and speeds as people type them."""

import math
import re

_SIZE = re.compile(
    r"(?P<number>\d+(?:[.,]\d*)?|\.\d+)\s*"
    r"(?:(?P<prefix>[kmgtp])(?P<binary>i)?)?(?P<unit>b|bytes?|bits?)?(?P<rate>/s|/sec|ps)?",
    re.IGNORECASE | re.ASCII,
)
RESERVE = 0.1
"""The share of a device's memory that is left for the runtime, collectives and fragmentation."""
LARGEST_COUNT = 1 << 20
_LEAST_BARE_NUMBER = 1 << 16  # nobody means 80 bytes


def parse_size(name: str, given: object, *, rate: bool = False) -> int:
    """Bytes, or with `rate` bytes a second. GB and G are 10**9, GiB and Gi are 2**30."""
    example = "'25GB/s' or '200Gbit/s'" if rate else "'80GB' or '80GiB'"

    def refuse(why: str) -> ValueError:
        return ValueError(f"{name} is {given!r}, which {why}. Write it like {example}.")

    if isinstance(given, int | float) and not isinstance(given, bool):
        if not (math.isfinite(given) and given >= _LEAST_BARE_NUMBER):
            raise refuse("is no plausible number of bytes")
        return int(given)
    found = _SIZE.fullmatch(" ".join(given.split())) if isinstance(given, str) else None
    if found is None:
        raise refuse("is not a size")
    prefix, unit = (found["prefix"] or "").lower(), found["unit"] or ""
    if re.fullmatch(r"\d{1,3},\d{3}", found["number"]):
        raise refuse("has a comma that may mark thousands or a fraction")
    value = float(found["number"].replace(",", "."))
    if prefix:
        value *= (1024 if found["binary"] else 1000) ** (1 + "kmgtp".index(prefix))
    elif not unit and value < _LEAST_BARE_NUMBER:
        raise refuse("has no unit")
    in_bits = unit.lower().startswith("bit")
    if not rate and (in_bits or found["rate"]):
        raise refuse("is not a number of bytes")
    if rate and unit == "b":
        in_bits = found["rate"] == "ps" or (found["prefix"] or "").isupper()
        if not in_bits:
            raise refuse("may mean bits or bytes")
    if rate and not unit and prefix:
        raise refuse("may mean bits or bytes")
    value /= 8 if in_bits else 1
    if not 1 <= value < math.inf:
        raise refuse("is out of range")
    return int(value)


def parse_budget(memory: object) -> int | str | None:
    """A memory budget in bytes. "auto" and `None` stay as they are."""
    if isinstance(memory, str) and memory.strip().lower() == "auto":
        return "auto"
    return None if memory is None else parse_size("memory", memory)


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= LARGEST_COUNT:
        raise ValueError(f"{name} must be an integer from 1 to {LARGEST_COUNT:,}, not {value!r}.")


def at_least(nbytes: float) -> str:
    """Rounded up, so that typing it back in does fit."""
    unit, name = (2**30, "GiB") if nbytes >= 2**30 else (2**20, "MiB")
    return f"{math.ceil((nbytes + 2) / unit * 10) / 10:.1f} {name}"
