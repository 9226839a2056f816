"""Embeds new texts and images with a checkpoint of pretrain_embedding.py or pretrain_siglip.py.

The checkpoint gives the model's settings. Megatron-LM's arguments choose the layout and the
precision, which need not be those of training. See docs/multimodal.md.

The features are normalised and in float32, and texts are cut to the length of training. Row n is
line n, even if that line is empty. A folder is read in the order of its names, and a file beside
the output names each row's image. Each rank holds the whole model unless Megatron's arguments split
it. --bf16, --micro-batch-size and --ckpt-step work as in training.
"""

import dataclasses
import os
import re
from pathlib import Path

import common
import numpy as np
import pretrain_embedding
import pretrain_siglip
import safetensors.torch
import torch
from megatron.core import ModelParallelConfig
from megatron.core.enums import ModelType
from megatron.training import get_args, pretrain
from megatron.training.arguments import parse_and_validate_args, parse_args
from megatron.training.callbacks import Callback
from megatron.training.checkpointing import load_args_from_checkpoint

from mpcl.integrations.megatron import embed_dataset
from mpcl.train.data import DataConfig, DataError, images
from mpcl.train.data.records import Indexed, Picture, UnreadableError
from mpcl.train.data.sources import open_source
from mpcl.train.data.text_file import TextFile

# The groups of arguments that describe the model. Megatron's --use-checkpoint-args would miss some,
# such as --norm-epsilon and --window-size, and give other features in silence.
MODEL_GROUPS = """transformer configuration, network size, wide residual, tokenizer, vision, moe,
    mla, experimental_attention_variant, heterogeneous architecture, contrastive training"""
# Among them, those that say how it runs.
HOW_IT_RUNS = re.compile(
    r"recompute|offload|graph|fp[48]|fusion|backend|_impl$|dispatcher|pipeline|saved_activations"
    r"|fp32_residual|layer_scaling|meta_device|padded_vocab|coder_num_layers|^(local_rank|once)$"
    r"|_records$"
)


def add_arguments(parser):
    group = parser.add_argument_group("embedding")
    group.add_argument("--texts", type=Path, help="a text file; each line is a passage or caption")
    group.add_argument("--queries", type=Path, help="the same, to get training's --query-prefix")
    group.add_argument("--images", help="a folder of images, or a table with a column `filepath`")
    group.add_argument("--output", type=Path, required=True, help="a safetensors file")
    parser.set_defaults(micro_batch_size=32, skip_train=True, eval_iters=0, train_iters=1)
    parser.set_defaults(load_optim=False, load_rng=False, no_load_optim=True, no_load_rng=True)
    return parser


def saved_arguments():
    """Those that the checkpoint was trained with."""
    args = parse_args(add_arguments, ignore_unknown_args=True)
    if not isinstance(found := load_args_from_checkpoint(args), tuple):
        raise SystemExit(f"Found no checkpoint in --load {args.load}. Give training's --save.")
    if not hasattr(found[1], "train_records"):
        raise SystemExit(
            f"{args.load} is not from pretrain_embedding.py or pretrain_siglip.py. For a model of "
            "your own, call embed_dataset as this script does."
        )
    if found[1].ckpt_format != "torch_dist":  # Megatron would leave layers unloaded in silence
        raise SystemExit(
            f"{args.load} has --ckpt-format {found[1].ckpt_format}, which opens only in training's "
            "layout. Resume training from it with --ckpt-convert-format torch_dist and "
            "--ckpt-convert-save, and load that."
        )
    return found[1]


def with_saved_model(parser, saved):
    titles = re.split(r",\s+", MODEL_GROUPS)
    groups = [group for group in parser._action_groups if group.title in titles]
    names = {action.dest for group in groups for action in group._group_actions}
    names -= {field.name for field in dataclasses.fields(ModelParallelConfig)}
    names = {name for name in names if not HOW_IT_RUNS.search(name)}
    names |= {"seq_length", "rope_type", "spec", "ckpt_format"}
    parser.set_defaults(**{name: x for name, x in vars(saved).items() if name in names})
    return parser


class Lines:
    """Row n is line n, even if that is empty."""

    def __init__(self, path, prefix, length):
        if path.suffix.lower() in (".jsonl", ".ndjson", ".json", ".csv", ".tsv"):
            raise DataError(f"{path}: give plain text, one text a line, in a file named .txt.")
        self.file, self.prefix, self.length = TextFile(path, None), prefix, length
        for line in self.file.lines():
            self.file.mark(line)
        if not len(self.file):
            raise DataError(f"{path}: the file is empty")

    def __len__(self):
        return len(self.file)

    def __getitem__(self, index):
        text = self.prefix + next(self.file.record(index)).text.strip()
        (tokens,), (mask,) = common.tokenize([text], self.length)
        return {"text_tokens": tokens, "text_mask": mask}


