"""Real DeepSpeed engines around the test towers, trained by SGD so that updates show gradients."""

import logging

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

from mpcl.integrations.deepspeed import PipelineLoss, cached_backward
from tests.harness.compare import assert_equal
from tests.layouts.towers import CLIP, OneProcess, Towers, merged

# On the CPU, DeepSpeed would first spend a minute compiling a collective of its own.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.utils.logger.setLevel(logging.ERROR)

LEARNING_RATE = 0.5


def initialize(model, stage=0, zero=None, mpu=None, **settings):
    """A setting of None is left out of the config."""
    zero = {"stage": stage, "reduce_bucket_size": 200, "allgather_bucket_size": 200} | (zero or {})
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 100}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
    } | settings
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return deepspeed.initialize(
        model=model,
        optimizer=torch.optim.SGD(learned, lr=LEARNING_RATE),
        config={key: value for key, value in config.items() if value is not None},
        mpu=mpu,
    )[0]


def allow_fp16():
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True


def pipeline(stages, case=CLIP, layers=None, loss=None, module=None, microbatches=3, **settings):
    """An engine and its PipelineLoss. `module` holds the PipelineModule's options."""
    deepspeed.init_distributed("gloo")
    loss = loss or PipelineLoss(case.loss())
    layers = layers or list(Towers(case, torch.float32))
    options = {"num_stages": stages, "partition_method": "uniform", "loss_fn": loss}
    model = PipelineModule(layers, **options | (module or {}))
    return initialize(model, gradient_accumulation_steps=microbatches, **settings), loss


def pairs(engine, batch):
    """This rank's iterator of (inputs, labels). A middle stage has none."""
    if engine.is_first_stage() or engine.is_last_stage():
        return ((chunk, chunk[2]) for chunk in batch.chunks(engine.grid.get_data_parallel_rank()))
    return None


def even_batch_split(engine, rows=2):
    return [[rows] * engine.micro_batches] * (dist.get_world_size() // engine.num_stages)


def weights(engine, stages_differ=True):
    """The whole model's master weights in float64."""
    own = {}
    for name, parameter in engine.module.named_parameters():
        master = safe_get_full_fp32_param(parameter)
        own[name] = (parameter if master is None else master).detach().double()
    return merged(own) if stages_differ and engine.pipeline_parallelism else own


def is_unchanged(engine, before):
    return all(torch.equal(x, before[name]) for name, x in weights(engine).items())


def compare_step(engine, reference, batch, take_step, clip=None):
    """Yields (what, actual, one process's) for the value and for each of this rank's updates."""
    before = weights(engine)
    value = take_step()
    expected, gradients = reference.solve(batch, before)
    yield "value", value, expected
    factor = -LEARNING_RATE
    if clip:
        norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
        assert norm > 2 * clip, "the gradient is too small to be clipped"
        factor *= clip / (norm + 1e-6)
    for name, after in weights(engine, stages_differ=False).items():
        yield name, after - before[name], factor * gradients[name]


def check_step(engine, batch, take_step, tolerance=1e-5, clip=None, reference=None):
    for what, *pair in compare_step(engine, reference or OneProcess(), batch, take_step, clip):
        assert_equal(*pair, tolerance, what)


class Zero:
    """See tests/step/engines.py."""

    def __init__(self, stage, model, **settings):
        self.dtype = torch.bfloat16 if "bf16" in settings else torch.float32
        self.module, self.engine = model, initialize(model.float(), stage, **settings)

    def weights(self):
        return {name: x for name, x in weights(self.engine).items() if x.numel()}  # not the frozen

    def step(self, loss, chunks, **options):
        value = cached_backward(self.engine, loss, chunks, **options)
        learning = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        gradients = {name: safe_get_full_grad(p).clone() for name, p in learning.items()}
        self.engine.step()
        return value, gradients
