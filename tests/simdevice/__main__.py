"""Build the simulated device ahead of the tests: `python -m tests.simdevice`."""

from . import build, unavailable_reason

if __name__ == "__main__":
    reason = unavailable_reason()
    print(f"The simulated device was not built: {reason}" if reason else build())
