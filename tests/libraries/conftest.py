"""All models and data here are made on the spot, so the libraries are kept off the network."""

import os

os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    USE_HF="1",  # or ms-swift turns to ModelScope's hub, which has no such switch
)
