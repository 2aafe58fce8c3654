"""All models and data here are made on the spot, so the libraries are kept off the network."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"
