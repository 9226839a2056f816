"""Runs the towers of CLIP, SigLIP and their kin apart, where that cannot change the gradient.

For the length of a call, ours stands in for the model's `forward`. The call itself still goes
through PEFT, the engine and the compiler.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from transformers.utils import ModelOutput

from mpcl.integrations.transformers.microbatch import Microbatch
from mpcl.step import RandomState, patched
from mpcl.step.private import forward_hooks, outside_compilation
from mpcl.step.replay import is_replay


class Tower(NamedTuple):
    """The names of its output, of its modules, and of its inputs, of which the first is needed."""

    output: str
    backbone: str
    projection: str | None
    inputs: tuple[str, ...]


def _pair(projects: bool, of_images: str = "", of_texts: str = "") -> tuple[Tower, Tower]:
    images = ("pixel_values", *of_images.split())
    texts = ("input_ids", "attention_mask", "position_ids", *of_texts.split())
    return (
        Tower("image_embeds", "vision_model", "visual_projection" if projects else None, images),
        Tower("text_embeds", "text_model", "text_projection" if projects else None, texts),
    )


_KNOWN = {
    "CLIPModel.forward": _pair(True, "interpolate_pos_encoding"),
    "SiglipModel.forward": _pair(False, "interpolate_pos_encoding"),
    "Siglip2Model.forward": _pair(False, "pixel_attention_mask spatial_shapes"),
    "VisionTextDualEncoderModel.forward": _pair(True, of_texts="token_type_ids"),
}
# Keys that change no embedding.
_IDLE = ("return_loss", "labels")
# Their modules and hooks pass nothing from one tower to the other. A user's may.
_LIBRARIES = {"torch", "transformers", "accelerate", "deepspeed", "peft", "bitsandbytes", "timm"}
_AUTOCAST = {"torch.amp.autocast_mode", "accelerate.utils.operations"}
# The kinds of PEFT that only change layers, each by itself.
_ADAPTERS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "VERA", "LN_TUNING")


@dataclass
class _Embeddings(ModelOutput):
    image_embeds: Tensor | None = None
    text_embeds: Tensor | None = None


class Towers:
    """A known model, in which nothing but its own `forward` joins the towers."""

    def __init__(self, module: nn.Module, accelerator: Accelerator) -> None:
        self._module = module
        self.images, self.texts = _KNOWN[_layers(module.forward)[-1].__qualname__]
        # Accelerate's autocast is a part of the `forward` that ours replaces.
        self._autocast = accelerator.autocast if _origins(module.forward) & _AUTOCAST else None

    @classmethod
    def of(cls, model: nn.Module, accelerator: Accelerator) -> "Towers | None":
        """`model` is in its wrappers. Ask in each step, since hooks come and go."""
        for path, module in model.named_modules():
            if _is_known(module):
                names = path.split(".") if path else []
                outer = [model.get_submodule(".".join(names[:n])) for n in range(len(names))]
                is_plain = all(map(_only_wraps, outer)) and all(map(_is_stock, model.modules()))
                return cls(module, accelerator) if is_plain else None
        return None

    def takes(self, inputs: Mapping[str, Any]) -> bool:
        return (
            inputs.keys() <= {*self.images.inputs, *self.texts.inputs, *_IDLE}
            and all(isinstance(inputs.get(x.inputs[0]), Tensor) for x in (self.images, self.texts))
            and not any(isinstance(x, Tensor) and x.requires_grad for x in inputs.values())
        )

    def has_pairs(self, inputs: Mapping[str, Any]) -> bool:
        return len(inputs[self.images.inputs[0]]) == len(inputs[self.texts.inputs[0]])

    def learns(self, tower: Tower) -> bool:
        """Whether its backbone does. Its projection may learn in any case."""
        return any(p.requires_grad for p in getattr(self._module, tower.backbone).parameters())

    def part(self, whole: Microbatch, towers: Mapping[Tower, bool]) -> Microbatch:
        """Runs only these `towers`, each given with whether it `learns`."""
        names = [name for tower in towers for name in tower.inputs]
        inputs = {name: x for name, x in whole.for_model.items() if name in names}
        for_loss = whole.for_loss if self.texts in towers else {}
        # The step would take a tensor in a field for an input, so the memory is in a closure.
        forward = partial(self._forward, dict(towers), {})
        return _Part(inputs, for_loss, whole.is_filler, partial(self._standing_in, forward))

    def _standing_in(self, forward: Any) -> AbstractContextManager[None]:
        return patched(self._module, "forward", forward)

    def _forward(
        self, towers: dict[Tower, bool], memory: dict[str, Any], /, **inputs: Any
    ) -> _Embeddings:
        embeddings = {}
        with self._autocast() if self._autocast else nullcontext():
            for tower, learns in towers.items():
                given = {name: inputs[name] for name in tower.inputs if name in inputs}
                backbone = getattr(self._module, tower.backbone)
                if learns:
                    x = backbone(**given, return_dict=True).pooler_output
                elif (x := _recalled(memory, tower.output)) is None:
                    # Gradient checkpointing would give even a frozen backbone a graph.
                    with torch.no_grad():
                        x = backbone(**given, return_dict=True).pooler_output
                    x = _remembered(memory, tower.output, x)
                if tower.projection:
                    x = getattr(self._module, tower.projection)(x)
                embeddings[tower.output] = x / x.norm(dim=-1, keepdim=True)
        return _Embeddings(**convert_to_fp32(embeddings) if self._autocast else embeddings)


@dataclass
class _Part(Microbatch):
    standing_in: Any

    def run(self, model: nn.Module) -> Any:
        with self.standing_in():
            return super().run(model)


@outside_compilation
def _remembered(memory: dict[str, Any], name: str, x: Tensor) -> Tensor:
    # A view would keep all the tokens' states alive.
    memory[name] = x.detach().clone(), RandomState([x.device])
    return memory[name][0].clone()


@outside_compilation
def _recalled(memory: dict[str, Any], name: str) -> Tensor | None:
    """What a frozen backbone gave in the first pass. The generators are then as it left them."""
    if not (is_replay() and name in memory):
        return None
    x, generators = memory[name]
    generators.restore()
    return x.clone()


def _is_known(module: nn.Module) -> bool:
    if getattr(_layers(module.forward)[-1], "__qualname__", None) not in _KNOWN:
        return False
    methods = (module.forward, module.get_image_features, module.get_text_features)
    others = {name for method in methods for name in _origins(method)} - _AUTOCAST
    return all(name.startswith("transformers.") for name in others)


def _only_wraps(module: nn.Module) -> bool:
    """Another model that holds a known one may use it in any way."""
    return not any(name.startswith("transformers.") for name in _origins(module.forward)) and all(
        x.peft_type in _ADAPTERS and x.task_type in (None, "FEATURE_EXTRACTION")
        for x in getattr(module, "peft_config", {}).values()
    )


def _is_stock(module: nn.Module) -> bool:
    functions = (type(module).__call__, module.forward, *forward_hooks(module))
    return all(name.partition(".")[0] in _LIBRARIES for x in functions for name in _origins(x))


def _origins(function: Any) -> set[str]:
    """Where its code was written. `functools.wraps` copies `__module__`, but not the globals."""
    return {
        x.__globals__.get("__name__", "") if isinstance(x, FunctionType) else type(x).__module__
        for x in _layers(function)
    }


def _layers(function: Any) -> list[Any]:
    """Its decorators, from the outside in, and last itself."""
    function = getattr(function, "__func__", function)
    outer = _layers(function.func) if isinstance(function, partial) else [function]
    wrapped = getattr(function, "__wrapped__", None)
    return outer if wrapped is None else outer + _layers(wrapped)
