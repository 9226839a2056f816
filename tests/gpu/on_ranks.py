"""Run by torchrun, under TF32: every loss and exchange against the dense result, and `mpcl check`.

NCCL needs a GPU for each rank. With fewer, the ranks share the first over gloo.
"""

import os
import sys

import torch
import torch.distributed as dist

from mpcl.tools import cli
from tests.gpu import DEVICE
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


def main():
    has_own_gpu = DEVICE.type == "cuda" and torch.cuda.device_count() >= int(
        os.environ["WORLD_SIZE"]
    )
    if not has_own_gpu:
        os.environ["LOCAL_RANK"] = "0"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_own_gpu else DEVICE
    # No `set_device`: the losses must find the GPU from their inputs.
    dist.init_process_group("nccl" if has_own_gpu else "gloo")
    torch.backends.cuda.matmul.allow_tf32 = True
    size = dist.get_world_size()
    for split in ([6] * size, [(5, 0, 9)[rank % 3] for rank in range(size)]):
        for batch in every_option(split):
            for exchange in ("gather", "sliced", "ring", "bidir"):
                for dtype in TOLERANCE:
                    check(batch, dtype, device, exchange)
    return cli.main(["check", "--device", device.type, "--payload", "8"])


if __name__ == "__main__":
    sys.exit(main())
