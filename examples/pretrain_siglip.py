"""Trains SigLIP: Megatron's CLIPViTModel and a text transformer, both split over the stages.

It takes Megatron-LM's arguments, which size both towers. --seq-length counts an image's patches
and a text's tokens together. --caption-weight adds a captioning loss, as in CoCa and SigLIP 2.
See docs/megatron.md.

The log's `caption` is --caption-weight times the mean loss of a token, and `loss` includes it. The
captions' decoder is in a checkpoint only if that flag was set.
"""

import common
import torch
import torch.nn.functional as F
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.vision import vit_layer_specs
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.training import get_args, get_tokenizer, pretrain
from megatron.training.argument_utils import gpt_config_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import get_run_config

import mpcl
from mpcl.integrations.megatron import ContrastiveHead, TowerPacking, install, runs_tower


def add_arguments(parser):
    group = common.add_arguments(parser)
    group.add_argument("--caption-weight", type=float, default=0.0, help="0 builds no captioner")
    parser.set_defaults(train_records="emoji", img_h=32, img_w=32, patch_dim=8)
    return parser


def sequence_lengths(args):
    patches = (args.img_h // args.patch_dim) ** 2
    return patches, args.seq_length - patches


class LaterViTStage(MegatronModule):
    """CLIPViTModel can only be a first stage. These layers have the same names in a checkpoint."""

    def __init__(self, config, spec, **stage):
        super().__init__(config)
        self.decoder = TransformerBlock(
            config, spec, pre_process=False, post_process=False, **stage
        )

    def forward(self, hidden):
        self.decoder.set_input_tensor(hidden)
        return self.decoder(None, attention_mask=None)


class Captioner(torch.nn.Module):
    """Predicts each token of a caption from those before it and from the image's tokens.

    It reads nothing of the text tower, so under --once it runs in the image's turn. It is small, so
    each tensor-parallel rank holds all of it, and it has no dropout, in which they could differ.
    """

    def __init__(self, config, vocab_size, length):
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        self.words = torch.nn.Parameter(config.init_method(torch.empty(vocab_size, width)))
        self.positions = torch.nn.Parameter(config.init_method(torch.empty(length, 1, width)))
        self.layer = torch.nn.TransformerDecoderLayer(
            width, heads, config.ffn_hidden_size, dropout=0.0, activation="gelu", norm_first=True
        )
        self.norm = torch.nn.LayerNorm(width)

    def forward(self, image, tokens, mask):
        """The sum of the real tokens' losses. `image` is [patches, rows, width]."""
        earlier = F.pad(F.embedding(tokens.T[:-1], self.words), (0, 0, 0, 0, 1, 0))
        is_later = mask.new_ones(len(earlier), len(earlier)).triu(1)
        hidden = self.layer(earlier + self.positions, image, is_later, tgt_is_causal=True)
        logits = F.linear(self.norm(hidden), self.words).flatten(0, 1)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits, tokens.where(mask, -100).T.flatten(), reduction="sum")


