import os

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("DS_ACCELERATOR", "cpu")

import torch

# Ranks are forked from this process, and a fork does not inherit OpenMP's threads.
torch.set_num_threads(1)
