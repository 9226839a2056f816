"""A language model's pretraining in the shape of Megatron-LM's pretrain_gpt.py, on made-up text."""

from functools import partial

import torch
from megatron.core.enums import ModelType
from megatron.training import get_args, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config
from megatron.training.losses import language_model_loss as loss_func


def samples(count, seed):
    """Neighbouring samples share their words, in another order."""
    length, generator = get_args().seq_length, torch.Generator().manual_seed(seed)
    topics = torch.randint(100, (count // 2, 1, length + 1), generator=generator)
    return torch.cat([topics, topics.flip(2)], 1).flatten(0, 1) if count else None


def datasets_provider(sample_counts):
    return samples(sample_counts[0], seed=0), samples(sample_counts[1], seed=1), None


def get_batch(data_iterator):
    text = next(data_iterator)
    tokens, labels = text[:, :-1], text[:, 1:].contiguous()
    position_ids = torch.arange(tokens.shape[1]).expand_as(tokens)
    return tokens, labels, torch.ones(tokens.shape), None, position_ids


def forward_step(data_iterator, model):
    tokens, labels, loss_mask, attention_mask, position_ids = get_batch(data_iterator)
    output = model(tokens, position_ids, attention_mask, labels=labels)
    return output, partial(loss_func, loss_mask)


if __name__ == "__main__":
    args = parse_and_validate_args(args_defaults={"tokenizer_type": "NullTokenizer"})
    model_config = gpt_config_from_args(args)
    config = pretrain_cfg_container_from_args(args, model_config)
    set_run_config(config)
    pretrain(config, datasets_provider, ModelType.encoder_or_decoder, forward_step)
