"""What the Megatron scripts share: the version check, the data and the CPU."""

import sys
from contextlib import nullcontext

import torch
from megatron.core.package_info import MAJOR, MINOR, __version__

if (MAJOR, MINOR) < (0, 21):
    sys.exit(
        f"This example needs megatron-core 0.21.0 or later, whose wheel has Megatron-LM's "
        f"pretrain(), and so Python 3.12. This is megatron-core {__version__}. "
        "Run: pip install '.[train]' 'megatron-core>=0.21'"
    )

from megatron.core.datasets.utils import Split
from megatron.training import get_args, get_tokenizer
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.global_vars import set_run_config

from mpcl.integrations.megatron import ValidationRecall, cpu_mode
from mpcl.train.data import DataConfig, Dataset, HashedWords
from mpcl.train.data.sources import open_source


def on_this_hardware():
    return nullcontext() if torch.cuda.is_available() else cpu_mode()


def add_arguments(parser):
    group = parser.add_argument_group("contrastive training")
    group.add_argument("--train-records", help="a file in a format of docs/data.md")
    group.add_argument("--valid-records", help="the same, held out")
    group.add_argument(
        "--embed-dim", type=int, help="the features' width; by default no projection"
    )
    group.add_argument(
        "--keep",
        type=lambda text: int(text) if text.isdigit() else text,
        default="auto",
        help="the graphs that are kept: auto, a count, all, or a size such as 12GiB",
    )
    group.add_argument("--once", action="store_true", help="run the first tower only once")
    # As the deepspeed runner spells it.
    group.add_argument("--local_rank", type=int, dest="local_rank")
    return group


def run_config(args, model):
    if args.full_validation:
        sys.exit("Leave --full-validation out: recall covers the whole set without it.")
    if args.valid_records is None and args.train_records != "emoji":
        args.eval_iters = 0
    config = pretrain_cfg_container_from_args(args, model)
    set_run_config(config)
    return config


def tokenize(texts, length):
    """Tokens, padded on the right, and their mask. A text ends with the end-of-document token."""
    args, tokenizer = get_args(), get_tokenizer()
    if (end := tokenizer.eod) is None:
        raise ValueError("The tokenizer has no end-of-document token. Use a language model's.")
    if args.tokenizer_type == "NullTokenizer":  # it reads only numbers
        words, is_real = HashedWords(end)(texts, length - 1)
        texts = [row[real].tolist() for row, real in zip(words, is_real, strict=True)]
    else:
        texts = [tokenizer.tokenize(text) for text in texts]
        texts = [(text[:-1] if text[-1:] == [end] else text)[: length - 1] for text in texts]
    tokens = torch.tensor([[*text, *[end] * (length - len(text))] for text in texts])
    return tokens, torch.arange(length) <= torch.tensor([[len(text)] for text in texts])


def data_and_recall(loss, forward_step, task, **options):
    """`pretrain()`'s datasets provider and callbacks.

    Megatron's own loader reads the datasets, and so sees to ramp-up and resuming.
    """
    args, callbacks = get_args(), []
    config = DataConfig(train=args.train_records, eval=args.valid_records, **options)
    data = Dataset(config, task, tokenize)
    if data.has_evaluation:
        records = len(open_source(args.valid_records or "emoji:eval", config))
        each_once = data.samples(records, args.seed, "eval")
        callbacks = [ValidationRecall(loss, forward_step, each_once)]  # mpcl

    def provider(sample_counts, vp_stage=None):
        train, valid, _ = sample_counts
        if args.step_batch_size_schedule:  # Megatron counts as if the batch never grew
            train = sys.maxsize
        held_out = None
        if data.has_evaluation and valid:
            held_out = data.samples(valid, args.seed, "eval")
            held_out.split = Split.valid  # by which the loader takes --eval-micro-batch-size
        return data.samples(train, args.seed), held_out, None

    provider.is_distributed = True  # tensor-parallel peers each read their own copy
    return provider, callbacks
