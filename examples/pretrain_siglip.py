"""Trains SigLIP: Megatron's CLIPViTModel and a text transformer, both split over the stages.

It takes Megatron-LM's arguments, which size both towers. --seq-length counts an image's patches
and a text's tokens together. See docs/megatron.md.
"""

import common
import torch
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.vision import vit_layer_specs
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.training import get_args, pretrain
from megatron.training.argument_utils import gpt_config_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import get_run_config

import mpcl
from mpcl.integrations.megatron import ContrastiveHead, TowerPacking, install, runs_tower


def add_arguments(parser):
    common.add_arguments(parser)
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

    def set_input_tensor(self, received):
        (self.received,) = received

    def forward(self, pixels, tokens, mask):
        """`pixels` or `tokens` is None if that tower does not run."""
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
        return self.head(images, texts, masks=[None, mask])  # mpcl


def encode(model, batch, images, texts):
    """`images` and `texts` say which towers run."""
    pixels = tokens = mask = None
    if images:
        pixels = batch["image_pixels"].cuda(non_blocking=True) / 127.5 - 1
    if texts:
        tokens, mask = (batch[x].cuda(non_blocking=True) for x in ("text_tokens", "text_mask"))
    return model(pixels, tokens, mask)


def forward_step(data_iterator, model):
    batch = next(data_iterator)
    output = encode(model, batch, images=runs_tower(0), texts=runs_tower(1))  # mpcl

    def to_arguments(output):  # mpcl: in place of loss_func
        names = ["image_features", "text_features", "logit_scale", "logit_bias"]
        ids = {name: batch[name] for name in ("image_ids", "text_ids")}
        return dict(zip(names, output, strict=True)) | ids

    return output, to_arguments


def model_config(args):
    patches, text_length = sequence_lengths(args)
    if args.img_h != args.img_w or text_length < 2:
        raise SystemExit(f"Use a square image, and a --seq-length beyond its {patches} patches.")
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
