import subprocess
import sys
from pathlib import Path

import torch


def test_every_loss_and_exchange_on_all_the_gpus():
    """Under torchrun, since a forked rank cannot use CUDA. With one GPU nothing is exchanged."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    job = [f"--nproc-per-node={torch.cuda.device_count()}", "-m", "tests.gpu.on_ranks", "cuda"]
    subprocess.run(torchrun + job, cwd=Path(__file__).parents[2], check=True, timeout=240)