class Pictures:
    def __init__(self, name, size):
        self.source, self.size = open_source(name, DataConfig(), captions=False), size
        if not (isinstance(self.source, Indexed) and isinstance(self.source[0], Picture)):
            raise DataError(f"{name}: found {self.source.format}. Give a folder or a table.")

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        picture = self.source[index]
        try:
            image, _ = images.open_image(picture, self.size)
        except UnreadableError as error:  # to skip it would shift the rows after it
            raise DataError(f"{picture.location}: {error}. Repair or remove it.") from None
        pixels = np.array(images.centre_crop(image, self.size))
        return {"image_pixels": torch.from_numpy(pixels).movedim(-1, 0)}


def embedder_step(data_iterator, model):
    output = pretrain_embedding.encode(model, next(data_iterator), ["text"])
    return output, lambda output: output[0]


def siglip_step(data_iterator, model):
    batch = next(data_iterator)
    is_text = "text_tokens" in batch
    output = pretrain_siglip.encode(model, batch, images=not is_text, texts=is_text)
    return output, lambda output: output[is_text]


def open_inputs(args, is_siglip):
    """Each dataset, under the name of its tensor."""
    if args.queries if is_siglip else args.images:
        raise SystemExit(
            f"This checkpoint takes --texts and --{'images' if is_siglip else 'queries'}."
        )
    length = pretrain_siglip.sequence_lengths(args)[1] if is_siglip else args.seq_length
    inputs = {}
    try:
        if args.texts:
            inputs["texts"] = Lines(args.texts, "", length)
        if args.queries:
            inputs["queries"] = Lines(args.queries, args.query_prefix, length)
        if args.images:
            inputs["images"] = Pictures(args.images, args.img_h)
        args.output.parent.mkdir(parents=True, exist_ok=True)
    except (DataError, OSError) as error:
        has_key = re.search(r"\bdata\.\w+", str(error))
        advice = " This script has no such key: give it UTF-8, and a column `filepath`."
        raise SystemExit(f"{error}{advice if has_key else ''}") from None
    if args.output.is_dir():
        raise SystemExit(f"--output {args.output} is a folder. Name a file.")
    if not inputs:
        raise SystemExit("There is nothing to embed. Pass --texts, --queries or --images.")
    return inputs


@dataclasses.dataclass
class Export(Callback):
    forward_step: object
    inputs: dict

    def on_data_init_start(self, context):
        """`pretrain()` has built the model and loaded it."""
        args = get_args()
        options = {"micro_batch_size": args.micro_batch_size, "num_workers": args.num_workers}
        features = {
            name: embed_dataset(self.forward_step, context.model, dataset, **options)  # mpcl
            for name, dataset in self.inputs.items()
        }
        if any(x is None for x in features.values()):  # all ranks but one
            return
        if "images" in features:
            # A line break in a name would shift the rows after it.
            names = ("\\n".join(x.name.splitlines()) + "\n" for x in self.inputs["images"].source)
            listing = args.output.with_suffix(".images.txt")
            listing.write_text("".join(names), "utf-8", "surrogateescape")
        partial = args.output.with_name(f"{args.output.name}.partial")
        safetensors.torch.save_file(features, partial)
        partial.replace(args.output)
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in features.items())
        print(f"wrote {shapes} to {args.output}", flush=True)


def main():
    saved = saved_arguments()
    is_siglip = not hasattr(saved, "hard_negatives")
    script = pretrain_siglip if is_siglip else pretrain_embedding
    args = parse_and_validate_args(
        lambda parser: with_saved_model(add_arguments(script.add_arguments(parser)), saved)
    )
    model = script.model_config(args)
    model.transformer.variable_seq_lengths = True  # one tower travels at a time
    export = Export(siglip_step if is_siglip else embedder_step, open_inputs(args, is_siglip))
    pretrain(
        common.run_config(args, model),
        lambda sample_counts, vp_stage=None: (None, None, None),
        ModelType.encoder_or_decoder,
        export.forward_step,
        pretrain_siglip.SigLip if is_siglip else None,
        callbacks=[export],
        # Without a launcher there is one rank, which has nobody to meet.
        store=None if "WORLD_SIZE" in os.environ else torch.distributed.HashStore(),
    )


if __name__ == "__main__":
    with common.on_this_hardware():
        main()
