"""What `make gpu-check` runs. DEVICE=cpu rehearses it on small inputs, to check its code."""

import os

import torch

DEVICE = torch.device("cpu" if os.environ.get("DEVICE") == "cpu" else "cuda:0")
ON_GPU = DEVICE.type == "cuda"
