"""Run by torchrun: every loss and exchange against the dense result, on NCCL or on gloo."""

import os
import sys

import torch
import torch.distributed as dist

from tests.harness.batches import SCALARS, every_option, gradients
from tests.harness.compare import TOLERANCE, assert_equal


def check(batch, dtype, device, exchange):
    rank, size = dist.get_rank(), dist.get_world_size()
    arguments, (expected, whole) = batch.local(rank, dtype, device=device), batch.dense(dtype)
    value = batch.call(arguments, exchange=exchange)
    what = f"{batch} in {dtype} by {exchange}"
    assert_equal(value, expected, TOLERANCE[dtype], what)
    for name, gradient in gradients(value, arguments).items():
        found = gradient.cpu() / (1 if name in SCALARS else size)
        error = (found - batch.share(name, whole[name], rank)).norm()
        assert error <= TOLERANCE[dtype] * whole[name].norm(), f"gradient of {name} in {what}"


def main(kind):
    device = torch.device(kind, int(os.environ["LOCAL_RANK"]) if kind == "cuda" else None)
    if kind == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if kind == "cuda" else "gloo")
    size = dist.get_world_size()
    for split in ([6] * size, [(5, 0, 9)[rank % 3] for rank in range(size)]):
        for batch in every_option(split):
            for exchange in ("gather", "sliced", "ring", "bidir"):
                for dtype in TOLERANCE:
                    check(batch, dtype, device, exchange)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
