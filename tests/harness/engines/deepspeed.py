"""ZeRO and DeepSpeed's pipeline, trained by SGD so that updates show gradients."""

import logging
from contextlib import suppress

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

from mpcl.integrations.deepspeed import cached_backward, check_engine
from tests.harness.engines.base import Engine, joined
from tests.harness.ranks import merged

# On the CPU, DeepSpeed would first spend a minute compiling a collective of its own.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.utils.logger.setLevel(logging.ERROR)
# An engine imports these as it starts, which every forked rank would otherwise do for itself.
with suppress(ImportError):
    import deepspeed.module_inject.auto_ep_config
    import deepspeed.module_inject.auto_ep_layer
    import deepspeed.runtime.zero.muon.muon_optimizer

LEARNING_RATE = 0.5


def initialize(model, stage=0, zero=None, mpu=None, learning_rate=LEARNING_RATE, **settings):
    """DeepSpeed's own engine. A setting of None is left out of the config."""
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
        optimizer=torch.optim.SGD(learned, lr=learning_rate),
        config={key: value for key, value in config.items() if value is not None},
        mpu=mpu,
    )[0]


def initialize_pipeline(layers, stages, loss, module=None, microbatches=3, **settings):
    """`module` holds the PipelineModule's options."""
    deepspeed.init_distributed("gloo")
    options = {"num_stages": stages, "partition_method": "uniform", "loss_fn": loss}
    model = PipelineModule(layers, **options | (module or {}))
    return initialize(model, gradient_accumulation_steps=microbatches, **settings)


def allow_fp16():
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True


def master_weights(module):
    """Whole and in float32 or wider, under any stage. Those of a frozen layer too."""
    found, shards, parameters = {}, {}, dict(module.named_parameters())
    for name, p in parameters.items():
        # A float32 parameter equals its master, which would take a collective of its own.
        master = None if p.dtype == torch.float32 else safe_get_full_fp32_param(p)
        if master is None and hasattr(p, "ds_tensor"):
            shards[name], group = p.ds_tensor, p.ds_process_group
        else:
            found[name] = (p if master is None else master).detach().clone()
    for name, flat in joined(shards, group).items() if shards else ():
        found[name] = flat[: parameters[name].ds_numel].view(parameters[name].ds_shape)
    return {name: found[name] for name in parameters}


def weights(engine):
    """In float64, with the other stages' of a pipeline."""
    own = {name: x.double() for name, x in master_weights(engine.module).items()}
    return merged(own) | own if engine.pipeline_parallelism else own


def is_unchanged(engine, before):
    return all(torch.equal(x, before[name]) for name, x in weights(engine).items())


class DeepSpeed(Engine):
    """Around DeepSpeed's own engine. A pipeline's takes its steps through a PipelineLoss."""

    def __init__(self, engine):
        self.model, self.module, self.dtype = engine, engine.module, engine.get_data_types()[0]
        self.learning_rate = engine.optimizer.param_groups[0]["lr"]
        self._learning = {n: p for n, p in self.module.named_parameters() if p.requires_grad}

    def weights(self):
        return weights(self.model)

    def gradients(self):
        # DeepSpeed does not show an adapter that is switched off.
        off = [p.requires_grad_() for p in self._learning.values() if not p.requires_grad]
        found = {name: safe_get_full_grad(p).clone() for name, p in self._learning.items()}
        for p in off:
            p.requires_grad_(False)
        return found

    def backward(self, loss, chunks, **options):
        return cached_backward(self.model, loss, chunks, **options)

    def plain_backward(self, value):
        check_engine(self.model)
        self.model.backward(value)

    def update(self):
        self.model.step()


def zero(stage, model, **settings):
    return DeepSpeed(initialize(model.float(), stage, **settings))
