"""Every setting of a training job, and the arithmetic that must hold between them."""

import math
import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from mpcl.step.keep import limits
from mpcl.train.data import DataConfig, Task
from mpcl.train.data.config import Section

Fraction = Annotated[float, Field(ge=0, lt=1)]
_EXPAND_HOME = AfterValidator(lambda path: path and os.path.expanduser(path))


def _checked_keep(keep: Any) -> Any:
    keep = int(keep) if isinstance(keep, str) and keep.isdecimal() else keep
    limits(keep)
    return keep


class EngineConfig(Section):
    name: Literal["megatron", "zero", "pipeline"] = "megatron"
    ranks: PositiveInt = 1
    stages: PositiveInt = 1
    device: Literal["auto", "cuda", "cpu"] = "auto"
    precision: Literal["fp32", "bf16"] = "fp32"
    deepspeed: dict[str, Any] = Field(default={})
    distributed_optimizer: bool = False
    overlap_grad_reduce: bool = False

    @property
    def replicas(self) -> int:
        return self.ranks // self.stages

    @property
    def zero_stage(self) -> int:
        zero = self.deepspeed.get("zero_optimization", {})
        stage = zero.get("stage", 0) if isinstance(zero, dict) else None
        if stage not in range(4):
            raise ValueError("DeepSpeed's zero_optimization needs a stage from 0 to 3")
        return int(stage or 0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.ranks % self.stages:
            raise ValueError(
                f"engine.ranks ({self.ranks}) must be a multiple of engine.stages ({self.stages})"
            )
        if self.name == "zero" and self.stages > 1:
            raise ValueError("the zero engine has no pipeline: set engine.stages=1")
        if self.zero_stage > 1 and self.name == "pipeline":
            raise ValueError(f"DeepSpeed's pipeline takes ZeRO stage 0 or 1, not {self.zero_stage}")
        return self


class BatchConfig(Section):
    size: PositiveInt = 512
    microbatch: PositiveInt = 64
    negatives: Literal["batch", "microbatch"] = "batch"
    keep: Annotated[int | str, PlainValidator(_checked_keep)] = "auto"
    once: bool = False


class TowerConfig(Section):
    width: PositiveInt = 128
    depth: NonNegativeInt = 2
    heads: PositiveInt = 4

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self


class ImageTowerConfig(TowerConfig):
    patch_size: PositiveInt = 8


class TextTowerConfig(TowerConfig):
    vocab_size: Annotated[int, Field(ge=2)] = 8192
    tokenizer: Annotated[str | None, _EXPAND_HOME] = None


class ModelConfig(Section):
    embed_dim: PositiveInt = 128
    dropout: Fraction = 0.0
    image: ImageTowerConfig = ImageTowerConfig()
    text: TextTowerConfig = TextTowerConfig()
    prototypes: PositiveInt = 3000
    pretrained: Annotated[str | None, _EXPAND_HOME] = None
    pooling: Literal["mean", "first", "last"] = "mean"


class LossConfig(Section):
    name: Literal["siglip", "clip", "retrieval", "swav"] = "siglip"
    scale: Annotated[float, Field(gt=0, le=100)] = 10.0
    learn_scale: bool = True
    bias: float = -10.0
    options: dict[str, Any] = Field(default={})


class OptimizerConfig(Section):
    lr: PositiveFloat = 1e-3
    min_lr: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt = 0
    weight_decay: NonNegativeFloat = 0.1
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    eps: PositiveFloat = 1e-8
    clip: NonNegativeFloat = 1.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) must not exceed lr ({self.lr})")
        return self


class Config(Section):
    output: Annotated[str, Field(min_length=1), _EXPAND_HOME] = "runs/job"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    steps: PositiveInt = 1000
    eval_every: NonNegativeInt = 0
    save_every: NonNegativeInt = 1000
    keep_checkpoints: PositiveInt = 2
    accept_data: str | None = None
    engine: EngineConfig = EngineConfig()
    batch: BatchConfig = BatchConfig()
    model: ModelConfig = ModelConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    data: DataConfig = DataConfig()

    @property
    def task(self) -> Task:
        name = self.loss.name
        return "image_text" if name == "siglip" or name == "clip" else name

    @property
    def towers(self) -> dict[str, TowerConfig]:
        """The towers that the task trains."""
        names = {"image_text": ("image", "text"), "retrieval": ("text",), "swav": ("image",)}
        return {name: getattr(self.model, name) for name in names[self.task]}

    @property
    def local_rows(self) -> int:
        return self.batch.size // self.engine.replicas

    @property
    def microbatches(self) -> int:
        return self.local_rows // self.batch.microbatch

    def learning_rate(self, step: int) -> float:
        """A linear warm-up, then a cosine towards `min_lr`. Steps count from 1."""
        peak, floor, warmup = self.optimizer.lr, self.optimizer.min_lr, self.optimizer.warmup_steps
        if step <= warmup:
            return peak * step / warmup
        progress = (step - warmup - 1) / (self.steps - warmup)
        return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2

    @model_validator(mode="after")
    def _check(self) -> Self:
        engine, batch = self.engine, self.batch
        if batch.size % (least := engine.replicas * batch.microbatch):
            raise ValueError(
                f"batch.size ({batch.size}) must be a multiple of {least}: {engine.replicas} "
                f"data-parallel ranks × batch.microbatch ({batch.microbatch})"
            )
        if batch.negatives == "microbatch" and engine.name != "megatron":
            raise ValueError("batch.negatives=microbatch needs engine.name=megatron")
        can_run_once = self.loss.name in ("siglip", "retrieval") and engine.name != "pipeline"
        if batch.once and not (can_run_once and batch.negatives == "batch"):
            raise ValueError(
                "batch.once needs the loss siglip or retrieval, the engine megatron or zero, and "
                "batch.negatives=batch"
            )
        if self.model.pretrained is not None and (self.task, engine.name) != ("retrieval", "zero"):
            raise ValueError("model.pretrained needs loss.name=retrieval and engine.name=zero")
        depth = max(tower.depth for tower in self.towers.values())
        if engine.stages > max(depth, 2):
            raise ValueError(
                f"a depth of {depth} leaves some of the {engine.stages} stages without layers: "
                "lower engine.stages or deepen the model"
            )
        patch, crops = self.model.image.patch_size, self.data.crops if self.task == "swav" else []
        for size in (self.data.image_size, *(crop.size for crop in crops)):
            if size % patch and "image" in self.towers:
                raise ValueError(
                    f"images of {size} pixels do not divide into model.image.patch_size ({patch})"
                )
        return self