class SigLip(MegatronModule):
    share_embeddings_and_output_weights = False

    def __init__(self, pre_process, post_process, config, pg_collection, vp_stage=None):
        super().__init__(config)
        args, width = get_args(), config.hidden_size
        self.pre_process, self.post_process = pre_process, post_process
        self.pg_collection, self.lengths = pg_collection, sequence_lengths(args)
        if config.transformer_impl == "local":
            image_spec = vit_layer_specs.get_vit_layer_with_local_spec()
            text_spec = gpt_layer_specs.get_gpt_layer_local_spec()
        else:
            image_spec = vit_layer_specs.get_vit_layer_with_transformer_engine_spec()
            text_spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
        stage = {"pg_collection": pg_collection, "vp_stage": vp_stage}
        if pre_process:
            self.image = CLIPViTModel(
                config,
                image_spec,
                ln_post_impl=IdentityOp,  # the final norm belongs on the last stage
                add_class_token=False,
                class_token_len=0,
                patch_dim=args.patch_dim,
                img_h=args.img_h,
                img_w=args.img_w,
                model_subtype="siglip",
                **stage,
            )
            config.init_method(self.image.position_embeddings.weight)
        else:
            self.image = LaterViTStage(config, image_spec, **stage)
        vocab_size = get_run_config().model.vocab_size
        self.text = GPTModel(
            config, text_spec, vocab_size, self.lengths[1], pre_process, False, **stage
        )
        if post_process:
            self.image_norm, self.text_norm = torch.nn.LayerNorm(width), torch.nn.LayerNorm(width)
            self.head = ContrastiveHead(  # mpcl
                config, [width, width], args.embed_dim, logit_scale=10.0, logit_bias=-10.0
            )
            if args.caption_weight:
                self.captioner = Captioner(config, get_tokenizer().vocab_size, self.lengths[1])

    def set_input_tensor(self, received):
        (self.received,) = received

    def forward(self, pixels, tokens, mask, captions=None):
        """`pixels` or `tokens` is None if that tower does not run. The last stage returns the
        head's results, and then the summed loss of `captions`, which are the texts' tokens again.
        """
        given = {name: x for name, x in [("image", pixels), ("text", tokens)] if x is not None}
        lengths = dict(zip(["image", "text"], self.lengths, strict=True))
        shapes = [(lengths[name], len(x), self.config.hidden_size) for name, x in given.items()]
        packing = TowerPacking(self.config, shapes)  # mpcl: one tensor travels between stages
        hidden = {}
        if not self.pre_process:
            hidden = dict(zip(given, packing.unpack(self.received), strict=True))  # mpcl
        if pixels is not None and self.pre_process:
            hidden["image"] = self.image(pixels).transpose(0, 1)
        elif pixels is not None:
            hidden["image"] = self.image(hidden["image"])
        if tokens is not None:
            self.text.set_input_tensor(hidden.get("text"))
            positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
            hidden["text"] = self.text(tokens, positions, None)
        if not self.post_process:
            return packing.pack(*hidden.values())  # mpcl
        images = None if pixels is None else self.image_norm(hidden["image"])
        texts = None if tokens is None else self.text_norm(hidden["text"])
        caption_loss = None if captions is None else self.captioner(images, captions, mask)
        return *self.head(images, texts, masks=[None, mask]), caption_loss  # mpcl


def encode(model, batch, images, texts, captions=False):
    """`images`, `texts` and `captions` say which towers run, and whether the captioner does."""
    pixels = batch["image_pixels"].cuda(non_blocking=True) / 127.5 - 1 if images else None
    tokens = mask = None
    if texts or captions:
        tokens, mask = (batch[x].cuda(non_blocking=True) for x in ("text_tokens", "text_mask"))
    return model(pixels, tokens if texts else None, mask, captions=tokens if captions else None)


def forward_step(data_iterator, model):
    batch, weight = next(data_iterator), get_args().caption_weight
    images, texts = runs_tower(0), runs_tower(1)  # mpcl
    output = encode(model, batch, images, texts, captions=images and weight > 0)

    def to_arguments(output):  # mpcl: in place of loss_func
        *features, caption_loss = output
        names = ["image_features", "text_features", "logit_scale", "logit_bias"]
        arguments = dict(zip(names, features, strict=True))
        if weight:  # The text's turn gives only the count, which the step needs before the image's.
            total = weight * caption_loss if images else None
            arguments["microbatch_loss"] = {"caption": (total, int(batch["text_mask"].sum()))}
        return arguments | {name: batch[name] for name in ("image_ids", "text_ids")}

    return output, to_arguments


def model_config(args):
    patches, text_length = sequence_lengths(args)
    if args.img_h != args.img_w or text_length < 2:
        raise SystemExit(f"Use a square image, and a --seq-length beyond its {patches} patches.")
    if not args.caption_weight >= 0:
        raise SystemExit("--caption-weight must be 0 or more.")
    if args.sequence_parallel or args.context_parallel_size > 1:
        raise SystemExit("CLIPViTModel has neither sequence nor context parallelism.")
    model = gpt_config_from_args(args)
    model.transformer.variable_seq_lengths = args.once  # the towers then travel apart
    return model


def main():
    args = parse_and_validate_args(add_arguments, args_defaults={"tokenizer_type": "NullTokenizer"})
    config = common.run_config(args, model_config(args))
    loss = mpcl.SigLipLoss(exchange="bidir", stats="all")  # mpcl
    sizes = {"image_size": args.img_h, "text_length": sequence_lengths(args)[1]}
    datasets, callbacks = common.data_and_recall(loss, forward_step, "image_text", **sizes)
    with install(loss, keep=args.keep, once="split" if args.once else 0):  # mpcl
        pretrain(
            config,
            datasets,
            ModelType.encoder_or_decoder,
            forward_step,
            SigLip,
            callbacks=callbacks,
        )


if __name__ == "__main__":
    with common.on_this_hardware():
        main()
