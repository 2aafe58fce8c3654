"""The only code that tells devices apart: streams, events, pinned memory, capabilities."""
