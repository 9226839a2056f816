"""Turns one of Megatron's language or vision-language models into an embedding model."""

import functools
from typing import Any, TypeVar

from torch import Tensor

from mpcl.comm import Peers, resolve
from mpcl.integrations.megatron import mimo, private, signs
from mpcl.integrations.megatron.head import ContrastiveHead
from mpcl.integrations.megatron.padding import Reading

_Model = TypeVar("_Model")
_POSITIONAL = (
    *("input_ids", "position_ids", "attention_mask", "decoder_input"),
    *("labels", "inference_context", "packed_seq_params"),
)


def as_embedder(
    model: _Model, embed_dim: int | None = None, *, pooling: str = "last", **head_options: Any
) -> _Model:
    """Turn a language model into an embedder, by putting a head in the place of its output layer.

    The last stage then returns `(features, logit_scale)`, with features `[rows, embed_dim]`. Any
    other stage returns what it sends on, and a stage that receives its input must run only once on
    it. The other weights keep their names, so a language model's checkpoint loads. It lacks a
    projection and a learned scale, so with those pass `--dist-ckpt-strictness log_all`.

    On every stage, the model's `forward` takes two more keywords. `pooling_mask` is
    `[rows, sequence]`, and true on the tokens that count. It defaults to the padding in Megatron's
    `padding_mask` or in a dense `attention_mask`. `cu_seqlens` describes a pack, and defaults to
    `packed_seq_params`. Any other sign of padding without a `pooling_mask` is refused, and so is
    attention to padding or across a pack.

    Megatron's `padding_mask` is true on the padding, and a `MimoModel` does not pass it on to MoE's
    routers. A `GPTModel` that gets `decoder_input` needs a `pooling_mask`, which may be `None` to
    say that nothing is padded. Outside a step, on a GPU, a refusal is an assertion on the device.

    `pooling_mask`, `padding_mask` and `cu_seqlens` hide nothing from attention. If `real` marks the
    tokens and `future` is the upper triangle, the `attention_mask` that hides the padding is
    `future | ~real[:, None, None, :]`, without `future` for bidirectional attention. The positions
    are then `(real.cumsum(1) - 1).clamp(min=0)`. Transformer Engine ignores such a mask under the
    causal mask type, so set `AttnMaskType.arbitrary`. Megatron's local attention ignores it in half
    precision under `masked_softmax_fusion`.

    These details hold for a `MimoModel`:

    - In half precision, wrap a separate encoder in Megatron's `MimoEncoderFloat16Module`, because a
      `Float16Module` returns float32.
    - Megatron runs all of an encoder on its first stage, so more stages do not split it.
    - Modules may share their ranks. With one layout, they need no grids and only one DDP. With
      different layouts, each needs a grid and a DDP, there can be no stages, and the schedule's
      `pg_collection` is the language model's.

    Args:
        model: A `GPTModel` or a `MimoModel`, or a list of its virtual stages, before DDP wraps any
            of it. A `MimoModel` splits the mask for context parallelism itself, as it does the
            tokens.
        embed_dim: The width of the features, or `None` for the hidden size and no projection.
        pooling: `"mean"`, or the `"first"` or the `"last"` token that counts.
        **head_options: Further options of [`ContrastiveHead`][], such as `logit_scale`.

    Returns:
        The same model.

    Examples:
        ```python
        model = as_embedder(GPTModel(...), logit_scale=20, learn_scale=False)
        features, logit_scale = model(tokens, position_ids, None, pooling_mask=mask)
        ```
    """
    chunks: list[Any] = model if isinstance(model, list) else [model]
    for chunk in chunks:
        _check(chunk)
        language = chunk.language_model if mimo.is_mimo(chunk) else chunk
        if language is not None:
            _replace_output_layer(language, embed_dim, pooling=pooling, **head_options)
        if mimo.is_mimo(chunk):
            mimo.make_a_stage(chunk)
            chunk.forward = functools.partial(mimo.embed, chunk)
        receiver = chunk if mimo.is_mimo(chunk) else chunk.decoder
        receiver.set_input_tensor = functools.partial(signs.set_input_tensor, receiver)
    return model


def _replace_output_layer(chunk: Any, embed_dim: int | None, **options: Any) -> None:
    if chunk.post_process:
        options = {"pg_collection": chunk.pg_collection, **options}
        head = ContrastiveHead(chunk.config, [chunk.config.hidden_size], embed_dim, **options)
        chunk.head = head.to(next(chunk.parameters(), Tensor()).device)
        del chunk.output_layer
    # The decoder has its own `post_process`, and so keeps its final norm.
    chunk.post_process = chunk.share_embeddings_and_output_weights = False
    chunk.forward, chunk.is_embedder = functools.partial(_embed, chunk), True


def _check(chunk: Any) -> None:
    # An encoder's rank has None for a language model.
    if chunk is None or private.belongs_to_mimo(chunk):
        raise ValueError(
            "as_embedder got a MimoModel's language model, to which the MimoModel would pass no "
            "pooling_mask. Give it the MimoModel itself, on every rank."
        )
    modules, language = [chunk], chunk
    if mimo.is_mimo(chunk):
        if private.BEFORE_0_21:
            raise ValueError("as_embedder takes a MimoModel from megatron-core 0.21 on.")
        language = chunk.language_model
        modules += [language, *chunk.modality_submodules.values()]
    is_wrapped = any(hasattr(x, "module") for x in modules)
    is_done = any("forward" in vars(x) for x in (chunk, language) if x is not None)
    if is_wrapped or is_done or not (language is None or hasattr(language, "decoder")):
        raise ValueError(
            "as_embedder takes a GPTModel, once, before DDP or Float16Module wraps it, or such a "
            f"MimoModel; got {type(chunk).__name__}. Call it in the model provider, or as a "
            "pre-wrap hook."
        )
    for name in ("mtp_num_layers", "defer_embedding_wgrad_compute"):
        if getattr(chunk.config, name, None):
            raise ValueError(f"an embedder has no output layer, which {name} needs. Leave it out.")


def _embed(chunk: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    kwargs = {name: x for name, x in kwargs.items() if name not in ("pooling_mask", "cu_seqlens")}
    if not chunk.pre_process:
        signs.read_input(chunk.decoder)
    cp = resolve(chunk.pg_collection.cp) if chunk.config.context_parallel_size > 1 else Peers()
    reading = Reading(chunk, given, cp)
    if "attention_mask" in kwargs:
        kwargs["attention_mask"] = reading.attention_mask
    elif "attention_mask" in given:
        args = (*args[:2], reading.attention_mask, *args[3:])
    hidden = type(chunk).forward(chunk, *args, **kwargs)
    return reading.finish(hidden, reading.mask, reading.packing)
