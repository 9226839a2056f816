"""Automodel's bi-encoder recipe, with the accumulation window of all ranks as its batch."""

from dataclasses import dataclass
from typing import Any

import torch
from nemo_automodel.components.distributed.config import DDPConfig, FSDP2Config
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from mpcl.integrations.automodel import private
from mpcl.losses.late_interaction import LateInteractionLoss
from mpcl.losses.retrieval import RetrievalLoss
from mpcl.step import Step, check_options
from mpcl.step.pytorch import PyTorch
from mpcl.step.sequential import AdapterMicrobatch, run_step

_OPTIONS: dict[str, Any] = {"keep": "auto", "replay_tolerance": "auto"}
# What a config may say of other ranks' negatives, and the value that the whole batch contradicts.
_NARROWING = {
    "model.do_distributed_inbatch_negative": False,
    "model.detach_distributed_inbatch_negatives": True,
}


class TrainBiEncoderRecipe(private.WindowRecipe):
    """Sets each query against the passages of all microbatches and ranks of an optimizer step.

    It is a subclass of Automodel's recipe of this name, and its validation is that recipe's.

    A query's first passage is its positive, and the others are negatives for every query. A passage
    with the document id of a query's positive is never its negative. Every kind of pooling works,
    and LoRA and checkpoints remain Automodel's.

    Args:
        cfg: The config of Automodel's recipe. An optional section `mpcl` holds `keep` and
            `replay_tolerance`, as in [`mpcl.cached_backward`][].

    Examples:
        ```bash
        torchrun --nproc-per-node 8 -m mpcl.integrations.automodel --config bi_encoder.yaml
        ```
    """

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        section = self.cfg.get("mpcl", None)
        self._options = _OPTIONS | (section.to_dict() if section else {})
        if unknown := self._options.keys() - _OPTIONS.keys():
            raise ValueError(
                f"the config's section mpcl takes {' and '.join(_OPTIONS)}; got {sorted(unknown)}."
            )
        check_options(RetrievalLoss(), self._options["keep"], self._options["replay_tolerance"])
        _refuse_unsupported(self.cfg)

    def backward_window(self, batches: list[dict[str, Any]]) -> Tensor:
        (model,), config = self.model_parts, self.distributed_config
        is_multi_vector = private.is_multi_vector(model)
        # The stock recipe ignores the temperature of embeddings that are not normalised.
        scale = 1 / self.temperature if private.unwrapped(model).l2_normalize else 1.0
        microbatches, passages, world = [], 0, self.dist_env
        for batch in batches:
            count = self.train_n_passages * len(batch["q_attention_mask"])
            if batch.get("passage_doc_ids") is None:
                # Other microbatches may have ids. Theirs are never negative, and these all differ.
                number = torch.arange(passages, passages + count) * world.world_size + world.rank
                batch = {**batch, "passage_doc_ids": -1 - number}
            passages += count
            microbatches.append(
                _Microbatch(
                    batch, world.device, config, scale, self.train_n_passages, is_multi_vector
                )
            )
        engine = _Engine(model, isinstance(config, FSDP2Config) and config.defer_fsdp_grad_sync)
        loss = LateInteractionLoss() if is_multi_vector else RetrievalLoss()
        return run_step(engine, loss, microbatches, (), None, **self._options).value


@dataclass
class _Microbatch(AdapterMicrobatch):
    batch: dict[str, Any]
    device: Any
    distributed_config: DDPConfig | FSDP2Config
    scale: float
    passages_per_query: int
    is_multi_vector: bool

    def run(self, model: nn.Module) -> dict[str, Any]:
        batch = {
            name: x.to(self.device, non_blocking=True) if isinstance(x, Tensor) else x
            for name, x in self.batch.items()
        }
        queries, passages = private.queries_and_passages(batch)
        with private.autocast(self.distributed_config):
            # A vision tower that the passages do not need still runs, to keep the ranks in step.
            arguments = {
                "queries": model(queries | {"run_dummy_vision": False}),
                "passages": model(passages | {"run_dummy_vision": True}),
            }
        rows, each = len(arguments["queries"]), self.passages_per_query
        if len(arguments["passages"]) != rows * each:
            raise ValueError(
                f"dataset.n_passages is {each}, but a microbatch has {len(arguments['passages'])} "
                f"passages for its {rows} queries. Set it to the number that the data gives each."
            )
        if self.is_multi_vector:
            arguments["query_mask"] = queries["attention_mask"]
            arguments["passage_mask"] = passages["attention_mask"]
        return arguments | {
            "logit_scale": self.scale,
            "passage_counts": [each] * rows,
            "passage_ids": batch["passage_doc_ids"],
        }


class _Engine(PyTorch):
    """With `defers`, FSDP2 reduces the gradients only in the last backward."""

    def __init__(self, model: nn.Module, defers: bool) -> None:
        super().__init__(model, None)
        self._defers = defers

    def backward(self, step: Step, surrogate: Tensor | None, is_last: bool) -> None:
        if isinstance(self.model, FSDPModule):
            self.model.set_requires_gradient_sync(is_last or not self._defers)
        super().backward(step, surrogate, is_last)


def _refuse_unsupported(cfg: Any) -> None:
    for name, value in _NARROWING.items():
        if (given := cfg.get(name, None)) is not None and bool(given) == value:
            raise ValueError(
                f"the config sets {name} to {given}, but mpcl's recipe gives every query the "
                "passages of all ranks, with their gradient. Remove that line, or pass "
                f"--{name}={not value}."
            )
    if (strategy := cfg.get("distributed.strategy", "fsdp2")).lower() not in ("ddp", "fsdp2"):
        raise ValueError(
            f"mpcl's recipe does not support distributed.strategy={strategy}. Use fsdp2 or ddp."
        )
    for name in ("distributed.tp_size", "distributed.cp_size", "distributed.ep_size"):
        if (cfg.get(name, None) or 1) > 1:
            raise ValueError(
                f"mpcl's recipe needs every rank to be a data-parallel one. Set {name} to 1, and "
                "let distributed.strategy=fsdp2 shard a large model."
            )
