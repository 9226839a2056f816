"""Trains Megatron's GPTModel as a text embedder, with last-token pooling and hard negatives.

It takes Megatron-LM's arguments, and counts queries in the batch sizes. See docs/megatron.md.
"""

from functools import partial

import common
import torch
import torch.nn.functional as F
from megatron.core.enums import ModelType
from megatron.training import get_args, pretrain
from megatron.training.argument_utils import gpt_config_from_args
from megatron.training.arguments import parse_and_validate_args

import mpcl
from mpcl.integrations.megatron import as_embedder, install, runs_tower


def add_arguments(parser):
    group = common.add_arguments(parser)
    group.add_argument("--hard-negatives", type=int, default=1, help="for each query")
    group.add_argument("--query-prefix", default="", help="an instruction before each query")
    group.add_argument("--temperature", type=float, default=0.05)
    return parser


def get_texts(batch, names):
    """The towers' tokens and masks as one batch, cut to its longest text."""
    tokens, mask = (
        torch.cat([batch[f"{name}_{part}"].flatten(0, -2) for name in names])
        for part in ("tokens", "mask")
    )
    longest = int(mask.sum(1).max())
    padding = (0, -longest % get_args().tensor_model_parallel_size)  # for sequence parallelism
    return (F.pad(x[:, :longest], padding).cuda(non_blocking=True) for x in (tokens, mask))


def encode(model, batch, names):
    tokens, mask = get_texts(batch, names)
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    # Causal attention needs no mask, since the padding comes last.
    return model(tokens, positions, None, pooling_mask=mask)  # mpcl


def forward_step(data_iterator, model):
    batch = next(data_iterator)
    names = [name for tower, name in enumerate(["query", "passage"]) if runs_tower(tower)]  # mpcl
    output = encode(model, batch, names)

    def to_arguments(output):  # mpcl: in place of loss_func
        features, logit_scale = output
        rows, run = batch["passage_ids"].shape
        queries = rows * ("query" in names)
        return {
            "queries": features[:queries],
            "passages": features[queries:],
            "logit_scale": logit_scale,
            "passage_counts": [run] * rows,
            "query_ids": batch["query_ids"],
            "passage_ids": batch["passage_ids"].flatten(),
        }

    return output, to_arguments


def model_config(args):
    if args.context_parallel_size > 1:
        raise SystemExit("This script does not split its texts: use --context-parallel-size 1.")
    if args.tp_comm_overlap:
        raise SystemExit("--tp-comm-overlap needs microbatches of one shape. Leave it out.")
    model = gpt_config_from_args(args)
    model.transformer.variable_seq_lengths = True
    head = {"logit_scale": 1 / args.temperature, "learn_scale": False}
    model.pre_wrap_hooks.append(partial(as_embedder, embed_dim=args.embed_dim, **head))  # mpcl
    return model


def main():
    args = parse_and_validate_args(add_arguments, args_defaults={"tokenizer_type": "NullTokenizer"})
    if args.train_records is None:
        raise SystemExit("Pass --train-records FILE.jsonl. docs/megatron.md shows how to make one.")
    config = common.run_config(args, model_config(args))
    loss = mpcl.RetrievalLoss(stats="all")  # mpcl
    datasets, callbacks = common.data_and_recall(
        loss,
        forward_step,
        "retrieval",
        text_length=args.seq_length,
        passage_length=args.seq_length,
        hard_negatives=args.hard_negatives,
        query_prefix=args.query_prefix,
    )
    with install(loss, keep=args.keep, once="split" if args.once else 0):  # mpcl
        pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step, callbacks=callbacks)


if __name__ == "__main__":
    with common.on_this_hardware():
        main()
