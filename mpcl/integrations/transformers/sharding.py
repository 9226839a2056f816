"""Makes a Hugging Face model fit FSDP2 and ZeRO, and saves it in the shapes that it came in."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from accelerate.utils import fsdp_utils
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict as checkpoints
from torch.distributed.tensor import DTensor
from transformers import Trainer

from mpcl.extras import require
from mpcl.step import patched
from mpcl.step.private import own_parameters, uncompiled
from mpcl.step.wrappers import average_by_sums

PRIVATE_NAMES = """
    _load_best_model _load_from_checkpoint _load_optimizer_and_scheduler _prepare_for_training _save
"""
# Their `logit_scale` has no dimensions, though a user may have given it one for FSDP2.
_WITH_SCALAR_SCALE = ("CLIPModel.__init__", "VisionTextDualEncoderModel.__init__")


class ShardingTrainer(Trainer):
    """FSDP2 shards no 0-dim parameter, so there each is stored with the shape (1,).

    The model's code and the saved model still see it without dimensions.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require("transformers", Trainer, PRIVATE_NAMES)
        super().__init__(*args, **kwargs)

    @property
    def is_sharded(self) -> bool:
        return self.is_fsdp_enabled or self.is_deepspeed_enabled

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with _with_whole_adapters() if self.is_fsdp_enabled else nullcontext():
            return super().train(*args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_deepspeed_enabled and self.deepspeed is not None and self.optimizer is None:
            raise ValueError(
                "an evaluation has started DeepSpeed for inference, and the Trainer cannot train "
                "on that engine. Set eval_on_start=True in place of calling evaluate() first."
            )
        if self.model_wrapped is self.model and not self.is_sharded:
            # After an evaluation Accelerate takes it for prepared, and would leave out DDP.
            self.model._is_accelerate_prepared = False
        with shardable(self.model) if self.is_fsdp_enabled else nullcontext():
            prepared = super()._prepare_for_training(*args, **kwargs)
        self.model.apply(average_by_sums)  # also for a loss that runs batch by batch
        if self.is_deepspeed_enabled:
            engine = self.model_wrapped
            engine.clip_fp32_gradients = partial(_clip_with_scalars, engine)
        return prepared

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if names := _stored_as_vectors(self.model):
            state_dict = self.model.state_dict() if state_dict is None else state_dict
            state_dict = {
                name: x.reshape(()) if name.removeprefix("_orig_mod.") in names else x
                for name, x in state_dict.items()
            }
        model = uncompiled(self.model)
        if not isinstance(model, nn.Sequential):
            super()._save(output_dir, state_dict)
        elif self.args.should_save:
            # A SentenceTransformer ignores the gathered weights, and would save its shards.
            with _with_state(model, state_dict or {}), ExitStack() as stack:
                if self.is_sharded and (card := getattr(model, "model_card_data", None)):
                    # Its model card would run the model, on this rank alone.
                    stack.enter_context(patched(card, "generate_widget_examples", False))
                super()._save(output_dir, state_dict)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._loading_scalars():
            self._loader_of("_load_from_checkpoint")(*args, **kwargs)

    def _load_best_model(self) -> None:
        with self._loading_scalars():
            self._loader_of("_load_best_model")()

    def _load_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        """Under FSDP2 it would refuse a parameter without state, as BERT's unused pooler is."""

        def lenient(model: Any, optimizer: Any, saved: Any, *, options: Any = None) -> None:
            if saved and "state" in saved:  # torch 2.8 looks each up, strict or not
                saved = saved | {"state": defaultdict(dict, saved["state"])}
            options = replace(options or checkpoints.StateDictOptions(), strict=False)
            strict(model, optimizer, saved, options=options)

        strict = checkpoints.set_optimizer_state_dict
        with patched(checkpoints, "set_optimizer_state_dict", lenient):
            super()._load_optimizer_and_scheduler(*args, **kwargs)

    def _loader_of(self, name: str) -> Any:
        """sentence-transformers' own cannot load into shards, and may only log that."""
        return partial(getattr(Trainer, name), self) if self.is_sharded else getattr(super(), name)

    def _loading_scalars(self) -> Any:
        def as_stored(_: nn.Module, state_dict: dict[str, Tensor], prefix: str, *__: Any) -> None:
            for name in state_dict.keys() & {prefix + name for name in names}:
                if not state_dict[name].ndim:
                    state_dict[name] = state_dict[name].reshape(1)

        names = _stored_as_vectors(self.model)
        return uncompiled(self.model).register_load_state_dict_pre_hook(as_stored)


@contextmanager
def shardable(model: nn.Module) -> Iterator[None]:
    """Surrounds Accelerate's sharding of the model."""
    scalars = {
        module: {name: p for name, p in own_parameters(module).items() if not p.ndim}
        for module in model.modules()
    }
    for parameter in {p for own in scalars.values() for p in own.values()}:
        # In place, as an optimizer may hold it already.
        parameter.grad, parameter.data = None, parameter.data.reshape(1)
    try:
        with _without_ends(model):
            yield
    finally:
        for module, own in scalars.items():
            if own:
                kind = type(module)
                members = {"__module__": kind.__module__} | {name: _Scalar(name) for name in own}
                module.__class__ = type(kind.__name__, (kind,), members)


@contextmanager
def _with_whole_adapters() -> Iterator[None]:
    """Accelerate 1.10 would save one rank's shards of a PEFT adapter, and load them wrongly."""

    def call(original: Any, changes: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("sd_options")
        is_adapter = kwargs.get("adapter_only") and fsdp_utils.is_peft_model(model)
        if is_adapter and options and options.full_state_dict:
            kwargs |= {"adapter_only": False, "sd_options": replace(options, **changes)}
        return original(model, *args, **kwargs)

    with ExitStack() as stack:
        for name, changes in (
            ("_get_model_state_dict", {"ignore_frozen_params": True}),
            ("_set_model_state_dict", {"strict": False}),
        ):
            require("accelerate", fsdp_utils, f"{name} is_peft_model")
            wrapper = partial(call, getattr(fsdp_utils, name), changes)
            stack.enter_context(patched(fsdp_utils, name, wrapper))
        yield


class _Scalar:
    """Shows a parameter of the shape (1,) without dimensions, while it is gathered."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: nn.Module | None, _: object = None) -> Any:
        if module is None:
            return self
        parameter = own_parameters(module)[self._name]
        return parameter if isinstance(parameter, DTensor) else parameter.view(())


def _without_ends(model: nn.Module) -> AbstractContextManager[None]:
    """Accelerate's FSDP2 takes any model for a language model, and shards its two ends apart."""
    if isinstance(model, nn.Sequential):
        # It would take a SentenceTransformer's Normalize, which cannot be sharded, for the end.
        return patched(model, "base_model_prefix", "none")
    # CLIPModel has no input embeddings, and SiglipModel's are sharded with their parent.
    has_towers = hasattr(model, "logit_scale")
    return patched(model, "get_input_embeddings", lambda: None) if has_towers else nullcontext()


def _stored_as_vectors(model: nn.Module) -> set[str]:
    """The names of the parameters that `from_pretrained` expects without dimensions."""
    model = uncompiled(model)
    names = {
        _saved_name(path, name)
        for path, module in model.named_modules(remove_duplicate=False)
        for name in own_parameters(module)
        if isinstance(getattr(type(module), name, None), _Scalar)
    }
    if type(model).__init__.__qualname__ in _WITH_SCALAR_SCALE:
        scale = own_parameters(model).get("logit_scale")
        if scale is not None and getattr(scale, "ds_shape", scale.shape) == (1,):
            names.add("logit_scale")
    return names


@contextmanager
def _with_state(model: nn.Module, state: dict[str, Tensor]) -> Iterator[None]:
    """For the block, the `state_dict` of any of its modules has these values."""

    def fill(path: str, module: nn.Module, given: dict[str, Any], prefix: str, _: Any) -> None:
        for name in own_parameters(module):
            if (x := state.get(_saved_name(path, name))) is not None and prefix + name in given:
                # safetensors refuses a slice, which is what is left of padded shards.
                given[prefix + name] = x.clone() if x.untyped_storage().nbytes() > x.nbytes else x

    with ExitStack() as stack:
        for path, module in model.named_modules() if state else ():
            stack.enter_context(module.register_state_dict_post_hook(partial(fill, path)))
        yield


def _saved_name(path: str, name: str) -> str:
    return f"{path}.{name}".lstrip(".").replace("_checkpoint_wrapped_module.", "")


def _clip_with_scalars(engine: Any) -> None:
    """At ZeRO stage 0 DeepSpeed multiplies each gradient, in place, by a factor of shape (1,)."""
    with ExitStack() as stack:
        for p in engine.module.parameters():
            if p.grad is not None and not p.ndim:
                stack.callback(setattr, p.grad, "data", p.grad.data)
                p.grad.data = p.grad.data.view(1)
        type(engine).clip_fp32_gradients(engine)
