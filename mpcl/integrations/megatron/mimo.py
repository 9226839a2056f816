"""The forward of a `MimoModel` whose language model has a head."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.utils import unwrap_model
from torch import Tensor, nn

from mpcl.comm import Peers, all_sum, resolve
from mpcl.integrations.megatron import private, signs
from mpcl.integrations.megatron.padding import Reading
from mpcl.step import patched
from mpcl.step.graph import with_graph

LANGUAGE = "language"


def is_mimo(model: Any) -> bool:
    return hasattr(model, "mimo_config")


def is_colocated(mimo: Any) -> bool:
    return mimo.role.mode.name == "COLOCATED"


def make_a_stage(mimo: Any) -> None:
    """Give it what Megatron's schedules and wrappers read from a pipeline's stage."""
    for encoder in mimo.modality_submodules.values():
        # Under a DDP of its own, `finalize_model_grads` asks it for a tied embedding.
        encoder.pre_process = getattr(encoder, "pre_process", encoder.is_first_stage)
        encoder.share_embeddings_and_output_weights = False
    if (language := mimo.language_model) is None:
        return
    names = "model_type pg_collection pre_process share_embeddings_and_output_weights vp_stage"
    for name in names.split():
        setattr(mimo, name, getattr(language, name))
    if not language.pre_process:
        # They would never run, and a checkpoint would hold each of their names twice.
        mimo.modality_submodules.clear()


def embed(mimo: Any, *args: Any, **kwargs: Any) -> Any:
    forward = type(mimo).forward
    masks = {name: kwargs.pop(name, None) for name in ("pooling_mask", "padding_mask")}
    call = inspect.signature(forward).bind(mimo, *args, **kwargs)
    if mimo.language_model is None:
        return _encode(mimo, call)
    language, scalars = unwrap_model(mimo.language_model), []
    if not (is_colocated(mimo) and language.pre_process):
        signs.read_input(mimo)
    pack = _pack(call.arguments)
    given = call.arguments | masks | {"cu_seqlens": None, "packed_seq_params": pack}
    # It has not yet split anything for context parallelism.
    reading = Reading(language, given, Peers(), mimo.special_token_ids.values())

    def features(*args: Any, loss_mask: Tensor | None, **kwargs: Any) -> Tensor:
        """MimoModel takes its language model's output for one tensor."""
        kwargs["attention_mask"] = reading.attention_mask  # colocated, it passes none on
        hidden = type(language).forward(language, *args, **kwargs)
        # Attention may have been given the padded lengths for the real ones.
        packing = pack and replace(kwargs["packed_seq_params"], cu_seqlens_q=pack.cu_seqlens_q)
        if isinstance(output := reading.finish(hidden, loss_mask, packing), Tensor):
            return output
        scalars.extend(output[1:])
        return output[0]

    # It passes on no keyword of ours, but it splits this one as it splits the tokens.
    call.arguments |= {"loss_mask": reading.mask, "attention_mask": reading.attention_mask}
    exchange = functools.partial(_exchange, mimo, call.arguments["input_ids"])
    with (
        patched(language, "forward", features),
        private.exchanging_colocated(mimo, exchange),
        _without_embedding(mimo, language),
    ):
        output, _ = forward(*call.args, **call.kwargs)
    return (output, *scalars) if scalars else output


def _pack(arguments: dict[str, Any]) -> PackedSeqParams | None:
    real, padded = (arguments.get(name) for name in ("cu_seqlens", "cu_seqlens_padded"))
    if real is None:
        return None
    padded = None if padded is None else padded.squeeze(0)
    return PackedSeqParams("thd", cu_seqlens_q=real.squeeze(0), cu_seqlens_q_padded=padded)


def _encode(mimo: Any, call: inspect.BoundArguments) -> dict[str, Tensor]:
    """A later stage refuses a batch's images, and would project a microbatch's lack of them."""
    inputs = call.arguments.get("modality_inputs") or {}
    call.arguments["modality_inputs"] = {
        name: x for name, x in inputs.items() if mimo.role.is_first_stage(name)
    }
    received = getattr(mimo, "input_tensors", None) or {}
    with patched(mimo, "input_tensors", {name: x for name, x in received.items() if x.numel()}):
        return type(mimo).forward(*call.args, **call.kwargs)[0]


def _exchange(mimo: Any, tokens: Tensor, embeddings: dict[str, Tensor]) -> dict[str, Tensor]:
    """From each colocated encoder's replicas to the language model's.

    The bridge moves equal shares, and replicas may have unequally many images, or none. So each
    share travels padded to the largest.
    """
    config, moved = mimo.config, dict(embeddings)
    none = torch.zeros(0, config.hidden_size, dtype=config.params_dtype, device=tokens.device)
    for (name, _), bridge in mimo.colocated_comms.items():
        if bridge.scale == 1:
            continue
        x, peers = embeddings.get(name, none), resolve(bridge.gather_pg)
        shares = torch.zeros(peers.size + 1, dtype=torch.int64, device=peers.device(x.device))
        is_in = bridge.is_fan_in()
        shares[peers.rank] = len(x) if is_in else (tokens == mimo.special_token_ids[name]).sum()
        shares[-1] = x.requires_grad
        *rows, learns = all_sum(peers, shares).tolist()
        if not is_in and sum(rows) != len(x):
            raise ValueError(
                f"{name!r} gave {len(x)} embeddings, but the replicas that it feeds have {rows} "
                "of its tokens. Give it the inputs of all their rows, in order."
            )
        modules = mimo.modality_submodules[name], mimo.language_model
        if min(rows) < max(rows) and all(map(_has_dropout, modules)):
            raise ValueError(
                f"the replicas have {rows} tokens of {name!r}, so their dropout would leave the "
                "other module's tensor-parallel peers with different generators. Turn dropout off "
                "in one of the two, or give every replica equally many."
            )
        if not (most := max(rows)):
            continue
        x = x if min(rows) else x.to(none.dtype)
        # Else a rank without images would skip the backward of frozen layers, which its peers run.
        x = with_graph(x) if learns else x
        padded = [F.pad(y, (0, 0, 0, most - len(y))) for y in ([x] if is_in else x.split(rows))]
        received = bridge.communicate(torch.cat(padded)).split(most)
        rows = rows if is_in else [rows[peers.rank]]
        moved[name] = torch.cat([y[:n] for y, n in zip(received, rows, strict=True)])
    return moved


def _has_dropout(model: nn.Module) -> bool:
    layers = (x for x in model.modules() if x.training)
    return any(x.p if isinstance(x, nn.Dropout) else vars(x).get("hidden_dropout") for x in layers)


@contextmanager
def _without_embedding(mimo: Any, language: Any) -> Iterator[None]:
    """Colocated, it would embed the text on every stage. On ranks of its own it knows better."""
    from megatron.core.models.mimo.config.role import ModuleLayout, ModuleStageInfo, RankRole

    with ExitStack() as stack:
        if is_colocated(mimo) and not language.pre_process:
            # As the last stage it returns a bare tensor.
            stage = ModuleStageInfo(is_first_stage=False, is_last_stage=True)
            role = RankRole({LANGUAGE: stage}, ModuleLayout.NON_COLOCATED)
            received = {LANGUAGE: getattr(mimo, "input_tensors", None)}
            stack.enter_context(patched(mimo, "role", role))
            stack.enter_context(patched(mimo, "input_tensors", received))
        yield
