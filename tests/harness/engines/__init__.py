"""How the tests wrap a model in an engine, take a step, and read whole weights and gradients.

`ENGINES[name](model)` is an `Engine`. A pipeline needs a model in stages, so DeepSpeed's and
Megatron's are in their own modules.
"""

from functools import partial
from importlib.util import find_spec

from torch.nn.parallel import DistributedDataParallel

from tests.harness.engines.pytorch import PyTorch, sharded

ALONE = partial(PyTorch, lambda model: model)
ENGINES = {"DDP": partial(PyTorch, DistributedDataParallel), "FSDP2": partial(PyTorch, sharded)}
if find_spec("deepspeed"):
    from tests.harness.engines.deepspeed import zero

    ENGINES |= {f"ZeRO {stage}": partial(zero, stage) for stage in range(4)}
