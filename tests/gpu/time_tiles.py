"""Checks and times each candidate of `triton_configs`. Its argument is the number of rows."""

import sys
from functools import partial

import torch
import torch.nn.functional as F

from mpcl.kernels import Block, Grads, Labels, LogitSums, Lse, Operand, Runs, Softmax, trial
from mpcl.kernels import triton_configs as configs
from mpcl.kernels.triton_kernel import TritonKernel
from mpcl.tools.bench.meters import seconds
from tests.gpu import DEVICE, ON_GPU

WIDTH = 768 if ON_GPU else 64


def methods(rows):
    """In the order of the epilogues: how many matmuls it makes, and a call of it."""
    a, b = (F.normalize(torch.randn(rows, WIDTH, device=DEVICE)).bfloat16() for _ in range(2))
    scale, kernel = torch.tensor(10.0, device=DEVICE), TritonKernel(a)
    block = Block(Operand(a), Operand(b), scale, Labels(Runs(rows, rows, DEVICE), range(rows), 0))
    lses = [Lse.empty([rows], scale) for _ in range(2)]
    softmax = Softmax(scale.new_zeros(rows), scale.new_full([rows], -5.0))
    grads = Grads(*scale.new_zeros(2, rows, WIDTH))
    return [
        (1, partial(kernel.logsumexp, block, *lses, LogitSums())),
        (3, partial(kernel.softmax_backward, block, softmax, softmax, None, 0.0, grads)),
        (3, partial(kernel.sigmoid_loss, block, -scale, LogitSums(), grads)),
    ]


def main(rows):
    calls, failed = methods(rows), False
    for index in range(configs.MOST_CANDIDATES):
        with configs.forced_candidate(index):
            if problem := trial.disagreement(TritonKernel, DEVICE, torch.bfloat16):
                print(f"candidate {index} is WRONG: {problem}")
                failed = True
                continue
            for epilogue, (matmuls, call) in enumerate(calls):
                config = configs.choose_config(call.args[0].a.features, epilogue, False)
                best = min(seconds(call, DEVICE) for _ in range(5 if ON_GPU else 1))
                speed = matmuls * 2 * rows**2 * WIDTH / best / 1e12
                print(f"{call.func.__name__:17}{best * 1e3:8.2f} ms{speed:6.0f} TFLOP/s  {config}")
    return failed


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
